"""Packed linear modules."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from packwise import _analysis, _ops
from packwise._modules.base import FromWeight, PackedModule, frozen, holds_blocks
from packwise._modules.matrix import PackedMatrix
from packwise._modules.weight import packed_matrix


@torch.compiler.allow_in_graph
def _float_matmul(x: Tensor, weight: Tensor, transposed: bool, exact: bool) -> Tensor:
    matrix = None if _ops.needs_gradient(weight) else packed_matrix(weight)
    if matrix is not None and matrix.transposed == transposed:
        return matrix.matmul(x, exact)
    return x @ (weight if transposed else weight.T)


def _of_matrix(read: Any) -> FromWeight:
    return FromWeight(lambda module: None if (matrix := module.matrix()) is None else read(matrix))


class PackedProjection(PackedModule):
    """Where GGUF permutes the matrix's rows or columns, this permutes activations to match.

    With float weights, `blocks`, `kind` and the two orders are None once the weight is unpacked.
    """

    blocks: Any = _of_matrix(lambda matrix: matrix.parts[0])
    kind: Any = _of_matrix(lambda matrix: matrix.kinds[0])
    input_order: Any = _of_matrix(lambda matrix: matrix.input_order)
    output_order: Any = _of_matrix(lambda matrix: matrix.output_order)

    def _uint8_matrix(self, name: str) -> PackedMatrix:
        orders = self.input_order, self.output_order
        return PackedMatrix((self.weight,), (self.kind,), *orders, **self._encodings.get(name, {}))

    def _project(self, x: Tensor, transposed: bool) -> Tensor:
        weight = self.current()
        if holds_blocks(weight):
            y = self._uint8_matrix("weight").matmul(x, self.exact)
        else:
            y = _float_matmul(x, weight, transposed, self.exact)
        if not self.exact and not self.training:
            _analysis.watch_gradient(self, y)
        return y if self.bias is None else y.add_(self.bias.to(y.dtype))

    def dequantize(self) -> Tensor:
        """The float32 matrix that the dense module would hold."""
        matrix = self.matrix()
        return self.weight.detach().to(torch.float32, copy=True) if matrix is None else matrix.dequantize()


class PackedLinear(PackedProjection, nn.Linear):
    replaces_conv1d = False
    """With uint8 weights a `Conv1D` becomes this class too, since blocks have a row for each output."""

    def __init__(self, matrix: PackedMatrix, bias: nn.Parameter | None, exact: bool) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.exact = matrix.inputs, matrix.outputs, exact
        self.kind, self.input_order, self.output_order = matrix.kinds[0], matrix.input_order, matrix.output_order
        self.weight = frozen(matrix.parts[0])
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        return self._project(input, False)

    def follow_blocks(self) -> None:
        super().follow_blocks()
        for name in ("input_order", "output_order"):
            if vars(self).get(name) is not None and not self.weight.is_meta:
                setattr(self, name, getattr(self, name).to(self.weight.device))

    def _float_weight(self, path: str, name: str, matrix: PackedMatrix, shared: dict[Any, Any]) -> nn.Parameter:
        return super()._float_weight(path, name, matrix._replace(transposed=self.replaces_conv1d), shared)

    def use_float_weights(self, path: str, shared: dict[Any, Any]) -> None:
        self.follow_blocks()
        super().use_float_weights(path, shared)
        if self.replaces_conv1d:
            self.nx, self.nf = self.__dict__.pop("in_features"), self.__dict__.pop("out_features")
            self.__class__ = PackedConv1D

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kind={self.kind}"


class PackedGroupedLinear(PackedLinear):
    """A block-diagonal projection: each group of the input's second last axis has its own rows of the weight."""

    n_groups: int

    def forward(self, input: Tensor) -> Tensor:
        weight, rows = self.current(), self.out_features // self.n_groups
        matrix = None if _ops.needs_gradient(weight) else self.matrix()
        if matrix is None:
            return torch.einsum("...gi,goi->...go", input, weight.unflatten(0, (self.n_groups, rows)))
        groups = [matrix.rows(slice(first, first + rows)) for first in range(0, self.out_features, rows)]
        return torch.stack([group.matmul(x, self.exact) for group, x in zip(groups, input.unbind(-2), strict=True)], -2)


class PackedConv1D(PackedProjection, Conv1D):
    """GPT-2's linear module with a float weight, which is `[inputs, outputs]`."""

    def forward(self, x: Tensor) -> Tensor:
        return self._project(x, True)

    def __repr__(self) -> str:
        return f"PackedConv1D(nf={self.nf}, nx={self.nx}, kind={self.kind})"


class PackedMultiheadAttention(PackedModule, nn.MultiheadAttention):
    """torch's attention hands its weights to one function, so they are always float weights."""

    weight_names = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")

    @classmethod
    def convert(cls, module: Any, path: str, matrices: dict[str, PackedMatrix], exact: bool) -> Any:
        module.__class__, module.exact = cls, exact
        for name, matrix in matrices.items():
            module.dense_dtype = getattr(module, name).dtype
            setattr(module, name, module._float_weight(path, name, matrix, {}))
        return module

    def use_float_weights(self, path: str, shared: dict[Any, Any]) -> None:
        pass
