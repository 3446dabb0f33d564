"""The aten operators that the packed kernels compute when one of their arguments is a `PackedWeight`."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from packwise import _ops
from packwise._modules.matrix import PackedMatrix
from packwise._modules.weight import PackedWeight

aten = torch.ops.aten

# Each of these adds a product to its first argument.
_ADDING = {aten.addmm: aten.mm, aten.addmm_: aten.mm, aten.addmv: aten.mv, aten.baddbmm: aten.bmm}
_PLAIN_OVERLOADS = ("default", "out")

_in_layer = ContextVar("in_layer", default=False)


@contextlib.contextmanager
def as_a_layer() -> Iterator[None]:
    """Products round activations as the model's modules do. Elsewhere they are exact, as analysis code expects."""
    token = _in_layer.set(True)
    try:
        yield
    finally:
        _in_layer.reset(token)


def run(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The operator's result, or None if it needs dense values."""
    packet = op.overloadpacket
    if op in (aten.embedding.default, aten.index_select.default, aten.index.Tensor):
        return _lookup(op, args)
    if op._overloadname not in _PLAIN_OVERLOADS:
        return None
    if packet in (aten.mm, aten.mv, aten.bmm):
        result = _product(packet, args[0], args[1])
    elif packet in _ADDING:
        result = _product(_ADDING[packet], args[1], args[2])
        if result is not None:
            beta, alpha = kwargs.get("beta", 1), kwargs.get("alpha", 1)
            result = result if alpha == 1 else result.mul_(alpha)
            result = result.add_(args[0], alpha=beta) if beta else result
    else:
        return None
    out = args[0] if packet is aten.addmm_ else kwargs.get("out")
    if result is None or out is None:
        return result
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _product(packet: Any, a: Tensor, b: Tensor) -> Tensor | None:
    # torch's own operators word the errors.
    if a.dtype != b.dtype or a.dtype not in _ops.FLOATS or a.device != b.device or not (a.numel() and b.numel()):
        return None
    if packet is aten.mv:
        result = _product(aten.mm, a, b[:, None]) if b.ndim == 1 else None
        return None if result is None else result[:, 0]
    axes = 3 if packet is aten.bmm else 2
    if a.ndim != axes or b.ndim != axes or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        return None
    if packet is aten.bmm:
        results = [_product(aten.mm, a[index], b[index]) for index in range(len(a))]
        return None if any(result is None for result in results) else torch.stack(results)
    if (result := _times_packed(a, b)) is not None:
        return result
    result = _times_packed(b.T, a.T)
    return None if result is None else result.T.contiguous()


def _times_packed(x: Tensor, weight: Tensor) -> Tensor | None:
    if found := _as_rows(weight.T):
        return found[0].matmul(_ordinary(x), found[1])
    if found := _as_rows(weight):
        return found[0].matmul_backward(_ordinary(x))
    return None


def _ordinary(x: Tensor) -> Tensor:
    """Both sides of a product may be packed, and the clone of a packed weight is dense."""
    return x.clone() if isinstance(x, PackedWeight) else x


def _lookup(op: Any, args: Sequence[Any]) -> Tensor | None:
    weight, indices = args[:2]
    if op is aten.index_select.default:
        indices = args[2] if args[1] == 0 and args[2].ndim == 1 else None
    elif op is aten.index.Tensor:
        indices = indices[0] if len(indices) == 1 else None
    found = _as_rows(weight)
    if found is None or len(found[0].parts) > 1 or indices is None or indices.dtype not in (torch.int32, torch.int64):
        return None
    if op is aten.index.Tensor:
        indices = torch.where(indices < 0, indices + len(weight), indices).to(weight.device)
    return found[0].gather(indices).to(weight.dtype)


def _as_rows(view: Tensor) -> tuple[PackedMatrix, bool] | None:
    """If a 2-D tensor is `[outputs, inputs]` of consecutive packed rows: these, and whether to multiply exactly."""
    matrix = view.packed.matrix if isinstance(view, PackedWeight) else None
    if matrix is None or view.ndim != 2 or not view.numel():
        return None
    outputs, inputs = matrix.outputs, matrix.inputs
    strides = (1, outputs) if matrix.transposed else (inputs, 1)
    expert, offset = divmod(view.storage_offset(), outputs * inputs)
    first, column = divmod(offset, strides[0])
    if view.stride() != strides or view.shape[1] != inputs or column or first + len(view) > outputs:
        return None
    if len(matrix.shape) == 3:
        matrix = matrix.expert(expert)
    if len(view) < outputs:
        if len(matrix.parts) > 1:
            return None
        matrix = matrix.rows(slice(first, first + len(view)))
    return matrix, view.packed.exact or not _in_layer.get()
