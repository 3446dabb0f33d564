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
from packwise._ops import autograd, devices

FLOATS, row_length = devices.FLOATS, devices.row_length
is_transformed, needs_gradient = autograd.is_transformed, autograd.needs_gradient

# The backward pass dequantizes this many weights at a time.
_CHUNK_VALUES = 1 << 21

_library = torch.library.Library("packwise", "DEF")


def _use_torchs_openmp() -> None:
    # Looking a symbol up in torch's extension also searches the libraries that it loaded.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None) if os.name == "posix" else None
    if parallel is not None and torch.backends.openmp.is_available():
        _native.borrow_threads(ctypes.cast(parallel, ctypes.c_void_p).value)
        # In a forked child, GNU OpenMP waits for ever for the parent's threads.
        os.register_at_fork(after_in_child=partial(_native.borrow_threads, 0))


_use_torchs_openmp()


def define(schema: str, allocate: Callable[..., Tensor], compute: Callable[..., Tensor]) -> Any:
    """Register an operator and return it. Beyond the CPU, it runs the function of that name in `devices`, if any."""
    name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, compute, "CPU")
    _library.impl(name, getattr(devices, name.lstrip("_"), compute), "CompositeExplicitAutograd")
    torch.library.register_fake(f"packwise::{name}", allocate, lib=_library)
    return getattr(torch.ops.packwise, name).default


def aligned(tensor: Tensor) -> Tensor:
    """The tensor as the extension needs it. An mmapped safetensors file can hold floats at any address."""
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor.contiguous()


def last_dim_contiguous(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _fake_matmul(x: Tensor, blocks: Tensor, kind: str, exact: bool = False) -> Tensor:
    return x.new_empty((*x.shape[:-1], blocks.shape[0]))


def _matmul(x: Tensor, blocks: Tensor, kind: str, exact: bool = False) -> Tensor:
    out = _fake_matmul(x, blocks, kind)
    _native.matmul(aligned(x), (blocks, kind), exact, out)
    return out


def _fake_dequantize(blocks: Tensor, kind: str) -> Tensor:
    return blocks.new_empty((*blocks.shape[:-1], row_length(blocks, kind)), dtype=torch.float32)


def _dequantize(blocks: Tensor, kind: str) -> Tensor:
    out = _fake_dequantize(blocks, kind)
    _native.dequantize((blocks, kind), out)
    return out


def _fake_gather(blocks: Tensor, kind: str, indices: Tensor) -> Tensor:
    return blocks.new_empty((*indices.shape, row_length(blocks, kind)), dtype=torch.float32)


def _gather(blocks: Tensor, kind: str, indices: Tensor) -> Tensor:
    out = _fake_gather(blocks, kind, indices)
    _native.gather((blocks, kind), (indices.long() if indices.dtype == torch.int32 else indices).contiguous(), out)
    return out


def _fake_matmul_backward(y: Tensor, blocks: Tensor, kind: str) -> Tensor:
    return y.new_empty((*y.shape[:-1], row_length(blocks, kind)))


def _matmul_backward(y: Tensor, blocks: Tensor, kind: str) -> Tensor:
    """`y @ weight`, a chunk of the weight's rows at a time."""
    width, rows = row_length(blocks, kind), y.reshape(-1, y.shape[-1]).float()
    step = min(max(_CHUNK_VALUES // width, 1), len(blocks))
    chunk, total = rows.new_empty((step, width)), rows.new_zeros((len(rows), width))
    for part, factors in zip(blocks.split(step), rows.split(step, 1), strict=True):
        _native.dequantize((part, kind), chunk[: len(part)])
        total.addmm_(factors, chunk[: len(part)])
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
    _native.experts(aligned(x), experts, indices.contiguous(), weights.contiguous(), exact, out)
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
    mask, out = None if mask is None else last_dim_contiguous(mask), new_like(queries)
    _native.attention((queries.contiguous(), keys, values), mask, causal, (scale, soft_cap, sinks), out)
    return out


matmul = define("matmul(Tensor x, Tensor blocks, str kind, bool exact=False) -> Tensor", _fake_matmul, _matmul)
dequantize = define("dequantize(Tensor blocks, str kind) -> Tensor", _fake_dequantize, _dequantize)
gather = define("gather(Tensor blocks, str kind, Tensor indices) -> Tensor", _fake_gather, _gather)
matmul_backward = define(
    "_matmul_backward(Tensor y, Tensor blocks, str kind) -> Tensor", _fake_matmul_backward, _matmul_backward
)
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


def _exact_matmul(x: Tensor, blocks: Tensor, kind: str) -> Tensor:
    return matmul(x, blocks, kind, True)


autograd.register_linear(_library, matmul, _exact_matmul, matmul_backward)
autograd.register_linear(_library, matmul_backward, matmul_backward, _exact_matmul)
autograd.register_lookup(_library, gather)
