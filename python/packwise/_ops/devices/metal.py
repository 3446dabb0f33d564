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
    """The library multiplies a few rows itself. For more, it unpacks chunks for torch to multiply."""

    def __init__(self, kind: str, library: Any, max_gemv_rows: int) -> None:
        super().__init__(kind)
        self.library, self.type_id, self.max_gemv_rows = library, type_id(kind), max_gemv_rows

    def dequantize(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        if not len(blocks):
            return super().dequantize(blocks, dtype)
        return self.library.dequantize(blocks, self.type_id, len(blocks), chunked.row_length(blocks, self.kind), dtype)

    def matmul(self, x: Tensor, blocks: Tensor) -> Tensor:
        # transformers never gives this kernel a view into a larger tensor, so it may not expect one.
        if 0 < len(x) <= self.max_gemv_rows and not blocks.storage_offset():
            return self.library.mul_mat_vec(blocks, x, self.type_id, len(blocks)).to(x.dtype)
        return super().matmul(x, blocks)

    def matmul_by_expert(self, x: Tensor, stack: Tensor, routes: Tensor) -> Tensor:
        if not len(x):
            return super().matmul_by_expert(x, stack, routes)
        y = self.library.mul_mat_id(stack, x, routes.view(len(x), -1).int(), self.type_id, stack.shape[1])
        return y.reshape(len(routes), -1).to(x.dtype)
