"""A quantized matrix, or a stack of them, and how its blocks map to the dense parameter's layout."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from packwise import _ops
from packwise._modules.encoding import fold, select, unfold, unselect

SMALL_TENSORS = ("input_order", "output_order", "scale", "signs")
"""The fields of a `PackedMatrix` that hold a tensor or None."""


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
    scale: Tensor | None = None
    """What the stored values are multiplied by: for each expert, if there are any, a factor for each part."""
    signs: Tensor | None = None
    """Those of a Hadamard-folded matrix; see `encoding`. They apply after `input_order`."""

    @property
    def is_encoded(self) -> bool:
        """Whether the stored values differ from the weights."""
        return self.scale is not None or self.signs is not None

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
        moved = {name: tensor.to(device) for name, tensor in self.small_tensors().items()}
        return self._replace(parts=tuple(part.to(device) for part in self.parts), **moved)

    def small_tensors(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SMALL_TENSORS if getattr(self, name) is not None}

    def expert(self, index: int | slice) -> "PackedMatrix":
        scale = None if self.scale is None else self.scale[index]
        return self._replace(parts=tuple(part[index] for part in self.parts), scale=scale)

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

    def _scaled(self, pieces: list[Tensor]) -> list[Tensor]:
        """Multiplies each part's values, or its products, by its scale."""
        if self.scale is None:
            return pieces
        factors = self.scale.to(pieces[0].device).unbind(-1)
        factors = factors if self.scale.ndim == 1 else tuple(each[:, None, None] for each in factors)
        return [piece * factor for piece, factor in zip(pieces, factors, strict=True)]

    def _decode_columns(self, values: Tensor) -> Tensor:
        return unselect(unfold(values, self.signs), -1, self.input_order)

    def dequantize(self) -> Tensor:
        """The dense parameter, in float32."""
        values = self._join(self._scaled([_ops.dequantize(part, kind) for part, kind in self._typed_parts()]), -2)
        values = self._decode_columns(select(values, -2, self.output_order))
        return values.mT.contiguous() if self.transposed else values

    def gather(self, indices: Tensor) -> Tensor:
        """The float32 weights of some outputs of a matrix that has one part."""
        rows = indices if self.output_order is None else self.output_order[indices]
        return self._decode_columns(self._scaled([_ops.gather(self.parts[0], self.kinds[0], rows)])[0])

    def matmul(self, x: Tensor, exact: bool) -> Tensor:
        """Outputs from inputs: `x @ W.T`, for `W` of `[outputs, inputs]`."""
        dtype, x = x.dtype, select(x, -1, self.input_order)
        if self.is_encoded:
            # Products could overflow float16 before they are scaled.
            x = fold(x.float(), self.signs)
        # On a Mac, decoding is bound by the time to launch kernels, and torch's dispatcher would add to that.
        is_direct = x.is_mps and not (torch.compiler.is_compiling() or _ops.needs_gradient(x))
        multiply = _ops.devices.matmul if is_direct else _ops.matmul
        y = self._join(self._scaled([multiply(x, part, kind, exact) for part, kind in self._typed_parts()]), -1)
        return select(y.to(dtype) if self.is_encoded else y, -1, self.output_order)

    def matmul_backward(self, y: Tensor) -> Tensor:
        """`y @ W`"""
        shares = self._scaled(self.split(unselect(y.float() if self.is_encoded else y, -1, self.output_order)))
        pairs = zip(shares, self._typed_parts(), strict=True)
        first, *others = (_ops.matmul_backward(share, part, kind) for share, (part, kind) in pairs)
        return self._decode_columns(sum(others, first)).to(y.dtype)

    def _typed_parts(self) -> list[tuple[Tensor, str]]:
        return list(zip(self.parts, self.kinds, strict=True))
