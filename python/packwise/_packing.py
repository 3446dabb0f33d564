"""Packs the weights of a model that did not come from a GGUF file."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from packwise import _native, _ops
from packwise._loading import is_plain, packed_like
from packwise._modules import PackedEmbedding, PackedLinear, frozen
from packwise._plan import hooks_of

# For rows that do not fill blocks of 256: a type with blocks of 32 that is at least as precise.
_NARROW = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
# Classifiers, routers and tables of positions are small and sensitive, and models often read their weights directly.
_FEWEST_OUTPUTS, _FEWEST_TABLE_ROWS = 32, 8200
# torch's own modules that read their submodules' weights without calling them.
_READ_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


@dataclass
class Report:
    """The type of each module that was packed, and why each other one that holds a matrix was not."""

    packed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    bytes_before: int = 0
    bytes_after: int = 0

    def __str__(self) -> str:
        kinds = ", ".join(f"{count} as {kind}" for kind, count in Counter(self.packed.values()).items()) or "nothing"
        head = f"Packed {kinds}: {self.bytes_before / 1e6:.1f} MB of parameters became {self.bytes_after / 1e6:.1f} MB."
        return "\n".join([head, *(f"Left {name} dense: {reason}." for name, reason in self.skipped.items())])


def _quantize(matrix: Tensor, kind: str) -> Tensor:
    values, size = _native.block_size(kind)
    blocks = torch.empty((len(matrix), matrix.shape[1] // values * size), dtype=torch.uint8, device="cpu")
    _native.quantize(matrix.detach().contiguous(), kind, blocks)
    return blocks


def _fitting(kind: str, columns: int) -> str | None:
    return next((each for each in (kind, _NARROW.get(kind, kind)) if columns % _native.block_size(each)[0] == 0), None)


def _matrix(module: Any) -> Tensor:
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def _obstacle(model: nn.Module, name: str, module: Any, kind: str) -> str | None:
    if not any(is_plain(module, cls) for cls in (nn.Linear, nn.Embedding, Conv1D)) or "forward" in vars(module):
        return "it is not a plain linear or embedding module"
    if not name:
        return "it cannot be replaced in place; wrap it in an nn.Sequential"
    if isinstance(model.get_submodule(name.rpartition(".")[0]), _READ_WEIGHTS):
        return "its parent reads its weight"
    if hooks_of(module) or getattr(module, "max_norm", None) or type(module.weight) is not nn.Parameter:
        return "it is hooked, or computes its weight"
    if not module.weight.is_cpu or module.weight.dtype not in _ops.FLOATS:
        return "its weight is not float32, bfloat16 or float16 on the CPU"
    rows, columns = _matrix(module).shape
    if rows < (_FEWEST_TABLE_ROWS if isinstance(module, nn.Embedding) else _FEWEST_OUTPUTS):
        return f"it has only {rows} rows"
    return None if columns and _fitting(kind, columns) else f"its rows of {columns} values fill no block"


def pack(model: nn.Module, kind: str, exact: bool) -> Report:
    kind = kind.upper()
    _quantize(torch.zeros(1, 256, device="cpu"), kind)  # Refuse a bad type before changing anything.
    report = Report(bytes_before=sum(parameter.nbytes for parameter in model.parameters()))
    holders = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.ndim > 1 and parameter.is_floating_point():
            holders[id(parameter)].append(name)

    # A weight that several modules share is packed for all of them, or for none.
    for names in holders.values():
        paths = [name.rpartition(".")[0] for name in names]
        modules = [model.get_submodule(path) for path in paths]
        obstacles = [_obstacle(model, path, module, kind) for path, module in zip(paths, modules, strict=True)]
        if len({isinstance(module, Conv1D) for module in modules}) > 1:
            obstacles.append("it is shared in two layouts")
        if obstacle := next(filter(None, obstacles), None):
            report.skipped |= {name.removesuffix(".weight"): obstacle for name in names}
            continue
        fitting = _fitting(kind, _matrix(modules[0]).shape[1]) or kind
        blocks = frozen(_quantize(_matrix(modules[0]), fitting))
        for path, module in zip(paths, modules, strict=True):
            if not isinstance(model.get_submodule(path), (PackedLinear, PackedEmbedding)):
                packed: Any = packed_like(module, blocks, fitting, exact)
                model.set_submodule(path, packed.train(module.training))
            report.packed[path] = fitting
    report.bytes_after = sum(parameter.nbytes for parameter in model.parameters())
    return report
