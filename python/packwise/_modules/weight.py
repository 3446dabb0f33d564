"""The `.weight` of `weights="float"`: a tensor with the dense shape, order and dtype, over packed blocks.

It stands for a contiguous dense tensor that does not exist yet. A view of it is another `PackedWeight`, with other
strides over the same `Storage`, so views alias each other as torch's do. `dispatch` runs operators on them.
"""

import contextlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from packwise._modules.matrix import SMALL_TENSORS, PackedMatrix

# `data_ptr()` sets this bit. The result tells weights apart, but no process can read floats from it.
_UNMAPPED = 1 << 62


@dataclass
class Storage:
    """What a weight and its views share: `matrix` until the first write, and `dense` from then on."""

    matrix: PackedMatrix | None
    exact: bool = False
    name: str | None = None
    """The parameter's, for the warning. Unpacking a copy that no module holds is silent."""
    dense: Tensor | None = None


class PackedWeight(Tensor):
    packed: Storage
    is_whole: bool
    """It has the shape and the strides of the parameter itself."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """accelerate makes a parameter's replacement by calling its class."""
        return nn.Parameter(data, requires_grad)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def matrix(self) -> PackedMatrix | None:
        """The blocks, if this is the whole parameter and it is still packed."""
        return self.packed.matrix if self.is_whole else None

    def dense(self) -> Tensor:
        """The values as an ordinary tensor: the real thing once unpacked, and until then a temporary copy."""
        matrix, size, stride, offset = self.packed.matrix, self.shape, self.stride(), self.storage_offset()
        if matrix is None:
            assert self.packed.dense is not None
            return self.packed.dense.as_strided(size, stride, offset)
        if not self.numel():
            return torch.empty(size, dtype=self.dtype, device=self.device)
        if len(matrix.shape) == 3 or not matrix.transposed:
            # Only the experts or the rows between the view's first and last element are needed.
            step = math.prod(matrix.shape[1:])
            last = offset + sum((length - 1) * each for length, each in zip(size, stride, strict=True))
            needed = slice(offset // step, last // step + 1)
            matrix = matrix.expert(needed) if len(matrix.shape) == 3 else matrix.rows(needed)
            offset -= needed.start * step
        return matrix.dequantize().to(self.dtype).as_strided(size, stride, offset)

    def unpack(self, reason: str | None = None) -> None:
        """Replace the blocks by dense values, for this tensor and all views of it. With a reason, it warns."""
        storage = self.packed
        if storage.matrix is not None:
            warn_of_unpacking(self, reason)
            with torch.inference_mode(False), torch.no_grad():
                storage.dense, storage.matrix = storage.matrix.dequantize().to(self.dtype), None

    def data_ptr(self) -> int:
        storage = self.packed
        if storage.matrix is None:
            return self.dense().data_ptr()
        offset = 0 if self.is_whole else self.storage_offset() * self.element_size()
        return (storage.matrix.parts[0].data_ptr() + offset) | _UNMAPPED

    def storage(self) -> Any:
        """safetensors and peft take this error to mean that a tensor has no memory to share with another."""
        raise NotImplementedError("a packed weight has no storage of floats; clone() it, or call packwise.unpack")

    def __repr__(self, **_: Any) -> str:
        matrix = self.matrix()
        if matrix is None:
            return repr(self.dense())
        return f"PackedWeight({'+'.join(matrix.kinds)}, shape={tuple(self.shape)}, {self.dtype}, {self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Nothing writes to blocks, so a copy shares them."""
        copied = self.dense().clone() if self.matrix() is None else view_like(replace(self.packed), self)
        return nn.Parameter(copied, self.requires_grad) if isinstance(self, nn.Parameter) else copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        matrix, is_parameter = self.matrix(), isinstance(self, nn.Parameter)
        if matrix is None or self.requires_grad:
            values = self.dense()
            return (nn.Parameter(values, self.requires_grad) if is_parameter else values).__reduce_ex__(protocol)
        return self.reduce_with(matrix.parts)

    def reduce_with(self, parts: Sequence[object]) -> tuple[Any, ...]:
        """How to pickle a whole packed weight, with `parts` in the place of its blocks."""
        storage, is_parameter = self.packed, isinstance(self, nn.Parameter)
        assert storage.matrix is not None
        return _rebuild, ((tuple(parts), *storage.matrix[1:]), self.dtype, storage.exact, storage.name, is_parameter)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if torch.compiler.is_compiling():
                return function(*args, **kwargs or {})
            from packwise._modules import dispatch

            return dispatch.call_function(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from packwise._modules import dispatch

        with torch._C.DisableTorchFunctionSubclass():
            return dispatch.call_operator(op, args, kwargs or {})

    # torch.compile takes a tensor subclass apart into ordinary tensors, which it finds as attributes.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        storage, matrix = self.packed, self.packed.matrix
        layout = None if matrix is None else (matrix.kinds, matrix.transposed, matrix.interleaved)
        return list(self._inner_tensors()), (layout, storage.exact, self.dtype, self.storage_offset())

    def _inner_tensors(self) -> dict[str, Any]:
        matrix = self.packed.matrix
        if matrix is None:
            return {"_dense": self.packed.dense}
        tensors = {f"_part{index}": part for index, part in enumerate(matrix.parts)}
        return tensors | {f"_{name}": tensor for name, tensor in matrix.small_tensors().items()}

    _dense = property(lambda self: self.packed.dense)
    _part0 = property(lambda self: self.packed.matrix.parts[0])
    _part1 = property(lambda self: self.packed.matrix.parts[1])
    _input_order = property(lambda self: self.packed.matrix.input_order)
    _output_order = property(lambda self: self.packed.matrix.output_order)
    _scale = property(lambda self: self.packed.matrix.scale)
    _signs = property(lambda self: self.packed.matrix.signs)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, size: Any, stride: Any) -> "PackedWeight":
        layout, exact, dtype, offset = context
        matrix = None
        if layout is not None:
            parts = tuple(inner[f"_part{index}"] for index in range(len(layout[0])))
            small: dict[str, Any] = {name: inner.get(f"_{name}") for name in SMALL_TENSORS}
            matrix = PackedMatrix(parts, layout[0], transposed=layout[1], interleaved=layout[2], **small)
        return _wrap(Storage(matrix, exact, dense=inner.get("_dense")), dtype, size, stride, offset)


def _wrap(storage: Storage, dtype: torch.dtype, size: Any, stride: Any, offset: int) -> PackedWeight:
    matrix = storage.matrix
    home: Any = storage.dense if matrix is None else matrix.parts[0]
    with torch._C.DisableTorchFunctionSubclass():
        weight = Tensor._make_wrapper_subclass(PackedWeight, size, stride, offset, dtype=dtype, device=home.device)
        weight.packed = storage
        weight.is_whole = matrix is not None and tuple(size) == matrix.shape and weight.is_contiguous()
    return weight


def view_like(storage: Storage, like: Tensor, dtype: torch.dtype | None = None) -> PackedWeight:
    return _wrap(storage, dtype or like.dtype, like.shape, like.stride(), like.storage_offset())


def float_weight(matrix: PackedMatrix, dtype: torch.dtype, exact: bool = False, name: str | None = None) -> Any:
    """A frozen parameter that reads as the dense matrix."""
    shape = matrix.shape
    stride = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return nn.Parameter(_wrap(Storage(matrix, exact, name), dtype, shape, stride, 0), requires_grad=False)


def _rebuild(fields: tuple[Any, ...], dtype: torch.dtype, exact: bool, name: str | None, is_parameter: bool) -> Tensor:
    """Stored pickles name this function."""
    weight = float_weight(PackedMatrix(*fields), dtype, exact, name)
    return weight if is_parameter else weight.detach()


torch.serialization.add_safe_globals([_rebuild])


def packed_matrix(tensor: object) -> PackedMatrix | None:
    return tensor.matrix() if isinstance(tensor, PackedWeight) else None


def with_dense_values(state: dict[str, Any]) -> dict[str, Any]:
    return {name: each.dense() if isinstance(each, PackedWeight) else each for name, each in state.items()}


def stored_bytes(tensor: Tensor) -> int:
    matrix = packed_matrix(tensor)
    return tensor.nbytes if matrix is None else matrix.nbytes


def make_ordinary(weight: PackedWeight) -> None:
    """Turn an unpacked parameter into an `nn.Parameter`, as the same object, so that ties and optimizers keep it.

    torch refuses while a view or a compiled graph holds the tensor. It then stays a `PackedWeight` over the same dense
    values, which computes the same.
    """
    is_due = weight.packed.matrix is None and isinstance(weight, nn.Parameter) and not weight.requires_grad
    if is_due and weight._use_count() == 1:
        with torch.inference_mode(False), contextlib.suppress(RuntimeError):
            torch.utils.swap_tensors(weight, nn.Parameter(weight.dense(), requires_grad=False))


def warn_of_unpacking(weight: PackedWeight, reason: str | None) -> None:
    matrix, name = weight.packed.matrix, weight.packed.name
    if matrix is not None and name is not None and reason is not None:
        before, after = matrix.nbytes / 1e6, math.prod(matrix.shape) * weight.element_size() / 1e6
        warnings.warn(
            f"packwise unpacked {name} because it {reason}: {before:.3g} MB of blocks became about {after:.3g} MB."
            " Call packwise.unpack(model, patterns) first to do that without this warning.",
            stacklevel=1,
        )


def _can_take_data(target: Tensor, data: Tensor) -> bool:
    """torch asks this before `target.data = data`, and then copies a pointer without asking either tensor's class.

    An ordinary tensor would get a null pointer, so a packed weight is first given the memory that both are to share.
    """
    if isinstance(data, PackedWeight) and not isinstance(target, PackedWeight):
        data.unpack("became another tensor's data")
        with torch._C.DisableTorchFunctionSubclass():
            data.data = data.dense()
    return _CAN_TAKE_DATA.decompose(target, data)


_CAN_TAKE_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default
# Only tensor subclasses with a `__torch_dispatch__` have this key, which comes before autograd decomposes the operator.
_library = torch.library.Library("aten", "IMPL")
_library.impl(_CAN_TAKE_DATA, _can_take_data, "PythonTLSSnapshot")
