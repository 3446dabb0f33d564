"""Kernels for MPS: ggml's Metal ones, which transformers fetches through the optional `kernels` package."""

from typing import Any

import torch
from torch import Tensor

from packwise._integrations import hf
from packwise._ops.devices import chunked
from packwise._ops.devices.formats import type_id


def kernels(kind: str) -> chunked.Kernels | None:
    library, most_rows = hf.metal_kernels()
    if not library:
        raise ImportError("transformers could not load ggml-org/ggml-quantization")
    return Kernels(kind, library, most_rows) if library.supports(type_id(kind)) else None


class Kernels(chunked.Kernels):
    """The library multiplies a few rows itself. For more, it unpacks chunks for torch to multiply."""

    def __init__(self, kind: str, library: Any, most_rows: int) -> None:
        super().__init__(kind)
        self.library, self.type_id, self.most_rows = library, type_id(kind), most_rows

    def dequantize(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        if not len(blocks):
            return super().dequantize(blocks, dtype)
        return self.library.dequantize(blocks, self.type_id, len(blocks), chunked.columns(blocks, self.kind), dtype)

    def matmul(self, x: Tensor, blocks: Tensor) -> Tensor:
        # transformers never gives this kernel a view into a larger tensor, so it may not expect one.
        if 0 < len(x) <= self.most_rows and not blocks.storage_offset():
            return self.library.mul_mat_vec(blocks, x, self.type_id, len(blocks)).to(x.dtype)
        return super().matmul(x, blocks)

    def routed_matmul(self, x: Tensor, stack: Tensor, routes: Tensor) -> Tensor:
        if not len(x):
            return super().routed_matmul(x, stack, routes)
        y = self.library.mul_mat_id(stack, x, routes.view(len(x), -1).int(), self.type_id, stack.shape[1])
        return y.reshape(len(routes), -1).to(x.dtype)
