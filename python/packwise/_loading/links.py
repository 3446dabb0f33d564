"""How a GGUF tensor relates to a transformers parameter, in both directions."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packwise import _ops
from packwise._gguf import GgufFile
from packwise._modules import encoding
from packwise._modules.matrix import PackedMatrix


@dataclass
class TensorLink:
    """How a GGUF tensor is made from a transformers parameter.

    The parameter is `transposed` if need be, then `rows` and `columns` index it, and `values` names an elementwise
    function. The other fields say how the file stores the result.
    """

    tensor: str
    shape: list[int]
    parameter: str
    parameter_shape: list[int]
    role: str
    transposed: bool = False
    rows: list[int] | None = None
    columns: list[int] | None = None
    values: str = "same"
    usual_name: str | None = None
    """The name that other files give these values, if this file has another."""
    first_row: int | None = None
    """Where they start in a fused tensor."""
    scale: list[float] | None = None
    """What the stored values are multiplied by: one factor, or one for each expert."""
    fold: dict[str, Any] | None = None
    """For a Hadamard-folded matrix: an `order` of its columns or None, their `signs`, and the `block_size`."""
    stored_shape: list[int] | None = None
    """The tensor's shape, if it has more axes than the matrix."""

    @property
    def name(self) -> str:
        """Unlike `tensor`, it differs between the parts of a fused tensor."""
        return self.usual_name or self.tensor

    @property
    def own_rows(self) -> slice:
        """Its rows of the file's tensor."""
        return slice(None) if self.first_row is None else slice(self.first_row, self.first_row + self.shape[0])

    @property
    def stacks_heads(self) -> bool:
        """Whether the tensor is a stack with a matrix for each head, where the parameter is one matrix for them all."""
        return len(self.shape) == 3 and len(self.parameter_shape) == 2

    @property
    def unpicked_shape(self) -> list[int]:
        """The parameter's shape, with as many axes as the tensor has."""
        if self.stacks_heads:
            return [self.shape[0], self.parameter_shape[0] // self.shape[0], self.parameter_shape[1]]
        if len(self.shape) == len(self.parameter_shape):
            return self.parameter_shape
        # A convolution's weight is a matrix with a row for each output.
        return [self.shape[0], math.prod(self.parameter_shape[1:])] if self.columns else self.shape

    def signs(self) -> Tensor | None:
        return None if self.fold is None else encoding.signs_from_text(self.fold["signs"], self.fold["block_size"])

    def factors(self) -> Tensor:
        """The scale, with the shape of the stack."""
        if self.scale is None:
            return torch.ones(self.shape[:-2], dtype=torch.float32, device="cpu")
        return torch.tensor(self.scale, dtype=torch.float32, device="cpu").view(self.shape[:-2])

    def input_order(self) -> list[int] | None:
        """For each stored column, the parameter's, or None if they are the same."""
        if self.fold is None or self.fold["order"] is None:
            return self.columns
        order = [self.columns[column] for column in self.fold["order"]] if self.columns else self.fold["order"]
        return None if order == sorted(order) else order

    def blocks(self, file: GgufFile) -> Tensor:
        """A matrix's bytes where they lie, with a row for each output."""
        if self.first_row is None:
            return file.blocks(self.tensor, self.shape)
        return file.blocks(self.tensor, file.tensors[self.tensor].shape[-2:], self.own_rows)

    def read(self, file: GgufFile) -> Tensor:
        """The float32 values that a plain tensor would hold."""
        if self.role == "indices":
            return file.indices(self.tensor).view(self.shape).float()
        if self.role in ("matrix", "table"):
            values = _ops.dequantize(self.blocks(file), file.tensors[self.tensor].kind)
        elif self.first_row is None:
            return file.dequantize(self.tensor, self.shape)
        else:
            return file.dequantize(self.tensor, [-1])[self.own_rows].clone()
        if self.scale is not None:
            values *= self.factors()[..., None, None]
        if self.fold is not None:
            values = encoding.unselect(encoding.unfold(values, self.signs()), -1, _index_tensor(self.fold["order"]))
        return values

    def encode(self, values: Tensor) -> Tensor:
        """The values to store for those of a plain tensor."""
        if self.fold is not None:
            values = encoding.fold(encoding.select(values.float(), -1, _index_tensor(self.fold["order"])), self.signs())
        return values if self.scale is None else values.float() / self.factors()[..., None, None]


def _index_tensor(indices: list[int] | None) -> Tensor | None:
    return None if indices is None else torch.from_numpy(np.array(indices, np.int64))


def dequantize_parameter(file: GgufFile, links: list[TensorLink]) -> Tensor:
    """The dense float32 parameter that these links make up."""
    first = links[0]
    parameter = None
    for link in links:
        values = link.read(file)
        if link.values != "same":
            values = {"plus_one": lambda x: x - 1, "negative_exp": lambda x: (-x).log()}[link.values](values)
        if not link.transposed and link.rows is None and link.columns is None:
            return values.view(link.parameter_shape)
        parameter = torch.empty(first.unpicked_shape, dtype=torch.float32) if parameter is None else parameter
        target = parameter.mT if link.transposed else parameter
        if link.rows is not None:
            target.index_copy_(max(target.ndim - 2, 0), _index_tensor(link.rows), values)
        elif link.columns is not None:
            target.index_copy_(-1, _index_tensor(link.columns), values)
        else:
            target.copy_(values)
    assert parameter is not None
    return parameter.view(first.parameter_shape)


def packed_parameter(file: GgufFile, links: list[TensorLink]) -> PackedMatrix | None:
    """The same as blocks, or None if the links' tensors differ too much to be one matrix."""
    first = links[0]
    parts, kinds = tuple(link.blocks(file) for link in links), tuple(file.tensors[link.tensor].kind for link in links)
    if any(link.fold != first.fold for link in links):
        return None
    is_scaled = any(link.scale is not None for link in links)
    scale = torch.stack([link.factors() for link in links], -1) if is_scaled else None
    matrix = PackedMatrix(parts, kinds, scale=scale, signs=first.signs())
    if len(first.shape) == 3:
        return matrix._replace(interleaved=first.transposed and len(links) == 2)
    if len(links) > 1:
        if len(set(kinds)) > 1 or is_scaled:
            return None
        joined = [row for link in links for row in link.rows or ()]
        order = None if joined == sorted(joined) else torch.tensor(joined, device="cpu").argsort()
        return matrix._replace(parts=(torch.cat(parts),), kinds=kinds[:1], output_order=order)
    rows, columns = _index_tensor(first.rows), _index_tensor(first.input_order())
    return matrix._replace(input_order=columns, output_order=None if rows is None else rows.argsort())
