"""The Triton kernels. A matrix has HEIGHT rows of WIDTH runs, and a tile of it is OUTPUTS rows by RUNS runs.

Where a tile reaches past the matrix, it reads the last row or run again, and the activations there are zero or the
result is not stored. So the unpackers need no masks.
"""

# mypy: ignore-errors
# (Triton reads annotations as its own types, so these functions cannot have Python's.)

import triton
import triton.language as tl
from triton.language import constexpr

from packwise._ops.devices.triton_formats import unpack


@triton.jit
def _tile(blocks, rows, runs, height, KIND: constexpr, WIDTH: constexpr, BLOCK_BYTES: constexpr, ROW_BYTES: constexpr):
    starts = blocks + tl.minimum(rows, height - 1).to(tl.int64) * ROW_BYTES
    return unpack(starts, tl.minimum(runs, WIDTH - 1), KIND, BLOCK_BYTES)


@triton.jit
def dequantize(
    blocks, out, height,
    KIND: constexpr, WIDTH: constexpr, BLOCK_BYTES: constexpr, ROW_BYTES: constexpr,
    OUTPUTS: constexpr, RUNS: constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    runs = tl.program_id(1) * RUNS + tl.arange(0, RUNS)
    values = _tile(blocks, rows, runs, height, KIND, WIDTH, BLOCK_BYTES, ROW_BYTES)
    row, run = rows[:, None, None], runs[None, :, None]
    places = (row.to(tl.int64) * WIDTH + run) * 16 + tl.arange(0, 16)[None, None, :]
    tl.store(out + places, values.to(out.dtype.element_ty), mask=(row < height) & (run < WIDTH))


@triton.jit
def gemv(
    stack, x, routes, out,
    KIND: constexpr, WIDTH: constexpr, BLOCK_BYTES: constexpr, ROW_BYTES: constexpr,
    EXPERTS: constexpr, HEIGHT: constexpr, SHARE: constexpr, OUTPUTS: constexpr, RUNS: constexpr,
):  # fmt: skip
    """One row of `out`, from row `place // SHARE` of `x`. `routes` has each place's expert, or is None."""
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    place = tl.program_id(1).to(tl.int64)
    wanted = outputs < HEIGHT
    if routes is not None:
        route = tl.load(routes + place).to(tl.int64)
        expert = tl.minimum(tl.maximum(route, 0), EXPERTS - 1)
        wanted = outputs < tl.where(expert == route, HEIGHT, 0)
        stack += expert * HEIGHT * ROW_BYTES
    x += place // SHARE * WIDTH * 16
    sums = tl.zeros((OUTPUTS, RUNS), tl.float32)
    for first in range(0, WIDTH, RUNS):
        runs = first + tl.arange(0, RUNS)
        run = runs[None, :, None]
        inputs = tl.load(x + run * 16 + tl.arange(0, 16)[None, None, :], mask=run < WIDTH, other=0.0)
        sums += tl.sum(_tile(stack, outputs, runs, HEIGHT, KIND, WIDTH, BLOCK_BYTES, ROW_BYTES) * inputs, 2)
    tl.store(out + place * HEIGHT + outputs, tl.sum(sums, 1).to(out.dtype.element_ty), mask=wanted)


@triton.jit(do_not_specialize=["count"])
def gemm(
    stack, x, order, bounds, out, count,
    KIND: constexpr, WIDTH: constexpr, BLOCK_BYTES: constexpr, ROW_BYTES: constexpr,
    HEIGHT: constexpr, SHARE: constexpr, OUTPUTS: constexpr, RUNS: constexpr, ROWS: constexpr,
):  # fmt: skip
    """Expert e makes the rows `order[bounds[e] : bounds[e + 1]]` of `out`. Without `order`, one matrix makes all."""
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    start, end = tl.program_id(1).to(tl.int64) * ROWS, count
    if order is not None:
        expert = tl.program_id(2).to(tl.int64)
        start, end = start + tl.load(bounds + expert), tl.load(bounds + expert + 1)
        stack += expert * HEIGHT * ROW_BYTES
    while start < end:
        places = start + tl.arange(0, ROWS)
        wanted = places[:, None] < end
        if order is not None:
            places = tl.load(order + places, mask=places < end, other=0)
        sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
        for first in range(0, WIDTH, RUNS):
            weights = _tile(stack, outputs, first + tl.arange(0, RUNS), HEIGHT, KIND, WIDTH, BLOCK_BYTES, ROW_BYTES)
            weights = tl.reshape(weights, (OUTPUTS, RUNS * 16)).to(x.dtype.element_ty)
            columns = first * 16 + tl.arange(0, RUNS * 16)[None, :]
            at = x + places[:, None] // SHARE * WIDTH * 16 + columns
            inputs = tl.load(at, mask=wanted & (columns < WIDTH * 16), other=0.0)
            sums = tl.dot(inputs, tl.trans(weights), sums, input_precision="ieee")
        at = out + places[:, None] * HEIGHT + outputs[None, :]
        tl.store(at, sums.to(out.dtype.element_ty), mask=wanted & (outputs[None, :] < HEIGHT))
        start += tl.num_programs(1) * ROWS


@triton.jit(do_not_specialize=["count"])
def matmul_backward(
    blocks, y, out, count,
    KIND: constexpr, WIDTH: constexpr, BLOCK_BYTES: constexpr, ROW_BYTES: constexpr,
    HEIGHT: constexpr, OUTPUTS: constexpr, RUNS: constexpr, ROWS: constexpr,
):  # fmt: skip
    """`out = y @ weight`"""
    places = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    runs = tl.program_id(1) * RUNS + tl.arange(0, RUNS)
    sums = tl.zeros((ROWS, RUNS * 16), tl.float32)
    for first in range(0, HEIGHT, OUTPUTS):
        rows = first + tl.arange(0, OUTPUTS)
        weights = _tile(blocks, rows, runs, HEIGHT, KIND, WIDTH, BLOCK_BYTES, ROW_BYTES)
        weights = tl.reshape(weights, (OUTPUTS, RUNS * 16)).to(y.dtype.element_ty)
        wanted = (places < count) & (rows[None, :] < HEIGHT)
        factors = tl.load(y + places * HEIGHT + rows[None, :], mask=wanted, other=0.0)
        sums = tl.dot(factors, weights, sums, input_precision="ieee")
    columns = tl.program_id(1) * RUNS * 16 + tl.arange(0, RUNS * 16)[None, :]
    wanted = (places < count) & (columns < WIDTH * 16)
    tl.store(out + places * WIDTH * 16 + columns, sums.to(out.dtype.element_ty), mask=wanted)
