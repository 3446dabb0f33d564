"""Kernels for CUDA, launched by Triton on torch's current stream.

No grid depends on a tensor's values, and only the first call for a class of shapes waits for the device, to time its
tiles. So CUDA graphs can capture every call.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from packwise import _native
from packwise._ops.devices import autotune, chunked, tiles, triton_formats, triton_kernels
from packwise._ops.devices.codebooks import codebook
from packwise._ops.devices.tiles import Tile
from packwise._ops.devices.triton_formats import RUN

# The most programs that CUDA allows along a grid's second or third axis.
_MAX_GRID = 65535
# Prefills of more rows than this for a matrix are timed apart from shorter ones.
_SHORT_PREFILL_ROWS = 128


def kernels(kind: str) -> chunked.TorchKernels | None:
    return TritonKernels(kind) if kind in triton_formats.KINDS.split() else None


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, and its interpreter takes tensors on the CPU."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: object, **constants: object) -> None:
    if all(grid):
        with on_device_of(first):
            kernel[grid](first, *arguments, **constants, enable_fp_fusion=True)


class TritonKernels(chunked.TorchKernels):
    def constants(self, blocks: Tensor) -> dict[str, Any]:
        """Triton compiles a kernel for each set of these. From them it learns which loads are aligned."""
        sizes = {"BLOCK_BYTES": _native.block_size(self.kind)[1], "ROW_BYTES": blocks.shape[-1]}
        return {"KIND": self.kind, "WIDTH": chunked.row_length(blocks, self.kind) // RUN, **sizes}

    def dequantize(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        if not self._can_read(blocks):
            return super().dequantize(blocks, dtype)
        out, tile = (
            blocks.new_empty((len(blocks), chunked.row_length(blocks, self.kind)), dtype=dtype),
            tiles.DEQUANTIZE,
        )
        grid = (cdiv(len(blocks), tile.outputs), cdiv(out.shape[1], RUN * tile.runs))
        self._launch(triton_kernels.dequantize, grid, tile, blocks, out, len(blocks))
        return out

    def matmul(self, x: Tensor, blocks: Tensor) -> Tensor:
        if not self._can_read(blocks):
            return super().matmul(x, blocks)
        return self._product(x, blocks[None], None, exact=False)

    def exact_matmul(self, x: Tensor, blocks: Tensor) -> Tensor:
        if not self._can_read(blocks):
            return super().matmul(x, blocks)
        return self._product(x, blocks[None], None, exact=True)

    def matmul_by_expert(self, x: Tensor, stack: Tensor, routes: Tensor) -> Tensor:
        if not self._can_read(stack):
            return super().matmul_by_expert(x, stack, routes)
        return self._product(x, stack, routes, exact=False)

    def exact_matmul_by_expert(self, x: Tensor, stack: Tensor, routes: Tensor) -> Tensor:
        if not self._can_read(stack):
            return super().matmul_by_expert(x, stack, routes)
        return self._product(x, stack, routes, exact=True)

    def matmul_backward(self, y: Tensor, blocks: Tensor) -> Tensor:
        if not self._can_read(blocks):
            return super().matmul_backward(y, blocks)
        out, tile = y.new_empty((len(y), chunked.row_length(blocks, self.kind))), tiles.BACKWARD
        grid = (cdiv(len(y), tile.rows), cdiv(out.shape[1], RUN * tile.runs))
        self._launch(triton_kernels.matmul_backward, grid, tile, blocks, y, out, len(blocks), len(y), ROWS=tile.rows)
        return out

    def _product(self, x: Tensor, stack: Tensor, routes: Tensor | None, exact: bool) -> Tensor:
        experts, height, _ = stack.shape
        tokens, count = (len(x), len(x)) if routes is None else (len(routes), routes.numel())
        # A route to an expert that does not exist gives zeros.
        out = x.new_empty((count, height)) if routes is None else x.new_zeros((count, height))
        if not out.numel():
            return out

        candidates: Sequence[Tile | None]
        rows_each = cdiv(count, experts)
        if tokens == 1:
            regime, candidates = "decode", tiles.GEMV
            run = functools.partial(self._gemv, x, stack, routes, out)
        else:
            if rows_each <= tiles.SMALL_BATCH_ROWS:
                regime, candidates = "small batch", tiles.SMALL_BATCH
            elif exact:
                regime, candidates = "exact prefill", tiles.EXACT_GEMM
            else:
                regime = "short prefill" if rows_each <= _SHORT_PREFILL_ROWS else "long prefill"
                # For float32, cuBLAS would use no tensor cores.
                candidates = (*tiles.GEMM, None) if routes is None and x.dtype != torch.float32 else tiles.GEMM
            run = functools.partial(self._gemm, x, stack, _sorted_by_expert(routes, experts), out, exact)

        with on_device_of(x):
            key = (regime, self.kind, x.dtype, *stack.shape)
            # Exact results must not depend on timings.
            run(candidates[0] if exact else autotune.fastest(x.device, key, candidates, run))
        return out

    def _gemv(self, x: Tensor, stack: Tensor, routes: Tensor | None, out: Tensor, tile: Any) -> None:
        count, height = out.shape
        grid, constants = (cdiv(height, tile.outputs), count), {"EXPERTS": len(stack), "SHARE": count // len(x)}
        self._launch(triton_kernels.gemv, grid, tile, stack, x, routes, out, height, **constants)

    def _gemm(
        self, x: Tensor, stack: Tensor, groups: tuple[Any, Any], out: Tensor, exact: bool, tile: Tile | None
    ) -> None:
        """Without a tile, cuBLAS multiplies chunks of unpacked rows. With enough tokens that can repay the unpacking."""
        if tile is None:
            for rows in self._chunks(stack[0]):
                torch.mm(x, self.dequantize(stack[0, rows], x.dtype).T, out=out[:, rows])
            return
        count, height = out.shape
        # An expert with more than the average share of tiles takes several turns.
        grid = (cdiv(height, tile.outputs), min(cdiv(count, len(stack) * tile.rows), _MAX_GRID), len(stack))
        # torch calls AMD's cards CUDA too, and most of them have no TF32.
        constants = {"SHARE": count // len(x), "TF32": not (exact or torch.version.hip), "ROWS": tile.rows}
        self._launch(triton_kernels.gemm, grid, tile, stack, x, *groups, out, height, count, **constants)

    def _can_read(self, blocks: Tensor) -> bool:
        """Only a float type's rows can end within a run."""
        return chunked.row_length(blocks, self.kind) % RUN == 0

    def _launch(
        self, kernel: Any, grid: tuple[int, ...], tile: Tile, blocks: Tensor, *arguments: object, **constants: int
    ) -> None:
        sizes = {"OUTPUTS": tile.outputs, "RUNS": tile.runs, "num_warps": tile.warps, "num_stages": tile.stages}
        table = codebook(self.kind, blocks.device)
        launch(kernel, grid, blocks, table, *arguments, **self.constants(blocks), **sizes, **constants)


def _sorted_by_expert(routes: Tensor | None, experts: int) -> tuple[Tensor | None, Tensor | None]:
    """The routes' places in the order of their experts, and where in that order each expert starts."""
    if routes is None:
        return None, None
    ascending, order = routes.view(-1).sort()
    return order, torch.searchsorted(ascending, torch.arange(experts + 1, dtype=routes.dtype, device=routes.device))
