"""Packs the weights of a model that did not come from a GGUF file."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import packwise._integrations.hf  # noqa: F401 (it refuses another version of transformers, before any import fails)
from packwise import _compat, _fusion, _native, _ops
from packwise._integrations import hf
from packwise._messages import format_names
from packwise._modules import replace
from packwise._modules.base import frozen
from packwise._modules.linear import PackedMultiheadAttention
from packwise._modules.matrix import PackedMatrix
from packwise._modules.weight import stored_bytes
from packwise._packing.selection import PackingPlan, as_rows, in_torch_layer, owner, plan_packing

__getattr__ = _compat.stored_names(__name__)

# The quantizer takes float32, so this many weights at a time are converted for it.
_CHUNK_VALUES = 1 << 20


@dataclass
class PackingReport:
    """The type of each module that was packed, and why each other one that holds a matrix was not."""

    packed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    bytes_before: int = 0
    bytes_after: int = 0

    def __str__(self) -> str:
        kinds = ", ".join(f"{count} as {kind}" for kind, count in Counter(self.packed.values()).items()) or "nothing"
        head = f"Packed {kinds}: {self.bytes_before / 1e6:.1f} MB of parameters became {self.bytes_after / 1e6:.1f} MB."
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name)
        lines = [f"Left {format_names(names, 3)} dense: {reason}." for reason, names in by_reason.items()]
        return "\n".join([head, *lines])


def _label(name: str) -> str:
    return name.removesuffix(".weight")


def checked_kind(kind: str) -> str:
    """The type's name in capitals, if the quantizer can write it."""
    if not isinstance(kind, str):
        raise TypeError(f"the type must be a name such as 'Q4_K', not {kind!r}")
    kind = kind.upper()
    if kind[-2:] in ("_S", "_M", "_L") and kind[:-2].endswith("_K"):
        raise ValueError(f"{kind} is not a GGUF type but a mix of them for whole files; use {kind[:-2]!r}")
    if kind.startswith("IQ2_") or kind == "IQ3_XXS":
        raise ValueError(f"{kind} ruins a model unless it is calibrated; use Q2_K or IQ3_S, or `packwise convert`")
    _quantize(torch.zeros(1, 256, device="cpu"), kind)
    return kind


def patterns(skip: str | Iterable[str]) -> list[str]:
    return [skip] if isinstance(skip, str) else list(skip)


def _quantize(weight: Tensor, kind: str) -> Tensor:
    (values, size), rows = _native.block_size(kind), weight.detach().flatten(0, -2)
    blocks = torch.empty((len(rows), rows.shape[1] // values * size), dtype=torch.uint8, device="cpu")
    step = max(_CHUNK_VALUES // rows.shape[1], 1)
    for part, out in zip(rows.split(step), blocks.split(step), strict=True):
        _native.quantize(_ops.aligned(part.cpu()), kind, out)
    return blocks.view(*weight.shape[:-1], -1).to(weight.device)


def quantize_parameter(model: nn.Module, name: str, weight: Tensor, kind: str) -> nn.Parameter:
    """The blocks that take the place of the parameter with this name and these values."""
    try:
        return frozen(_quantize(as_rows(owner(model, name), weight), kind))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def replace_modules(model: nn.Module, matrices: dict[str, PackedMatrix], exact: bool, weights: str) -> None:
    """Put packed modules in the place of the dense ones whose parameters these are."""
    by_path: dict[str, dict[str, PackedMatrix]] = defaultdict(dict)
    for name, matrix in matrices.items():
        path, _, attribute = name.rpartition(".")
        by_path[path][attribute] = matrix
    dense = {path: model.get_submodule(path) for path in by_path}
    replacements: dict[nn.Module, Any] = {}
    for path, module in dense.items():
        if module not in replacements and isinstance(module, nn.MultiheadAttention):
            replacements[module] = PackedMultiheadAttention.convert(module, path, by_path[path], exact)
        elif module not in replacements:
            replacements[module] = replace.to_packed_module(module, by_path[path], exact)
        if replacements[module] is None:
            raise ValueError(f"{path} is a {type(module).__name__}, which cannot hold packed weights")
        if replacements[module] is not module:
            model.set_submodule(path, replacements[module])
    as_float = [
        replacements[module] for path, module in dense.items() if weights == "float" or in_torch_layer(model, path)
    ]
    replace.use_float_weights(model, as_float)
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter and parameter.is_cpu and parameter.data_ptr() % parameter.element_size():
            parameter.data = _ops.aligned(parameter.data)
    if matrices:
        replace.watch_for_analysis(model, exact)


def report_on(model: nn.Module, plan: PackingPlan, packed: Iterable[str], bytes_before: int) -> PackingReport:
    return PackingReport(
        packed={_label(name): plan.kinds[name] for name in packed},
        skipped={_label(name): reason for name, reason in plan.skipped.items()},
        bytes_before=bytes_before,
        bytes_after=parameter_bytes(model),
    )


def parameter_bytes(model: nn.Module) -> int:
    return sum(map(stored_bytes, model.parameters()))


def fuse_if_known(model: Any, choose_attention: bool) -> None:
    """A language model of a family that the kernels know runs as it would from a GGUF file."""
    if hf.is_pretrained(model) and _fusion.describes(model.base_model):
        if choose_attention:
            hf.use_our_attention(model)
        hf.disable_hub_kernels(model)
        _fusion.fuse(model)


def _outermost_pretrained(module: nn.Module) -> list[Any]:
    """The transformers models in a wrapper such as a SentenceTransformer, or the model itself."""
    if hf.is_pretrained(module):
        return [module]
    return [found for child in module.children() for found in _outermost_pretrained(child)]


def checked_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"this takes a torch.nn.Module, not {type(model).__name__}; of a pipeline, pass its .model")
    return model


def pack(model: nn.Module, kind: str, exact: bool, skip: str | Iterable[str], weights: str) -> PackingReport:
    plan = plan_packing(checked_model(model), checked_kind(kind), patterns(skip), replace.checked_weights(weights))
    before = parameter_bytes(model)
    # Nothing changes until every weight is packed, so an error or Ctrl-C leaves the model as it was.
    made: dict[int, PackedMatrix] = {}
    for name, its_kind in plan.kinds.items():
        if id(weight := model.get_parameter(name)) not in made:
            made[id(weight)] = PackedMatrix((quantize_parameter(model, name, weight, its_kind),), (its_kind,))
    replace_modules(model, {name: made[id(model.get_parameter(name))] for name in plan.kinds}, exact, weights)
    for inner in _outermost_pretrained(model):
        if any(replace.packed_modules(inner)):
            fuse_if_known(inner, choose_attention=hf.uses_default_attention(inner.config))
    return report_on(model, plan, plan.kinds, before)
