"""The packed operators for tensors that are not on the CPU.

Each takes the arguments of the operator with its name, checks them, and hands flat rows to the device's `TorchKernels`.
"""

import functools
import importlib
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packwise._ops.devices.chunked import TorchKernels, row_length

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN_KINDS = ("F32", "F16", "BF16")
# For each type of device, the module with its kernels and the package which that needs.
_MODULES = {"cuda": ("cuda", "triton"), "mps": ("metal", "kernels")}

_warned: set[str] = set()


@functools.cache
def kernels_for(device: str, kind: str) -> TorchKernels:
    """The best kernels for a type of device and of blocks."""
    remedy = ""
    if device in _MODULES:
        module, package = _MODULES[device]
        try:
            kernels = importlib.import_module(f"{__name__}.{module}").kernels(kind)
        except ImportError as error:
            kernels, remedy = None, f" Its kernels need the `{package}` package ({error})."
        if kernels is not None:
            return kernels
    if kind not in _PLAIN_KINDS and device not in _warned:
        _warned.add(device)
        warnings.warn(
            f"packwise has no kernel for {kind} weights on {device}, so torch unpacks them a chunk at a time."
            f" That saves as much memory, but is slow.{remedy}",
            stacklevel=2,
        )
    return TorchKernels(kind)


@functools.cache
def layer_kernels_for(device: str) -> Any:
    """The module with the norm, RoPE and delta net kernels for a type of device, or None."""
    try:
        return importlib.import_module(f"{__name__}.cuda_layers") if device == "cuda" else None
    except ImportError:
        # `kernels_for` warns that Triton is missing.
        return None


def _kernels(blocks: Tensor, kind: str, axes: int, *others: Tensor) -> TorchKernels:
    """Checks the blocks first, because a device's kernels would read out of bounds."""
    if blocks.dtype != torch.uint8 or blocks.ndim != axes or not blocks.is_contiguous():
        found = f"{blocks.dtype} of the shape {list(blocks.shape)}"
        raise ValueError(f"blocks must be a contiguous uint8 tensor with {axes} axes, not {found}")
    row_length(blocks, kind)
    for other in others:
        if other.device != blocks.device:
            raise ValueError(f"the blocks are on {blocks.device} and an input is on {other.device}; move it with .to()")
    return kernels_for(blocks.device.type, kind)


def _rows(x: Tensor, width: int) -> Tensor:
    if x.dtype not in FLOATS or x.shape[-1:] != (width,):
        raise ValueError(f"expected rows of {width} floats, not {x.dtype} of the shape {list(x.shape)}")
    return x.reshape(-1, width).contiguous()


def matmul(x: Tensor, blocks: Tensor, kind: str, exact: bool = False) -> Tensor:
    kernels, rows = _kernels(blocks, kind, 2, x), _rows(x, row_length(blocks, kind))
    y = kernels.exact_matmul(rows.float(), blocks) if exact else kernels.matmul(rows, blocks)
    return y.to(x.dtype).view(*x.shape[:-1], len(blocks))


def matmul_backward(y: Tensor, blocks: Tensor, kind: str) -> Tensor:
    result = _kernels(blocks, kind, 2, y).matmul_backward(_rows(y, len(blocks)), blocks)
    return result.to(y.dtype).view(*y.shape[:-1], result.shape[-1])


def dequantize(blocks: Tensor, kind: str) -> Tensor:
    values = _kernels(blocks, kind, blocks.ndim).dequantize(blocks.view(-1, blocks.shape[-1]), torch.float32)
    return values.view(*blocks.shape[:-1], values.shape[-1])


def gather(blocks: Tensor, kind: str, indices: Tensor) -> Tensor:
    values = _kernels(blocks, kind, 2, indices).gather(blocks, indices.reshape(-1))
    return values.view(*indices.shape, values.shape[-1])


def experts(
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
    if x.ndim != 2 or indices.ndim != 2 or indices.shape != weights.shape or len(indices) != len(x):
        raise ValueError("the experts' indices and weights must each have a row for every row of the input")
    names, routes = kinds.split(), indices.contiguous()

    def project(part: int, rows: Tensor) -> Tensor:
        kernels, bias = _kernels(blocks[part], names[part], 3, rows, routes), biases[part]
        multiply = kernels.exact_matmul_by_expert if exact else kernels.matmul_by_expert
        y = multiply(_rows(rows, row_length(blocks[part], names[part])), blocks[part], routes)
        return y if bias is None else y + bias[routes.view(-1)].to(y.dtype)

    rows = x.float() if exact else x
    is_fused = blocks[0].shape[1] == 2 * row_length(blocks[2], names[2])
    gate, up = project(0, rows).chunk(2, -1) if is_fused else (project(0, rows), project(1, rows))
    results = project(2, gated(activation, constants, gate, up)).view(*indices.shape, x.shape[-1])
    return (results.float() * weights[..., None]).sum(1).to(x.dtype)


def gated(activation: str, constants: Sequence[float], gate: Tensor, up: Tensor) -> Tensor:
    match activation, tuple(constants):
        case "silu", ():
            return torch.nn.functional.silu(gate) * up
        case "relu", ():
            return gate.relu() * up
        case "limited_silu", (limit,):
            return torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        case "gelu_tanh", ():
            return torch.nn.functional.gelu(gate, approximate="tanh") * up
        case "clamped_silu", (alpha, limit):
            gate = gate.clamp(max=limit)
            return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
    raise ValueError(f"there is no activation {activation!r} with {len(constants)} numbers")
