"""A packed embedding."""

from typing import Any

import torch
from torch import Tensor, nn

from packwise import _ops
from packwise._modules.base import FromWeight, PackedModule, frozen, holds_blocks
from packwise._modules.matrix import PackedMatrix
from packwise._modules.weight import packed_matrix


class PackedEmbedding(PackedModule, nn.Embedding):
    """An embedding, which some families multiply by `scale`."""

    kind: Any = FromWeight(lambda module: None if (matrix := module.matrix()) is None else matrix.kinds[0])

    def __init__(self, matrix: PackedMatrix, dtype: torch.dtype, padding: int | None, scale: float | None) -> None:
        super().__init__(matrix.outputs, matrix.inputs, padding, device="meta", _freeze=True)
        self.weight, self.kind, self.scale = frozen(matrix.parts[0]), matrix.kinds[0], scale
        # An empty buffer that carries the output's dtype, so that it follows `model.to(dtype)`.
        self.register_buffer("no_rows", torch.empty(0, dtype=dtype, device="cpu"), persistent=False)

    def reset_parameters(self) -> None:
        """Packed weights are never initialized."""

    @property
    def embed_scale(self) -> Tensor | None:
        """Under the dense module's name, by which peft scales an adapter's rows to match."""
        return None if self.scale is None else self.no_rows.new_full((), self.scale)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.current()
        if holds_blocks(weight):
            rows = self._uint8_matrix("weight").gather(input).to(self.no_rows.dtype)
        else:
            rows = _float_rows(input, weight, self.padding_idx)
        return rows if self.scale is None else rows * self.embed_scale

    def dequantize(self) -> Tensor:
        """The float32 table that a dense `nn.Embedding` would hold."""
        matrix = self.matrix()
        return self.weight.detach().to(torch.float32, copy=True) if matrix is None else matrix.dequantize()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kind={self.kind}"


@torch.compiler.allow_in_graph
def _float_rows(indices: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """The short way for a frozen packed weight skips the Python dispatcher, which a decoding step would notice."""
    matrix = packed_matrix(weight)
    if matrix is None or matrix.transposed or _ops.needs_gradient(weight):
        return nn.functional.embedding(indices, weight, padding)
    return matrix.gather(indices).to(weight.dtype)
