"""A quantized matrix, or a stack of them, and how its blocks map to the dense parameter's layout."""

from typing import NamedTuple

import torch
from torch import Tensor

from packwise import _ops


def _select(x: Tensor, dim: int, order: Tensor | None) -> Tensor:
    # With accelerate's offloading the blocks change device for each call, and the permutations must follow.
    return x if order is None else x.index_select(dim, order.to(x.device))


def _unselect(x: Tensor, dim: int, order: Tensor | None) -> Tensor:
    return _select(x, dim, None if order is None else order.argsort())


class PackedMatrix(NamedTuple):
    """`parts` hold a row of blocks for each output. There are two only for experts' gate and up projections."""

    parts: tuple[Tensor, ...]
    kinds: tuple[str, ...]
    input_order: Tensor | None = None
    """For each column of the blocks, the input that it multiplies."""
    output_order: Tensor | None = None
    """For each output, its row of the blocks."""
    transposed: bool = False
    """The dense parameter is `[inputs, outputs]`, as in GPT-2's `Conv1D` and gpt-oss's experts."""
    interleaved: bool = False
    """The parts' rows alternate, as in gpt-oss, and do not follow each other."""

    @property
    def outputs(self) -> int:
        return sum(part.shape[-2] for part in self.parts)

    @property
    def inputs(self) -> int:
        return _ops.row_length(self.parts[0], self.kinds[0])

    @property
    def shape(self) -> tuple[int, ...]:
        """The dense parameter's."""
        sides = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return (*self.parts[0].shape[:-2], *sides)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def to(self, device: torch.device) -> "PackedMatrix":
        orders = [None if order is None else order.to(device) for order in (self.input_order, self.output_order)]
        parts = tuple(part.to(device) for part in self.parts)
        return self._replace(parts=parts, input_order=orders[0], output_order=orders[1])

    def expert(self, index: int | slice) -> "PackedMatrix":
        return self._replace(parts=tuple(part[index] for part in self.parts))

    def rows(self, index: slice | Tensor) -> "PackedMatrix":
        """Some outputs of a matrix that has one part."""
        (blocks,) = self.parts
        rows = index if self.output_order is None else self.output_order[index]
        return self._replace(parts=(blocks[..., rows, :],), output_order=None)

    def checkpoint_blocks(self) -> Tensor:
        """The one tensor that `save_pretrained` writes: rows in the dense order, and two parts side by side."""
        if len(self.parts) > 1:
            return torch.cat(self.parts, -1)
        return (self if self.output_order is None else self.rows(slice(None))).parts[0].detach()

    def _join(self, pieces: list[Tensor], dim: int) -> Tensor:
        if len(pieces) == 1:
            return pieces[0]
        return torch.stack(pieces, dim).flatten(dim - 1, dim) if self.interleaved else torch.cat(pieces, dim)

    def split(self, y: Tensor) -> list[Tensor]:
        """The share of each part in some outputs, such as a bias."""
        count = len(self.parts)
        return list(y.unflatten(-1, (-1, count)).unbind(-1) if self.interleaved else y.chunk(count, -1))

    def dequantize(self) -> Tensor:
        """The dense parameter, in float32."""
        values = self._join([_ops.dequantize(part, kind) for part, kind in self._typed_parts()], -2)
        values = _unselect(_select(values, -2, self.output_order), -1, self.input_order)
        return values.mT.contiguous() if self.transposed else values

    def gather(self, indices: Tensor) -> Tensor:
        """The float32 weights of some outputs of a matrix that has one part."""
        rows = indices if self.output_order is None else self.output_order[indices]
        return _unselect(_ops.gather(self.parts[0], self.kinds[0], rows), -1, self.input_order)

    def matmul(self, x: Tensor, exact: bool) -> Tensor:
        """Outputs from inputs: `x @ W.T`, for `W` of `[outputs, inputs]`."""
        x = _select(x, -1, self.input_order)
        # On a Mac, decoding is bound by the time to launch kernels, and torch's dispatcher would add to that.
        is_direct = x.is_mps and not (torch.compiler.is_compiling() or _ops.needs_gradient(x))
        multiply = _ops.devices.matmul if is_direct else _ops.matmul
        y = self._join([multiply(x, part, kind, exact) for part, kind in self._typed_parts()], -1)
        return _select(y, -1, self.output_order)

    def matmul_backward(self, y: Tensor) -> Tensor:
        """`y @ W`"""
        shares = zip(self.split(_unselect(y, -1, self.output_order)), self._typed_parts(), strict=True)
        first, *others = (_ops.matmul_backward(share, part, kind) for share, (part, kind) in shares)
        return _unselect(sum(others, first), -1, self.input_order)

    def _typed_parts(self) -> list[tuple[Tensor, str]]:
        return list(zip(self.parts, self.kinds, strict=True))
