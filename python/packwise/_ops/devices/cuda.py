"""Kernels for CUDA, launched by Triton on torch's current stream.

Nothing here waits for the device, and no grid depends on a tensor's values, so CUDA graphs can capture every call.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from packwise import _native
from packwise._ops.devices import chunked, triton_formats, triton_kernels
from packwise._ops.devices.triton_formats import RUN

# With more rows than this for a matrix, the tiled kernel takes over.
MAX_GEMV_ROWS = 4
# The most programs that CUDA allows along a grid's second or third axis.
_MAX_GRID = 65535

# Each kernel's tile: rows of weights, runs of their values, and rows of activations.
GEMV_TILE = {"OUTPUTS": 8, "RUNS": 32}
GEMM_TILE = {"OUTPUTS": 64, "RUNS": 4, "ROWS": 32}


def kernels(kind: str) -> chunked.TorchKernels | None:
    return TritonKernels(kind) if kind in triton_formats.KINDS.split() else None


class TritonKernels(chunked.TorchKernels):
    def constants(self, blocks: Tensor) -> dict[str, Any]:
        """Triton compiles a kernel for each set of these. From them it learns which loads are aligned."""
        sizes = {"BLOCK_BYTES": _native.block_size(self.kind)[1], "ROW_BYTES": blocks.shape[-1]}
        return {"KIND": self.kind, "WIDTH": chunked.row_length(blocks, self.kind) // RUN, **sizes}

    def dequantize(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        if not self._can_read(blocks):
            return super().dequantize(blocks, dtype)
        out = blocks.new_empty((len(blocks), chunked.row_length(blocks, self.kind)), dtype=dtype)
        grid = (cdiv(len(blocks), GEMV_TILE["OUTPUTS"]), cdiv(out.shape[1], RUN * GEMV_TILE["RUNS"]))
        self._launch(triton_kernels.dequantize, grid, blocks, out, len(blocks), **GEMV_TILE)
        return out

    def matmul(self, x: Tensor, blocks: Tensor) -> Tensor:
        return self._product(x, blocks[None], None) if self._can_read(blocks) else super().matmul(x, blocks)

    def matmul_by_expert(self, x: Tensor, stack: Tensor, routes: Tensor) -> Tensor:
        return self._product(x, stack, routes) if self._can_read(stack) else super().matmul_by_expert(x, stack, routes)

    def matmul_backward(self, y: Tensor, blocks: Tensor) -> Tensor:
        if not self._can_read(blocks):
            return super().matmul_backward(y, blocks)
        out = y.new_empty((len(y), chunked.row_length(blocks, self.kind)))
        grid = (cdiv(len(y), GEMM_TILE["ROWS"]), cdiv(out.shape[1], RUN * GEMM_TILE["RUNS"]))
        self._launch(triton_kernels.matmul_backward, grid, blocks, y, out, len(y), HEIGHT=len(blocks), **GEMM_TILE)
        return out

    def _product(self, x: Tensor, stack: Tensor, routes: Tensor | None) -> Tensor:
        count, (experts, height, _) = len(x if routes is None else routes), stack.shape
        shape = {"HEIGHT": height, "SHARE": count // max(len(x), 1)}
        # A route to an expert that does not exist gives zeros.
        out = x.new_empty((count, height)) if routes is None else x.new_zeros((count, height))
        if count <= MAX_GEMV_ROWS * experts:
            grid = (cdiv(height, GEMV_TILE["OUTPUTS"]), count)
            self._launch(triton_kernels.gemv, grid, stack, x, routes, out, EXPERTS=experts, **shape, **GEMV_TILE)
            return out
        order = bounds = None
        if routes is not None:
            ascending, order = routes.sort()
            bounds = torch.searchsorted(ascending, torch.arange(experts + 1, dtype=routes.dtype, device=x.device))
        # An expert with more than the average share of tiles takes several turns.
        tiles = min(cdiv(count, experts * GEMM_TILE["ROWS"]), _MAX_GRID)
        tiled = (cdiv(height, GEMM_TILE["OUTPUTS"]), tiles, experts)
        self._launch(triton_kernels.gemm, tiled, stack, x, order, bounds, out, count, **shape, **GEMM_TILE)
        return out

    def _can_read(self, blocks: Tensor) -> bool:
        """Only a float type's rows can end within a run."""
        return chunked.row_length(blocks, self.kind) % RUN == 0

    def _launch(self, kernel: Any, grid: tuple[int, ...], blocks: Tensor, *arguments: object, **tile: int) -> None:
        if all(grid):
            # Triton launches on the current device, and its interpreter takes tensors on the CPU.
            with torch.cuda.device(blocks.device) if blocks.is_cuda else contextlib.nullcontext():
                kernel[grid](blocks, *arguments, **self.constants(blocks), **tile, enable_fp_fusion=True)
