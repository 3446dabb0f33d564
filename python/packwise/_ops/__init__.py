"""The kernels as torch operators, `torch.ops.packwise.*`.

A packed matrix is a uint8 tensor with one row of blocks for each output, and the name of the blocks' type. The
extension checks every argument and fills a result that is allocated here. An operator's fake implementation is that
allocation alone.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from packwise import _native
from packwise._ops import devices, heap

FLOATS = devices.FLOATS

# The backward pass expands this many weights at a time.
_SLAB_VALUES = 1 << 21
# Smaller results leave no holes in the heap that are worth looking for.
_LARGE_BYTES = 1 << 18

_library = torch.library.Library("packwise", "DEF")


def _share_torchs_threads() -> None:
    # Looking a symbol up in torch's extension also searches the libraries that it loaded.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None) if os.name == "posix" else None
    if parallel is not None and torch.backends.openmp.is_available():
        _native.borrow_threads(ctypes.cast(parallel, ctypes.c_void_p).value)
        # In a forked child, GNU OpenMP waits for ever for the parent's threads.
        os.register_at_fork(after_in_child=partial(_native.borrow_threads, 0))


_share_torchs_threads()


def define(schema: str, allocate: Callable[..., Tensor], compute: Callable[..., Tensor]) -> Any:
    """Register an operator and return it. Beyond the CPU, its namesake in `_devices` computes it, if there is one."""
    name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, compute, "CPU")
    _library.impl(name, getattr(devices, name.lstrip("_"), compute), "CompositeExplicitAutograd")
    torch.library.register_fake(f"packwise::{name}", allocate, lib=_library)
    return getattr(torch.ops.packwise, name).default


def columns(blocks: Tensor, kind: str) -> int:
    """The number of values in a row."""
    values, size = _native.block_size(kind)
    return blocks.shape[-1] // size * values


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _new_product(x: Tensor, blocks: Tensor, kind: str, exact: bool = False) -> Tensor:
    return x.new_empty((*x.shape[:-1], blocks.shape[0]))


def _matmul(x: Tensor, blocks: Tensor, kind: str, exact: bool = False) -> Tensor:
    out = _new_product(x, blocks, kind)
    _native.matmul(x.contiguous(), (blocks, kind), exact, out)
    return out


def _new_dense(blocks: Tensor, kind: str) -> Tensor:
    return blocks.new_empty((*blocks.shape[:-1], columns(blocks, kind)), dtype=torch.float32)


def _dequantize(blocks: Tensor, kind: str) -> Tensor:
    out = _new_dense(blocks, kind)
    _native.dequantize((blocks, kind), out)
    return out


def _new_rows(blocks: Tensor, kind: str, indices: Tensor) -> Tensor:
    return blocks.new_empty((*indices.shape, columns(blocks, kind)), dtype=torch.float32)


def _gather(blocks: Tensor, kind: str, indices: Tensor) -> Tensor:
    out = _new_rows(blocks, kind, indices)
    _native.gather((blocks, kind), (indices.long() if indices.dtype == torch.int32 else indices).contiguous(), out)
    return out


def _new_pullback(y: Tensor, blocks: Tensor, kind: str) -> Tensor:
    return y.new_empty((*y.shape[:-1], columns(blocks, kind)))


def _pullback(y: Tensor, blocks: Tensor, kind: str) -> Tensor:
    """`y @ weight`, a slab of the weight's rows at a time."""
    width, rows = columns(blocks, kind), y.reshape(-1, y.shape[-1]).float()
    step = min(max(_SLAB_VALUES // width, 1), len(blocks))
    slab, total = rows.new_empty((step, width)), rows.new_zeros((len(rows), width))
    for part, factors in zip(blocks.split(step), rows.split(step, 1), strict=True):
        _native.dequantize((part, kind), slab[: len(part)])
        total.addmm_(factors, slab[: len(part)])
    return total.view(*y.shape[:-1], width).to(y.dtype)


def new_like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    blocks: Sequence[Tensor],
    kinds: str,
    biases: Sequence[Tensor | None],
    activation: str,
    constants: Sequence[float],
    exact: bool,
) -> Tensor:
    parts = list(zip(blocks, kinds.split(), strict=True))
    experts, out = {"weights": parts, "biases": biases, "activation": (activation, constants)}, new_like(x)
    _native.experts(x.contiguous(), experts, indices.contiguous(), weights.contiguous(), exact, out)
    return out


def _attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Queries and results are [batch, tokens, heads, width]; keys and values [batch, heads, positions, width]."""
    if keys.stride()[2:] != values.stride()[2:] or keys.stride(-1) != 1:
        keys, values = keys.contiguous(), values.contiguous()
    mask, out = None if mask is None else with_dense_rows(mask), new_like(queries)
    _native.attention((queries.contiguous(), keys, values), mask, causal, (scale, soft_cap, sinks), out)
    return out


matmul = define("matmul(Tensor x, Tensor blocks, str kind, bool exact=False) -> Tensor", _new_product, _matmul)
dequantize = define("dequantize(Tensor blocks, str kind) -> Tensor", _new_dense, _dequantize)
gather = define("gather(Tensor blocks, str kind, Tensor indices) -> Tensor", _new_rows, _gather)
pullback = define("_pullback(Tensor y, Tensor blocks, str kind) -> Tensor", _new_pullback, _pullback)
experts = define(
    "_experts(Tensor x, Tensor indices, Tensor weights, Tensor[] blocks, str kinds, Tensor?[] biases, str activation,"
    " float[] constants, bool exact) -> Tensor",
    new_like,
    _experts,
)
attention = define(
    "_attention(Tensor queries, Tensor keys, Tensor values, Tensor? mask, bool causal, float scale, float? soft_cap,"
    " Tensor? sinks) -> Tensor",
    new_like,
    _attention,
)


def _remember_matrix(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.kind = inputs[2]
    if type(output) is Tensor and output.is_cpu and output.nbytes >= _LARGE_BYTES:
        heap.trim_if_grown()


def _matmul_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return pullback(gradient, *ctx.saved_tensors, ctx.kind), None, None, None


def _pullback_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return matmul(gradient, *ctx.saved_tensors, ctx.kind, True), None, None


torch.library.register_autograd(matmul, _matmul_gradient, setup_context=_remember_matrix, lib=_library)
torch.library.register_autograd(pullback, _pullback_gradient, setup_context=_remember_matrix, lib=_library)
