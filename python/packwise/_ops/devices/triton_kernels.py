"""The Triton kernels. A matrix has `height` rows of WIDTH runs, and a tile of it is OUTPUTS rows by RUNS runs.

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
def _tile(
    blocks, codebook, rows, runs, height,
    KIND: constexpr, WIDTH: constexpr, BLOCK_BYTES: constexpr, ROW_BYTES: constexpr,
):  # fmt: skip
    starts = blocks + tl.minimum(rows, height - 1).to(tl.int64) * ROW_BYTES
    return unpack(starts, codebook, tl.minimum(runs, WIDTH - 1), KIND, BLOCK_BYTES)


@triton.jit
def _round_to_tf32(x):
    """Tensor cores drop a float32's last 13 bits, which without this would shrink every product a little."""
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    # The carry would turn CUDA's NaN, 0x7FFFFFFF, into zero.
    return tl.where(x == x, rounded, x)  # noqa: PLR0124 (false only for NaN)


@triton.jit
def dequantize(
    blocks, codebook, out, height,
    KIND: constexpr, WIDTH: constexpr, BLOCK_BYTES: constexpr, ROW_BYTES: constexpr,
    OUTPUTS: constexpr, RUNS: constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    runs = tl.program_id(1) * RUNS + tl.arange(0, RUNS)
    values = _tile(blocks, codebook, rows, runs, height, KIND, WIDTH, BLOCK_BYTES, ROW_BYTES)
    row, run = rows[:, None, None], runs[None, :, None]
    places = (row.to(tl.int64) * WIDTH + run) * 16 + tl.arange(0, 16)[None, None, :]
    tl.store(out + places, values.to(out.dtype.element_ty), mask=(row < height) & (run < WIDTH))


@triton.jit
def gemv(
    stack, codebook, x, routes, out, height,
    KIND: constexpr, WIDTH: constexpr, BLOCK_BYTES: constexpr, ROW_BYTES: constexpr,
    EXPERTS: constexpr, SHARE: constexpr, OUTPUTS: constexpr, RUNS: constexpr,
):  # fmt: skip
    """One row of `out`, from row `place // SHARE` of `x`. `routes` has each place's expert, or is None."""
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    place = tl.program_id(1).to(tl.int64)
    wanted = outputs < height
    if routes is not None:
        route = tl.load(routes + place).to(tl.int64)
        expert = tl.minimum(tl.maximum(route, 0), EXPERTS - 1)
        wanted = outputs < tl.where(expert == route, height, 0)
        stack += expert * height * ROW_BYTES
    x += place // SHARE * WIDTH * 16
    sums = tl.zeros((OUTPUTS, RUNS), tl.float32)
    for first in range(0, WIDTH, RUNS):
        runs = first + tl.arange(0, RUNS)
        run = runs[None, :, None]
        inputs = tl.load(x + run * 16 + tl.arange(0, 16)[None, None, :], mask=run < WIDTH, other=0.0)
        weights = _tile(stack, codebook, outputs, runs, height, KIND, WIDTH, BLOCK_BYTES, ROW_BYTES)
        sums += tl.sum(weights * inputs, 2)
    tl.store(out + place * height + outputs, tl.sum(sums, 1).to(out.dtype.element_ty), mask=wanted)


@triton.jit(do_not_specialize=["count"])
def gemm(
    stack, codebook, x, order, bounds, out, height, count,
    KIND: constexpr, WIDTH: constexpr, BLOCK_BYTES: constexpr, ROW_BYTES: constexpr,
    SHARE: constexpr, TF32: constexpr, OUTPUTS: constexpr, RUNS: constexpr, ROWS: constexpr,
):  # fmt: skip
    """Expert e makes the rows `order[bounds[e] : bounds[e + 1]]` of `out`. Without `order`, one matrix makes all."""
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    start, end = tl.program_id(1).to(tl.int64) * ROWS, count
    if order is not None:
        expert = tl.program_id(2).to(tl.int64)
        start, end = start + tl.load(bounds + expert), tl.load(bounds + expert + 1)
        stack += expert * height * ROW_BYTES
    while start < end:
        places = start + tl.arange(0, ROWS)
        wanted = places[:, None] < end
        if order is not None:
            places = tl.load(order + places, mask=places < end, other=0)
        sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
        for first in range(0, WIDTH, RUNS):
            runs = first + tl.arange(0, RUNS)
            weights = _tile(stack, codebook, outputs, runs, height, KIND, WIDTH, BLOCK_BYTES, ROW_BYTES)
            weights = tl.reshape(weights, (OUTPUTS, RUNS * 16)).to(x.dtype.element_ty)
            columns = first * 16 + tl.arange(0, RUNS * 16)[None, :]
            at = x + places[:, None] // SHARE * WIDTH * 16 + columns
            inputs = tl.load(at, mask=wanted & (columns < WIDTH * 16), other=0.0)
            if TF32 and x.dtype.element_ty == tl.float32:
                sums = tl.dot(_round_to_tf32(inputs), tl.trans(_round_to_tf32(weights)), sums, input_precision="tf32")
            else:
                # Inputs of 16 bits go to the tensor cores whatever precision is named.
                sums = tl.dot(inputs, tl.trans(weights), sums, input_precision="ieee")
        at = out + places[:, None] * height + outputs[None, :]
        tl.store(at, sums.to(out.dtype.element_ty), mask=wanted & (outputs[None, :] < height))
        start += tl.num_programs(1) * ROWS


@triton.jit(do_not_specialize=["count"])
def matmul_backward(
    blocks, codebook, y, out, height, count,
    KIND: constexpr, WIDTH: constexpr, BLOCK_BYTES: constexpr, ROW_BYTES: constexpr,
    OUTPUTS: constexpr, RUNS: constexpr, ROWS: constexpr,
):  # fmt: skip
    """`out = y @ weight`"""
    places = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    runs = tl.program_id(1) * RUNS + tl.arange(0, RUNS)
    sums = tl.zeros((ROWS, RUNS * 16), tl.float32)
    for first in range(0, height, OUTPUTS):
        rows = first + tl.arange(0, OUTPUTS)
        weights = _tile(blocks, codebook, rows, runs, height, KIND, WIDTH, BLOCK_BYTES, ROW_BYTES)
        weights = tl.reshape(weights, (OUTPUTS, RUNS * 16)).to(y.dtype.element_ty)
        wanted = (places < count) & (rows[None, :] < height)
        factors = tl.load(y + places * height + rows[None, :], mask=wanted, other=0.0)
        sums = tl.dot(factors, weights, sums, input_precision="ieee")
    columns = tl.program_id(1) * RUNS * 16 + tl.arange(0, RUNS * 16)[None, :]
    wanted = (places < count) & (columns < WIDTH * 16)
    tl.store(out + places * WIDTH * 16 + columns, sums.to(out.dtype.element_ty), mask=wanted)
