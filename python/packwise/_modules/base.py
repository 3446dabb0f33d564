"""What all packed modules share.

A packed weight is a uint8 parameter of GGUF blocks, or with `weights="float"` a `PackedWeight` over such blocks. Once
that has been unpacked it is an ordinary parameter, and the module computes as a dense one does.
"""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from packwise import _ops
from packwise._modules.matrix import PackedMatrix
from packwise._modules.pickling import PicklesByReference
from packwise._modules.weight import PackedWeight, float_weight, make_ordinary, packed_matrix

# The attribute in which a uint8 tensor of a `state_dict` names its format.
_FORMAT = "packwise_format"
_CHECKED_ROWS = 256


def frozen(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)


def holds_blocks(tensor: object) -> bool:
    """Whether this is a uint8 weight, and not a float one."""
    return isinstance(tensor, Tensor) and not isinstance(tensor, PackedWeight) and tensor.dtype == torch.uint8


class FromWeight:
    """An attribute that a module with uint8 weights stores, and one with float weights reads off its weight."""

    def __init__(self, read: Callable[[Any], object]) -> None:
        self.read = read

    def __get__(self, module: Any, _: type) -> Any:
        return self if module is None else self.read(module)


class PackedModule(PicklesByReference):
    weight_names: ClassVar[tuple[str, ...]] = ("weight",)
    """The dense module's parameters that may be packed."""
    weight: Any
    exact: bool
    dense_dtype = torch.float32
    """What uint8 weights become as floats. It follows `model.to(dtype)`."""
    _encodings: Mapping[str, dict[str, Any]] = {}
    """The `scale` and the `signs` of those uint8 weights that have either."""

    def matrix(self, name: str = "weight") -> PackedMatrix | None:
        """The blocks of one of `weight_names`, or None if it is unpacked."""
        weight = getattr(self, name)
        return self._uint8_matrix(name) if holds_blocks(weight) else packed_matrix(weight)

    def matrices(self) -> dict[str, PackedMatrix]:
        found = {name: self.matrix(name) for name in self.weight_names}
        return {name: matrix for name, matrix in found.items() if matrix is not None}

    def _uint8_matrix(self, name: str) -> PackedMatrix:
        return PackedMatrix((self.weight,), (self.kind,), **self._encodings.get(name, {}))

    def keep_encodings(self, matrices: dict[str, PackedMatrix]) -> None:
        """Remembers what uint8 blocks alone do not say of the matrices that the module was made from."""
        encoded = {name: matrix for name, matrix in matrices.items() if matrix.is_encoded}
        if encoded:
            self._encodings = {name: {"scale": each.scale, "signs": each.signs} for name, each in encoded.items()}

    def follow_blocks(self) -> None:
        """Moves the small tensors of uint8 weights to their device. transformers would empty buffers while loading."""
        matrices = {name: self.matrix(name) for name in self._encodings}
        present = {name: each for name, each in matrices.items() if each is not None and not each.parts[0].is_meta}
        if present:
            self.keep_encodings({name: each.to(each.parts[0].device) for name, each in present.items()})

    def _encoding_label(self) -> str:
        tensors = [each for encoding in self._encodings.values() for each in encoding.values() if each is not None]
        checksum = zlib.crc32(b"".join(each.cpu().numpy().tobytes() for each in tensors))
        return f" with the scales and signs {checksum:08x}" if tensors else ""

    def _uint8_formats(self) -> dict[str, str]:
        """For each uint8 parameter: its type, and a checksum of any permutation."""
        if not holds_blocks(self._parameters.get("weight")):
            return {}
        matrix, label = self._uint8_matrix("weight"), self.kind
        for axis, order in (("columns", matrix.input_order), ("rows", matrix.output_order)):
            if order is not None and not order.is_meta:
                label += f" with its {axis} in order {zlib.crc32(order.cpu().numpy().tobytes()):08x}"
        return {"weight": label + self._encoding_label()}

    def use_float_weights(self, path: str, shared: dict[Any, Any]) -> None:
        """Replace uint8 weights by `PackedWeight`s. `shared` remembers them by their blocks, so that ties hold."""
        if holds_blocks(self.weight):
            self.weight = self._float_weight(path, "weight", self._uint8_matrix("weight"), shared)
            for stored in ("kind", "input_order", "output_order", "_encodings"):
                self.__dict__.pop(stored, None)

    def _float_weight(self, path: str, name: str, matrix: PackedMatrix, shared: dict[Any, Any]) -> nn.Parameter:
        key = (id(matrix.parts[0]), matrix.transposed)
        if key not in shared:
            exact = getattr(self, "exact", False)
            shared[key] = float_weight(matrix, self.dense_dtype, exact, f"{path}.{name}".lstrip("."))
        weight = shared[key]
        # An embedding has no setting of its own, and may come before the head that is tied to it.
        weight.packed.exact = getattr(self, "exact", weight.packed.exact)
        return weight

    def current(self, name: str = "weight") -> Tensor:
        """A weight. One that was unpacked through a view of it becomes an ordinary parameter here."""
        weight = getattr(self, name)
        if isinstance(weight, PackedWeight) and not torch.compiler.is_compiling() and weight.packed.matrix is None:
            make_ordinary(weight)
        return weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """torch would swap each `PackedWeight` for a new one, and fail if a view or a compiled graph holds it."""
        weights = {name: value for name, value in self._parameters.items() if isinstance(value, PackedWeight)}
        self._parameters.update(dict.fromkeys(weights))
        try:
            super()._apply(fn, recurse)
        finally:
            self._parameters.update(weights)
        for name, weight in weights.items():
            with torch.no_grad():
                new = fn(weight)
            if new is weight:
                continue
            if new.is_meta == weight.is_meta and not torch.__future__.get_overwrite_module_params_on_conversion():
                weight.data = new
            else:
                self._parameters[name] = nn.Parameter(new, weight.requires_grad)
        self.follow_blocks()
        self.dense_dtype = fn(torch.empty(0, dtype=self.dense_dtype, device="cpu")).dtype
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name in self._parameters:
            self.current(name)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name, label in self._uint8_formats().items():
                setattr(destination[prefix + name], _FORMAT, label)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Types can have the same size, as Q4_0 and Q4_K do, so equal shapes do not show that blocks fit."""
        for name, matrix in self.matrices().items():
            blocks = state_dict.get(prefix + name)
            # `Trainer` resumes by loading this model's own checkpoint as a state dict.
            is_own = name in self._parameters and holds_blocks(blocks) and not hasattr(blocks, _FORMAT)
            if is_own and _are_equal(blocks, matrix.checkpoint_blocks()):
                state_dict[prefix + name] = self._parameters[name]
        for name, label in self._uint8_formats().items():
            blocks = state_dict.get(prefix + name)
            if holds_blocks(blocks) and (problem := _format_mismatch(blocks, self._parameters[name], label)):
                args[-1].append(f'"{prefix}{name}" {problem}. Pack both models alike, or use weights="float".')
                return
        super()._load_from_state_dict(state_dict, prefix, *args)


def _are_equal(a: Any, b: Tensor) -> bool:
    return not (a.is_meta or b.is_meta) and torch.equal(a.to(b.device), b)


def _format_mismatch(blocks: Any, own: Tensor, label: str) -> str | None:
    if hasattr(blocks, _FORMAT):
        stored = getattr(blocks, _FORMAT)
        return None if stored == label else f"holds {stored}, but this model's weight holds {label}"
    if blocks.shape != own.shape or blocks.is_meta or _are_equal(blocks, own):
        return None
    if "rows" in label:
        return "does not say whether its rows are in GGUF's order or the dense one"
    if "scales" in label:
        return "does not say whether it has this weight's scales and signs"
    # safetensors drops the label. Read as another type, some of the blocks' scales are not finite.
    kind, rows = label.split()[0], blocks.flatten(0, -2)[:_CHECKED_ROWS].cpu().contiguous()
    return None if _ops.dequantize(rows, kind).isfinite().all() else f"does not hold {kind} blocks"
