"""Triton kernels for what lies between a layer's matmuls. They compute in float32, and round once.

A constant that ends in `_TILE` is the size with that name, rounded up to a power of two.
"""

# mypy: ignore-errors
# (Triton reads annotations as its own types, so these functions cannot have Python's.)

import triton
import triton.language as tl
from triton.language import constexpr


@triton.jit
def _floats(at, mask):
    return tl.load(at, mask=mask, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def rms_norm(
    x, weight, gate, out, count, eps,
    OFFSET: constexpr, WIDTH: constexpr, WIDTH_TILE: constexpr, ROWS: constexpr,
):  # fmt: skip
    """Each row over its root mean square, times `OFFSET + weight` and `silu(gate)`, either of which may be None."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH_TILE)[None, :]
    places, wanted = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    values = _floats(x + places, wanted)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    if weight is not None:
        values *= _floats(weight + columns, columns < WIDTH) + OFFSET
    if gate is not None:
        gates = _floats(gate + places, wanted)
        values *= gates / (1 + tl.exp(-gates))
    tl.store(out + places, values.to(out.dtype.element_ty), mask=wanted)


@triton.jit
def _rotate(x, out, cosines, sines, heads, columns, partners, HEADS: constexpr, WIDTH: constexpr, ROTATED: constexpr):
    wanted = (heads < HEADS) & (columns < WIDTH)
    own, other = _floats(x + columns, wanted), _floats(x + partners, wanted & (columns < ROTATED))
    values = tl.where(columns < ROTATED, own * cosines + other * sines, own)
    tl.store(out + heads * WIDTH + columns, values.to(out.dtype.element_ty), mask=wanted)


@triton.jit(do_not_specialize=["tokens"])
def rope(
    q, k, q_out, k_out, cos, sin, tokens, angle_batch_stride,
    q_batch_stride, q_token_stride, q_head_stride, k_batch_stride, k_token_stride, k_head_stride,
    Q_HEADS: constexpr, K_HEADS: constexpr, WIDTH: constexpr, WIDTH_TILE: constexpr,
    ANGLES: constexpr, ROTATED: constexpr, INTERLEAVED: constexpr, HEADS: constexpr,
):  # fmt: skip
    """Rotates the first ROTATED values of HEADS heads of one token. `k` may be None.

    The results are `[batch, tokens, heads, WIDTH]`. A token has ANGLES cosines and sines, which repeat if too few.
    """
    row = tl.program_id(0).to(tl.int64)
    batch, token = row // tokens, row % tokens
    heads = tl.program_id(1).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, WIDTH_TILE)[None, :]
    if INTERLEAVED:
        partners, angles = columns ^ 1, columns // 2
    else:
        partners, angles = (columns + ROTATED // 2) % ROTATED, columns % ANGLES
    at = batch * angle_batch_stride + token * ANGLES + angles
    cosines, sines = _floats(cos + at, columns < ROTATED), _floats(sin + at, columns < ROTATED)
    sines = tl.where(columns < partners, -sines, sines)
    q_heads = q + batch * q_batch_stride + token * q_token_stride + heads * q_head_stride
    _rotate(q_heads, q_out + row * Q_HEADS * WIDTH, cosines, sines, heads, columns, partners, Q_HEADS, WIDTH, ROTATED)
    if k is not None:
        k_heads, k_row = k + batch * k_batch_stride + token * k_token_stride + heads * k_head_stride, row * K_HEADS
        _rotate(k_heads, k_out + k_row * WIDTH, cosines, sines, heads, columns, partners, K_HEADS, WIDTH, ROTATED)


@triton.jit
def _unit_vector(at, mask):
    values = _floats(at, mask)
    return (values * tl.rsqrt(tl.sum(values * values, 0) + 1e-6))[:, None]


@triton.jit
def delta_step(
    q, k, v, log_decay, beta, state, new_state, out, scale,
    GROUP: constexpr, KEYS: constexpr, KEYS_TILE: constexpr, VALUES: constexpr, COLUMNS: constexpr,
):  # fmt: skip
    """One token of the gated delta rule, for COLUMNS columns of one head's `[KEYS, VALUES]` state.

    GROUP heads in a row share a query and a key.
    """
    head = tl.program_id(0).to(tl.int64)
    rows, columns = tl.arange(0, KEYS_TILE), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    query = _unit_vector(q + head // GROUP * KEYS + rows, rows < KEYS) * scale
    key = _unit_vector(k + head // GROUP * KEYS + rows, rows < KEYS)
    places = (head * KEYS + rows[:, None]) * VALUES + columns[None, :]
    wanted = (rows[:, None] < KEYS) & (columns[None, :] < VALUES)

    memory = _floats(state + places, wanted) * tl.exp(tl.load(log_decay + head).to(tl.float32))
    error = _floats(v + head * VALUES + columns, columns < VALUES) - tl.sum(memory * key, 0)
    memory += key * (error * tl.load(beta + head).to(tl.float32))[None, :]
    tl.store(new_state + places, memory, mask=wanted)
    tl.store(out + head * VALUES + columns, tl.sum(memory * query, 0).to(out.dtype.element_ty), mask=columns < VALUES)
