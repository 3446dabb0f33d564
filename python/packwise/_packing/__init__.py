"""Packs the weights of a model that did not come from a GGUF file."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from packwise import _compat, _fusion, _native
from packwise._integrations import hf
from packwise._loading.weights import to_packed_module
from packwise._messages import format_names
from packwise._modules import PackedExperts, frozen
from packwise._modules.activations import activation_of
from packwise._packing.selection import STACKS, PackingPlan, as_rows, owner, plan_packing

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
    _quantize(torch.zeros(1, 256, device="cpu"), kind)
    return kind


def patterns(skip: str | Iterable[str]) -> list[str]:
    return [skip] if isinstance(skip, str) else list(skip)


def _quantize(weight: Tensor, kind: str) -> Tensor:
    (values, size), rows = _native.block_size(kind), weight.detach().flatten(0, -2)
    blocks = torch.empty((len(rows), rows.shape[1] // values * size), dtype=torch.uint8, device="cpu")
    step = max(_CHUNK_VALUES // rows.shape[1], 1)
    for part, out in zip(rows.split(step), blocks.split(step), strict=True):
        _native.quantize(part.cpu().contiguous(), kind, out)
    return blocks.view(*weight.shape[:-1], -1).to(weight.device)


def quantize_parameter(model: nn.Module, name: str, weight: Tensor, kind: str) -> nn.Parameter:
    """The blocks that take the place of the parameter with this name and these values."""
    try:
        return frozen(_quantize(as_rows(owner(model, name), weight), kind))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def replace_modules(model: nn.Module, plan: PackingPlan, blocks: dict[str, nn.Parameter], exact: bool) -> PackingReport:
    """Put packed modules in the place of the dense ones that `blocks` names the parameters of."""
    report = PackingReport(
        packed={_label(name): plan.kinds[name] for name in blocks},
        skipped={_label(name): reason for name, reason in plan.skipped.items()},
    )
    dense = {name.rpartition(".")[0]: owner(model, name) for name in blocks}
    replacements: dict[nn.Module, Any] = {}
    for path, module in dense.items():
        if module not in replacements and f"{path}.weight" in blocks:
            replacements[module] = to_packed_module(
                module, blocks[f"{path}.weight"], plan.kinds[f"{path}.weight"], exact
            )
        elif module not in replacements:
            stacks = {name: (blocks[f"{path}.{name}"], plan.kinds[f"{path}.{name}"]) for name in STACKS}
            activation: Any = activation_of(module.act_fn)
            replacements[module] = PackedExperts(stacks, {}, activation, module.act_fn, exact)
        replacements[module]._is_hf_initialized = True
        model.set_submodule(path, replacements[module].train(module.training))
    report.bytes_after = parameter_bytes(model)
    return report


def parameter_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def fuse_if_known(model: Any, choose_attention: bool) -> None:
    """A language model of a family that the kernels know runs as it would from a GGUF file."""
    if hf.is_pretrained(model) and _fusion.describes(model.base_model):
        if choose_attention:
            model.set_attn_implementation(hf.ATTENTION)
        hf.disable_hub_kernels(model)
        _fusion.fuse(model)


def pack(model: nn.Module, kind: str, exact: bool, skip: str | Iterable[str]) -> PackingReport:
    if not isinstance(model, nn.Module):
        raise TypeError(f"pack takes a torch.nn.Module, not {type(model).__name__}; of a pipeline, pass its .model")
    plan, before = plan_packing(model, checked_kind(kind), patterns(skip)), parameter_bytes(model)
    # Nothing changes until every weight is packed, so an error or Ctrl-C leaves the model as it was.
    made: dict[int, nn.Parameter] = {}
    for name, its_kind in plan.kinds.items():
        if id(weight := model.get_parameter(name)) not in made:
            made[id(weight)] = quantize_parameter(model, name, weight, its_kind)
    report = replace_modules(model, plan, {name: made[id(model.get_parameter(name))] for name in plan.kinds}, exact)
    report.bytes_before = before
    if report.packed and hf.is_pretrained(model):
        from packwise._packing import quantizer

        quantizer.mark_as_packed(model, kind, exact)
        fuse_if_known(model, choose_attention=hf.uses_default_attention(model.config))
    return report
