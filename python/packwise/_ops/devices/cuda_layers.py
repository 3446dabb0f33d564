"""Launches the norm, RoPE and delta net kernels on floats of one device.

Each function returns None for shapes that its kernel does not take.
"""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from packwise._ops.devices import cuda, triton_layers

# A norm's program holds whole rows in its registers: as many as make up the first size, or one of up to the second.
_NORM_VALUES, _MAX_NORM_WIDTH = 1024, 16384
_MAX_HEAD_WIDTH = 1024
_ROPE_HEADS = 8
_DELTA_COLUMNS = 32


def rms_norm(x: Tensor, weight: Tensor | None, offset: float, eps: float, gate: Tensor | None) -> Tensor | None:
    """`x / rms(x) * (offset + weight) * silu(gate)` along the last axis."""
    if not x.ndim or not 0 < x.shape[-1] <= _MAX_NORM_WIDTH:
        return None
    if (weight is not None and weight.shape != x.shape[-1:]) or (gate is not None and gate.shape != x.shape):
        return None
    out, width = x.new_empty(x.shape), x.shape[-1]
    count, tile = x.numel() // width, next_power_of_2(width)
    rows, inputs = max(_NORM_VALUES // tile, 1), [None if t is None else t.contiguous() for t in (weight, gate)]
    sizes = {"WIDTH": width, "WIDTH_TILE": tile, "ROWS": rows, "num_warps": 4 if tile <= 2048 else 8}
    grid = (cdiv(count, rows),)
    cuda.launch(triton_layers.rms_norm, grid, x.contiguous(), *inputs, out, count, float(eps), OFFSET=offset, **sizes)
    return out


def rope(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, rotated: int, interleaved: bool
) -> tuple[Tensor, Tensor | None] | None:
    """Rotates the first `rotated` values of `[batch, tokens, heads, width]` by angles of `[batch or 1, tokens, n]`.

    A value's partner is its neighbour if `interleaved`, and otherwise lies half of `rotated` away.
    """
    keys = q if k is None else k
    if (q.ndim, keys.ndim, cos.ndim) != (4, 4, 3) or sin.shape != cos.shape or (q.stride(3), keys.stride(3)) != (1, 1):
        return None
    (batch, tokens, heads, width), angles = q.shape, cos.shape[2]
    if keys.shape != (batch, tokens, keys.shape[2], width) or cos.shape[:2] not in ((batch, tokens), (1, tokens)):
        return None
    if rotated % 2 or not 0 < rotated <= width <= _MAX_HEAD_WIDTH or angles not in (rotated, rotated // 2):
        return None
    results = q.new_empty(q.shape), None if k is None else k.new_empty(k.shape)
    strides = (0 if len(cos) == 1 else tokens * angles, *q.stride()[:3], *keys.stride()[:3])
    sizes = {"Q_HEADS": heads, "K_HEADS": keys.shape[2], "WIDTH": width, "WIDTH_TILE": next_power_of_2(width)}
    sizes |= {"ANGLES": angles, "ROTATED": rotated, "INTERLEAVED": interleaved, "HEADS": _ROPE_HEADS}
    grid = (batch * tokens, cdiv(max(heads, keys.shape[2]), _ROPE_HEADS))
    cuda.launch(triton_layers.rope, grid, q, k, *results, cos.contiguous(), sin.contiguous(), tokens, *strides, **sizes)
    return results


def delta_step(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor] | None:
    """The output and the next state for one token of `[batch, 1, heads, width]`. Queries and keys are normalized."""
    if state.ndim != 4 or q.ndim != 4 or not state.numel() or not q.numel():
        return None
    (batch, heads, keys, values), key_heads = state.shape, q.shape[2]
    if not q.shape == k.shape == (batch, 1, key_heads, keys) or heads % key_heads or keys > _MAX_HEAD_WIDTH:
        return None
    if v.shape != (batch, 1, heads, values) or not log_decay.shape == beta.shape == (batch, 1, heads):
        return None
    out, new_state = q.new_empty(v.shape), state.new_empty(state.shape, dtype=torch.float32)
    inputs = [tensor.contiguous() for tensor in (q, k, v, log_decay, beta, state)]
    sizes = {"GROUP": heads // key_heads, "KEYS": keys, "KEYS_TILE": next_power_of_2(keys), "VALUES": values}
    grid = (batch * heads, cdiv(values, _DELTA_COLUMNS))
    cuda.launch(triton_layers.delta_step, grid, *inputs, new_state, out, keys**-0.5, COLUMNS=_DELTA_COLUMNS, **sizes)
    return out, new_state
