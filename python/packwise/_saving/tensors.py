"""Which of a model's tensors differ from its file's, the type that each of those needs, and their bytes."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packwise import _native, _ops
from packwise._gguf import GgufFile
from packwise._loading.links import TensorLink, dequantize_parameter
from packwise._messages import format_names
from packwise._modules.matrix import PackedMatrix
from packwise._saving.parameters import ParameterRef

HEAD, EMBEDDING = "output.weight", "token_embd.weight"
_FLOAT_KINDS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
# A type will do if in a typical changed row it adds an error of at most this share of the change.
_MAX_ERROR_PER_CHANGE = 0.1
_SAMPLED_ROWS = 256

Blocks = tuple[str, Tensor]
"""A type, and rows of its blocks in the file's order."""


def _to_gguf_layout(values: Tensor, link: TensorLink) -> Tensor:
    """The stored values that a link makes of its parameter: the inverse of `dequantize_parameter`."""
    values = values.reshape(link.unpicked_shape)
    values = values.mT if link.transposed else values
    if link.rows is not None:
        values = values.index_select(max(values.ndim - 2, 0), torch.tensor(link.rows))
    if link.columns is not None:
        values = values.index_select(-1, torch.tensor(link.columns))
    if link.values != "same":
        values = {"plus_one": lambda x: x + 1, "negative_exp": lambda x: -x.exp()}[link.values](values.float())
    return link.encode(values)


def _as_blocks(values: Tensor) -> Blocks:
    if values.dtype == torch.long:
        return "I32", values.int().view(torch.uint8)
    values = values if values.dtype in _FLOAT_KINDS else values.float()
    return _FLOAT_KINDS[values.dtype], values.contiguous().view(torch.uint8)


def _expert_blocks(matrix: PackedMatrix, link: TensorLink) -> Blocks | None:
    projection = link.tensor.split(".")[-2].removeprefix("ffn_").removesuffix("_exps")
    if link.rows is None:
        return (matrix.kinds[0], matrix.parts[0].cpu()) if len(matrix.parts) == 1 else None
    index = ("gate", "up").index(projection)
    if len(matrix.parts) == 2:
        return matrix.kinds[index], matrix.parts[index].cpu()
    return matrix.kinds[0], matrix.parts[0].cpu().chunk(2, dim=1)[index]


def _has_encoding_of(matrix: PackedMatrix, link: TensorLink) -> bool:
    """Whether the matrix's blocks are scaled and folded as the file says that the link's are."""
    signs = link.signs()
    if (matrix.signs is None) != (signs is None):
        return False
    if matrix.signs is not None and signs is not None and not torch.equal(matrix.signs.cpu(), signs):
        return False
    if matrix.scale is None:
        return link.scale is None
    return torch.equal(matrix.scale[..., -1 if "ffn_up_exps" in link.tensor else 0].cpu(), link.factors())


def _packed_blocks(ref: ParameterRef, link: TensorLink) -> Blocks | None:
    """A packed module's own blocks, unless the file needs its columns in another order, which would break them up."""
    matrix = ref.matrix
    if matrix is None or link.stacks_heads or not _has_encoding_of(matrix, link):
        return None
    blocks = ref.tensor
    if blocks.ndim == 3:
        return _expert_blocks(matrix, link)
    rows, columns = (None if order is None else order.tolist() for order in (matrix.output_order, matrix.input_order))
    if columns != link.input_order() or [matrix.inputs] != link.shape[1:]:
        return None
    if matrix.outputs != link.parameter_shape[int(link.transposed)]:
        return None
    identity = list(range(len(blocks)))
    picked = [(rows or identity)[row] for row in link.rows or identity]
    return matrix.kinds[0], blocks.cpu() if picked == identity else blocks.cpu()[picked]


def _bits(kind: str) -> float:
    values, size = _native.block_size(kind)
    return 8 * size / values


def _abs_max(values: Tensor) -> float:
    """The largest magnitude, or NaN if there is one."""
    return torch.stack(values.aminmax()).abs().max().item()


def _kind_preserving_update(before: Tensor, after: Tensor, old: str) -> str:
    """The smallest type, no coarser than the old one, that keeps the change.

    Rounding to the old type would take most weights back to where they were, since training moves them by less than
    its step.
    """
    before, after = before.flatten(0, -2), after.flatten(0, -2)
    rows = (before != after).any(1).nonzero().flatten()
    rows = rows[:: math.ceil(len(rows) / _SAMPLED_ROWS)] if len(rows) else torch.tensor([0])
    sample, fits_half = after[rows].float(), _abs_max(after) <= torch.finfo(torch.float16).max
    change = (sample - before[rows]).norm(dim=1)
    for kind in ("BF16", "F16") if old == "BF16" else ("Q8_0", "F16", "BF16"):
        values, size = _native.block_size(kind)
        if _bits(kind) < _bits(old) or sample.shape[1] % values or not (fits_half or kind == "BF16"):
            continue
        blocks = torch.empty((len(sample), sample.shape[1] // values * size), dtype=torch.uint8)
        _native.quantize(sample, kind, blocks)
        if ((_ops.dequantize(blocks, kind) - sample).norm(dim=1) - _MAX_ERROR_PER_CHANGE * change).median() <= 0:
            return kind
    return "F32"


def is_head_untied(parameters: dict[str, ParameterRef], links: list[TensorLink]) -> bool:
    """Whether `lm_head` no longer equals the token embedding, although the config ties them."""
    link = next(link for link in links if link.tensor == EMBEDDING)
    head, table = parameters.get("lm_head.weight"), parameters.get(link.parameter)
    if head is None or table is None or any(link.tensor == HEAD for link in links):
        return False
    if not head.tuners and not table.tuners and (head.matrix is None) == (table.matrix is None):
        return not torch.equal(head.tensor.cpu(), table.tensor.cpu())
    # A tied adapter's two products may be summed in different orders.
    return not torch.allclose(head.values(link, merged=True), table.values(link, merged=True), rtol=1e-6, atol=1e-7)


class ChangedTensors:
    """The tensors that cannot be copied from the base. Only one of them is in memory at a time."""

    def __init__(self, parameters: dict[str, ParameterRef], links: list[TensorLink], base: GgufFile | None) -> None:
        self.parameters, self.base = parameters, base
        self.links = {link.name: link for link in links}
        self.base_links: dict[str, list[TensorLink]] = defaultdict(list)
        for link in base.description["links"] if base and base.description else []:
            self.base_links[link["parameter"]].append(TensorLink(**link))
        self._check_names()
        self._merged: set[str] = set()
        kinds = {link.name: self._kind(link) for link in links if link.parameter in parameters}
        self.changed = {name: kind for name, kind in kinds.items() if kind is not None}
        """The type that each changed link needs, by the link's name."""
        self.kinds = self._tensor_kinds()
        """The same by the file's tensors, each of which may hold several links."""
        self._latest: tuple[str, Blocks] | None = None

    def _tensor_kinds(self) -> dict[str, str]:
        kinds: dict[str, str] = {}
        for name, kind in self.changed.items():
            link = self.links[name]
            if self.base and link.first_row is not None:
                # A fused tensor has one type, in which its unchanged parts are rounded again.
                kind = max([kinds.get(link.tensor, kind), kind, self.base.tensors[link.tensor].kind, "Q8_0"], key=_bits)
            kinds[link.tensor] = kind
        return kinds

    def _check_names(self) -> None:
        linked = {link.parameter for link in self.links.values()}
        # A tied head has no link, and a model that was loaded without a head leaves the file's as it is.
        unplaced = [ref.name for name, ref in self.parameters.items() if name not in linked | {"lm_head.weight"}]
        missing = linked - self.parameters.keys() - ({"lm_head.weight"} & self.base_links.keys())
        if unplaced:
            raise ValueError(f"a GGUF file of this architecture has no place for {format_names(unplaced)}")
        if missing:
            raise ValueError(
                f"a GGUF file of this architecture needs {format_names(sorted(missing))}, which the model lacks"
            )

    def _adapted(self, link: TensorLink) -> Tensor | None:
        """The parameter with its adapters merged in, if they change it."""
        ref = self.parameters[link.parameter]
        if not ref.tuners:
            return None
        values = ref.values(link, merged=True)
        return None if torch.equal(values, ref.values(link, merged=False).float()) else values

    def _is_unchanged(self, link: TensorLink, values: Tensor) -> bool:
        links = self.base_links[link.parameter]
        return (
            self.base is not None
            and link in links
            and torch.equal(dequantize_parameter(self.base, links).to(values.dtype), values)
        )

    def _blocks(self, link: TensorLink) -> Blocks | None:
        """Blocks that hold exactly the parameter: its own, or for a head that was tied, the base's embedding."""
        ref, base = self.parameters[link.parameter], self.base
        blocks = _packed_blocks(ref, link)
        is_new_head = blocks is None and link.tensor == HEAD and base is not None and HEAD not in base.tensors
        table = self.links[EMBEDDING] if is_new_head else None
        if base and table and not (table.scale or table.fold) and self._is_unchanged(table, ref.tensor.cpu()):
            return base.tensors[EMBEDDING].kind, base.blocks(EMBEDDING, link.shape)
        return blocks

    def _kind(self, link: TensorLink) -> str | None:
        """The type to write a tensor in, or None if the base's will do."""
        ref, base, adapted = self.parameters[link.parameter], self.base, self._adapted(link)
        if adapted is not None:
            self._merged.add(link.name)
        elif packed := self._blocks(link):
            if base is None or link not in self.base_links[link.parameter]:
                return packed[0]
            is_same = base.tensors[link.tensor].kind == packed[0]
            return None if is_same and torch.equal(link.blocks(base), packed[1]) else packed[0]
        values = ref.values(link, merged=False) if adapted is None else adapted
        if adapted is None and self._is_unchanged(link, values):
            return None
        if link.role == "indices":
            return "I32"
        if not math.isfinite(_abs_max(values)):
            raise ValueError(f"{ref.name} holds NaN or infinity: its training diverged")
        if link.role not in ("matrix", "table"):
            return "F32"
        after = _to_gguf_layout(values, link)
        if before := self._before(link, adapted is not None):
            return _kind_preserving_update(before[1], after, before[0])
        return _FLOAT_KINDS.get(after.dtype, "F32")

    def _before(self, link: TensorLink, is_adapted: bool) -> tuple[str, Tensor] | None:
        """The type and the values that a matrix had before it was trained, if they are known."""
        ref, olds = (
            self.parameters[link.parameter],
            {old.name: old for each in self.base_links.values() for old in each},
        )
        old = olds.get(link.name) or (olds.get(EMBEDDING) if link.tensor == HEAD else None)
        if self.base and old and old.shape[1:] == link.shape[1:]:
            values = old.read(self.base)[: link.shape[0]]
            # An embedding may have been resized.
            values = torch.cat([values, values.new_zeros(link.shape[0] - len(values), *link.shape[1:])])
            return self.base.tensors[old.tensor].kind, link.encode(values)
        if not is_adapted:
            return None
        values = _to_gguf_layout(ref.values(link, merged=False), link)
        return _FLOAT_KINDS.get(values.dtype, "F32") if ref.matrix is None else ref.matrix.kinds[0], values

    def write(self, export: Any, path: Path, kind: str | None) -> dict[str, str]:
        """Writes the file, and returns each tensor's type."""
        if kind == "same":
            export.keep_types()
            if problem := export.measure_directions(list(self.kinds), torch.get_num_threads()):
                warnings.warn(
                    f'kind="same" could not run the base on text, so the saved model has more rounding noise: {problem}',
                    stacklevel=5,
                )
        mix = None if kind == "same" else kind
        return dict(export.write(path, self.kinds, self.matrix, mix, torch.get_num_threads()))

    def updates(self) -> Iterator[tuple[TensorLink, Tensor, Tensor]]:
        """Each changed matrix whose earlier values are known, with those and its new ones, as a file stores them."""
        for name in self.changed:
            link = self.links[name]
            if link.role in ("matrix", "table") and (before := self._before(link, name in self._merged)):
                yield link, before[1], self._new_values(link)

    def matrix(self, name: str, index: int) -> Blocks:
        """One matrix of a tensor: the only one, or one expert's."""
        links = [link for link in self.links.values() if link.tensor == name]
        if self._latest is None or self._latest[0] != name:
            self._latest = None
            self._latest = name, self._new_blocks(links[0]) if links[0].first_row is None else self._fused(links)
        kind, blocks = self._latest[1]
        return kind, (blocks[index] if len(links[0].shape) == 3 else blocks).contiguous()

    def _new_values(self, link: TensorLink) -> Tensor:
        return _to_gguf_layout(self.parameters[link.parameter].values(link, merged=link.name in self._merged), link)

    def _new_blocks(self, link: TensorLink) -> Blocks:
        return (None if link.name in self._merged else self._blocks(link)) or _as_blocks(self._new_values(link))

    def _fused(self, links: list[TensorLink]) -> Blocks:
        """The file's tensor, with the rows of its changed parts replaced."""
        assert self.base is not None
        values = self.base.dequantize(links[0].tensor, [-1, *links[0].shape[1:]]).clone()
        for link in links:
            if link.name in self.changed:
                values[link.own_rows] = self._new_values(link)
        return _as_blocks(values)
