"""TorchKernels for any device: plain torch operations on a chunk of unpacked rows at a time."""

import torch
from torch import Tensor

from packwise import _native
from packwise._ops.devices.formats import dequantize_rows

# The most weights that exist unpacked at once.
CHUNK_VALUES = 1 << 23


def row_length(blocks: Tensor, kind: str) -> int:
    """The number of values in a row of blocks."""
    values, size = _native.block_size(kind)
    if blocks.shape[-1] % size or not blocks.shape[-1]:
        raise ValueError(f"a row of {blocks.shape[-1]} bytes is not whole {kind} blocks of {size}")
    return blocks.shape[-1] // size * values


class TorchKernels:
    """The operations on one type of blocks. Arguments are flat, contiguous and already checked."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def dequantize(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        out = blocks.new_empty((len(blocks), row_length(blocks, self.kind)), dtype=dtype)
        for rows in self._chunks(blocks):
            out[rows] = dequantize_rows(blocks[rows], self.kind)
        return out

    def gather(self, blocks: Tensor, indices: Tensor) -> Tensor:
        return self.dequantize(blocks.index_select(0, indices), torch.float32)

    def matmul(self, x: Tensor, blocks: Tensor) -> Tensor:
        """`x @ weight.T`"""
        out = x.new_empty((len(x), len(blocks)))
        for rows in self._chunks(blocks):
            out[:, rows] = x @ self.dequantize(blocks[rows], x.dtype).T
        return out

    def exact_matmul(self, x: Tensor, blocks: Tensor) -> Tensor:
        """The same with float32's precision, for float32 inputs."""
        return self.matmul(x, blocks)

    def matmul_backward(self, y: Tensor, blocks: Tensor) -> Tensor:
        """`y @ weight`"""
        total = y.new_zeros((len(y), row_length(blocks, self.kind)), dtype=torch.float32)
        for rows in self._chunks(blocks):
            total.addmm_(y[:, rows].float(), self.dequantize(blocks[rows], torch.float32))
        return total

    def matmul_by_expert(self, x: Tensor, stack: Tensor, routes: Tensor) -> Tensor:
        """A row for each of `routes`, which is `[tokens, experts used]`: an input times the matrix of that expert.

        Each row of `x` serves equally many routes.
        """
        routes = routes.flatten()
        out = x.new_empty((len(routes), stack.shape[1]))
        for expert in routes.unique().tolist():
            (taken,) = torch.where(routes == expert)
            out[taken] = self.matmul(x[taken // (len(routes) // len(x))], stack[expert])
        return out

    def exact_matmul_by_expert(self, x: Tensor, stack: Tensor, routes: Tensor) -> Tensor:
        """The same with float32's precision, for float32 inputs."""
        return self.matmul_by_expert(x, stack, routes)

    def _chunks(self, blocks: Tensor) -> list[slice]:
        step = max(CHUNK_VALUES // row_length(blocks, self.kind), 1)
        return [slice(start, start + step) for start in range(0, len(blocks), step)]
