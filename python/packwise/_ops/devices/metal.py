"""Kernels for MPS: ggml's Metal ones, which transformers fetches through the optional `kernels` package."""

from typing import Any

import torch
from torch import Tensor

from packwise._integrations import hf
from packwise._ops.devices import chunked
from packwise._ops.devices.formats import type_id


def kernels(kind: str) -> chunked.TorchKernels | None:
    library, max_gemv_rows = hf.metal_kernels()
    if not library:
        raise ImportError("transformers could not load ggml-org/ggml-quantization")
    return MetalKernels(kind, library, max_gemv_rows) if library.supports(type_id(kind)) else None


class MetalKernels(chunked.TorchKernels):
    """The library's `mul_mat_vec` takes any number of rows, and chooses between ggml's GEMV and GEMM itself."""

    def __init__(self, kind: str, library: Any, max_gemv_rows: int) -> None:
        super().__init__(kind)
        self.library, self.type_id, self.max_gemv_rows = library, type_id(kind), max_gemv_rows

    def dequantize(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        if not len(blocks):
            return super().dequantize(blocks, dtype)
        return self.library.dequantize(blocks, self.type_id, len(blocks), chunked.row_length(blocks, self.kind), dtype)

    def gather(self, blocks: Tensor, indices: Tensor) -> Tensor:
        if not len(indices):
            return super().gather(blocks, indices)
        return self.library.get_rows(
            blocks, indices, self.type_id, chunked.row_length(blocks, self.kind), torch.float32
        )

    def matmul(self, x: Tensor, blocks: Tensor) -> Tensor:
        if not len(x):
            return super().matmul(x, blocks)
        return self.library.mul_mat_vec(blocks, x, self.type_id, len(blocks))

    def exact_matmul(self, x: Tensor, blocks: Tensor) -> Tensor:
        """ggml's GEMM rounds its inputs to float16."""
        return self.matmul(x, blocks) if len(x) <= self.max_gemv_rows else super().matmul(x, blocks)

    def matmul_by_expert(self, x: Tensor, stack: Tensor, routes: Tensor) -> Tensor:
        if not len(x):
            return super().matmul_by_expert(x, stack, routes)
        y = self.library.mul_mat_id(stack, x, routes.view(len(x), -1).int(), self.type_id, stack.shape[1])
        return y.reshape(routes.numel(), -1).to(x.dtype)
