"""A packed model as a safetensors checkpoint.

Each packed weight is a uint8 tensor of blocks under its dense name, with a row for each output in the dense order.
`quantization_config.tensors` in config.json names its type. Where experts' gate and up projections are stored apart,
each row holds the gate's blocks and then the others, and both types are named. A permutation of columns cannot be
applied to blocks, so `quantization_config.input_orders` has it, as `[start, stop]` ranges. Scales and
Hadamard folding are in `quantization_config.encodings`.
"""

import contextlib
import inspect
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from packwise import _native
from packwise._modules import PackedExperts, PackedModule, encoding
from packwise._modules.base import frozen
from packwise._modules.matrix import PackedMatrix
from packwise._modules.replace import has_uint8_weights
from packwise._modules.weight import with_dense_values
from packwise._packing.config import PackConfig


def save(stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """`save_pretrained`, with transformers' own as `stock`."""
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    state = dict(call.arguments.get("state_dict") or model.state_dict())
    matrices = _take_matrices(model, state)
    state = with_dense_values(state)
    stored: dict[int, Tensor] = {}
    for name, matrix in matrices.items():
        if matrix.parts[0].is_meta:
            raise ValueError(f"{name} is offloaded; load the model with a device_map that fits in memory to save it")
        # Tied weights must stay one tensor. A copy of a float weight shares its blocks too, but is not tied.
        key = id(model.get_submodule(name.rpartition(".")[0])._parameters.get(name.rpartition(".")[2], matrix))
        if key not in stored:
            blocks = matrix.checkpoint_blocks()
            is_taken = any(blocks.data_ptr() == other.data_ptr() for other in stored.values())
            stored[key] = blocks.clone() if is_taken else blocks
        state[name] = stored[key]
    call.arguments["state_dict"] = state
    if matrices:
        # Blocks cannot be split or transposed back into the layout of an older checkpoint.
        call.arguments["save_original_format"] = False
    with (
        _replaced(model, "hf_quantizer", None),
        _replaced(model.config, "quantization_config", _config(model, matrices)),
    ):
        return stock(*call.args, **call.kwargs)


def _take_matrices(model: nn.Module, state: dict[str, Any]) -> dict[str, PackedMatrix]:
    """Removes packed weights from the state, and returns them by their dense names."""
    found: dict[str, PackedMatrix] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, PackedModule):
            continue
        matrices = module.matrices()
        if isinstance(module, PackedExperts):
            # One unpacked stack makes the module dense.
            if len(matrices) == 1 or f"{path}.down_proj" not in state:
                continue
            for name in module._parameters if matrices else ():
                state.pop(f"{path}.{name}", None)
            biases = {f"{path}.{name}_bias": module.dense_bias(name) for name in matrices}
            state |= {name: bias.detach() for name, bias in biases.items() if bias is not None}
        else:
            matrices = {name: each for name, each in matrices.items() if state.pop(f"{path}.{name}", None) is not None}
        found |= {f"{path}.{name}": matrix for name, matrix in matrices.items()}
    return found


def _config(model: nn.Module, matrices: dict[str, PackedMatrix]) -> PackConfig | None:
    if not matrices:
        return None
    config = PackConfig(
        exact=any(getattr(module, "exact", False) for module in model.modules() if isinstance(module, PackedModule)),
        weights="uint8" if has_uint8_weights(model) else "float",
        tensors={name: " ".join(matrix.kinds) for name, matrix in matrices.items()},
        input_orders={name: _ranges(m.input_order) for name, m in matrices.items() if m.input_order is not None},
        encodings=_encodings(matrices),
    )
    config.kind = Counter(matrix.kinds[0] for matrix in matrices.values()).most_common(1)[0][0]
    return config


def _encodings(matrices: dict[str, PackedMatrix]) -> dict[str, Any] | None:
    """Many matrices have the same signs, so each names its own by their index in one list."""
    scales = {name: matrix.scale.flatten().tolist() for name, matrix in matrices.items() if matrix.scale is not None}
    signs: dict[str, int] = {}
    folds = {}
    for name, matrix in matrices.items():
        if matrix.signs is not None:
            index = signs.setdefault(encoding.signs_as_text(matrix.signs), len(signs))
            folds[name] = {"signs": index, "block_size": matrix.signs.shape[-1]}
    return {"scales": scales, "folds": folds, "signs": list(signs)} if scales or folds else None


def _ranges(order: Tensor) -> list[list[int]]:
    runs = itertools.groupby(enumerate(order.tolist()), lambda pair: pair[1] - pair[0])
    return [[run[0][1], run[-1][1] + 1] for run in (list(pairs) for _, pairs in runs)]


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    """Set an attribute for a while, or with None remove it."""
    attributes = vars(owner)
    before = {name: attributes.pop(name)} if name in attributes else {}
    if value is not None:
        attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


def stored_matrix(name: str, blocks: Tensor, kinds: str, ranges: Any, dense_rows: Tensor) -> PackedMatrix:
    """The inverse of saving. `dense_rows` has the shape that the model expects, with a row for each output."""
    *stack, outputs, inputs = dense_rows.shape
    sizes = [_native.block_size(kind) for kind in kinds.split()]
    widths = [inputs // values * size for values, size in sizes]
    expected = [*stack, outputs // len(widths), sum(widths)]
    if blocks.dtype != torch.uint8 or list(blocks.shape) != expected or any(inputs % values for values, _ in sizes):
        raise ValueError(
            f"config.json calls for {name} as {kinds} blocks of a {list(dense_rows.shape)} matrix, but the checkpoint "
            f"has {blocks.dtype} of the shape {list(blocks.shape)}. Use the config.json that was saved with it"
        )
    order = None
    if ranges is not None:
        order = torch.cat([torch.arange(start, stop, device="cpu") for start, stop in ranges])
        if not torch.equal(order.sort().values, torch.arange(inputs, device="cpu")):
            raise ValueError(f"input_orders in config.json does not permute the {inputs} columns of {name}")
    parts = [blocks] if len(widths) == 1 else [part.contiguous() for part in blocks.split(widths, -1)]
    return PackedMatrix(
        tuple(map(frozen, parts)), tuple(kinds.split()), None if order is None else order.to(blocks.device)
    )


def with_stored_encoding(matrix: PackedMatrix, name: str, encodings: dict[str, Any] | None) -> PackedMatrix:
    if encodings is None:
        return matrix
    misfit = ValueError(f"encodings in config.json does not fit {name}. Use the config.json that was saved with it")
    if (factors := encodings["scales"].get(name)) is not None:
        shape = [*matrix.parts[0].shape[:-2], len(matrix.parts)]
        if len(factors) != math.prod(shape):
            raise misfit
        matrix = matrix._replace(scale=torch.tensor(factors, dtype=torch.float32, device="cpu").view(shape))
    if (fold := encodings["folds"].get(name)) is not None:
        text, block_size = encodings["signs"][fold["signs"]], fold["block_size"]
        if (
            len(text) != matrix.inputs
            or set(text) - {"+", "-"}
            or block_size.bit_count() != 1
            or len(text) % block_size
        ):
            raise misfit
        matrix = matrix._replace(signs=encoding.signs_from_text(text, block_size))
    return matrix
