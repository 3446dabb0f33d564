"""Decides which of a model's weights can be packed, and as what. It reads no values, so the model may be unloaded."""

import dis
import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from packwise import _native, _ops
from packwise._modules import PackedExperts, PackedModule, PackedUngatedExperts
from packwise._modules.linear import PackedMultiheadAttention
from packwise._modules.replace import expert_activation, is_embedding, is_linear, matching_modules

# For rows that do not fill a type's blocks: a type with blocks of 32 that is at least as precise.
_FALLBACK_KINDS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_FALLBACK_KINDS |= {"Q1_0": "Q4_0", "Q2_0": "Q4_0", "IQ3_S": "IQ4_NL"}
# Classifiers, MoE routers and position embeddings are small and sensitive, and models often read their weights directly.
_MIN_LINEAR_ROWS, _MIN_EMBEDDING_ROWS = 32, 8200
_TORCH_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, nn.MultiheadAttention)


@dataclass
class PackingPlan:
    """By parameter name: the type that each weight can take, and why each other one cannot."""

    kinds: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


def owner(model: nn.Module, name: str) -> Any:
    return model.get_submodule(name.rpartition(".")[0])


def as_rows(module: nn.Module, weight: Tensor) -> Tensor:
    """A module's weight with a row for each output."""
    return weight.mT if isinstance(module, Conv1D) or getattr(module, "is_transposed", False) else weight


def is_packable_experts(module: Any) -> bool:
    names = {name for name, _ in module.named_parameters(recurse=False)}
    has_stacks = names in (set(PackedExperts.weight_names), set(PackedUngatedExperts.weight_names))
    return has_stacks and expert_activation(module) is not None


def plan_packing(
    model: nn.Module, kind: str, skip: Sequence[str], weights: str, ties: Mapping[str, str] | None = None
) -> PackingPlan:
    """`ties` are the weights that a model which is not loaded yet will share, as `{target: source}`."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    sharers = defaultdict(list)
    for name, parameter in parameters.items():
        if parameter.ndim > 1 and parameter.is_floating_point() and not _is_packed(owner(model, name)):
            # One module holds both stacks of experts, so they go together too.
            shared = (
                owner(model, name)
                if is_packable_experts(owner(model, name))
                else parameters[(ties or {}).get(name, name)]
            )
            sharers[id(shared)].append(name)

    result, excluded, classes = PackingPlan(), matching_modules(model, skip, "skip"), set(map(type, model.modules()))
    # Any code can read a float weight.
    readers = None if weights == "float" else classes
    # A weight that several modules share is packed for all of them, or for none.
    for names in sharers.values():
        reasons = [
            "it was skipped on request"
            if owner(model, name) in excluded
            else _reason_to_skip(model, name, kind, readers, ties is not None)
            for name in names
        ]
        if len({isinstance(owner(model, name), Conv1D) for name in names}) > 1:
            reasons.append("it is shared in two layouts")
        if reason := next(filter(None, reasons), None):
            result.skipped |= dict.fromkeys(names, reason)
        else:
            widths = {name: as_rows(owner(model, name), parameters[name]).shape[-1] for name in names}
            result.kinds |= {name: _fitting_kind(kind, width) or kind for name, width in widths.items()}
    return result


def _is_packed(module: nn.Module) -> bool:
    return isinstance(module, PackedModule) and bool(module.matrices())


def in_torch_layer(model: nn.Module, path: str) -> bool:
    """torch's own transformer layers read their modules' weights, so these get float weights in any case."""
    return isinstance(owner(model, path), _TORCH_LAYERS)


def _fitting_kind(kind: str, columns: int) -> str | None:
    return next(
        (each for each in (kind, _FALLBACK_KINDS.get(kind, kind)) if columns % _native.block_size(each)[0] == 0), None
    )


def _reason_to_skip(model: nn.Module, name: str, kind: str, readers: set[type] | None, is_unloaded: bool) -> str | None:
    (path, _, attribute), module = name.rpartition("."), owner(model, name)
    is_matrix = attribute == "weight" and (is_linear(module) or is_embedding(module))
    is_attention = type(module) in (nn.MultiheadAttention, PackedMultiheadAttention) and attribute.endswith(
        "proj_weight"
    )
    if not (is_matrix or is_attention or is_packable_experts(module)) or "forward" in vars(module):
        return "it is not a plain linear, embedding or experts module"
    if not path and not is_attention:
        return "it cannot be replaced in place; wrap it in an nn.Sequential"
    if type(owner(model, path)).__module__.startswith("sentence_transformers."):
        return "sentence-transformers saves it apart from the model"
    is_uint8 = not (is_attention or in_torch_layer(model, path))
    if readers is not None and is_uint8 and _is_read_directly(model, path, attribute, readers):
        return "its parent reads its weight"
    weight = getattr(module, attribute)
    is_hooked = (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )
    if is_hooked or getattr(module, "max_norm", None) or type(weight) is not nn.Parameter:
        return "it is hooked, or computes its weight"
    if not (weight.is_cpu or is_unloaded) or weight.dtype not in _ops.FLOATS:
        return "its weight is not float32, bfloat16 or float16 on the CPU"
    rows, columns = as_rows(module, weight).shape[-2:]
    if rows < (_MIN_EMBEDDING_ROWS if isinstance(module, nn.Embedding) else _MIN_LINEAR_ROWS):
        return f"it has only {rows} rows"
    return None if columns and _fitting_kind(kind, columns) else f"its rows of {columns} values fill no block"


def _is_read_directly(model: nn.Module, path: str, attribute: str, classes: set[type]) -> bool:
    """Whether another module's code reads this one's `.weight` directly, and so would take blocks for values.

    T5 has `x.to(self.wo.weight.dtype)`, and DeBERTa hands its table to a head that reads `word_embeddings.weight`.
    """
    steps = path.split(".")
    parents = (model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps)))
    spellings: list[tuple[Any, tuple[str, ...]]]
    spellings = [(type(parent), ("self", *steps[depth:])) for depth, parent in enumerate(parents)]
    spellings += [(cls, (steps[-1],)) for cls in classes]
    return any((*spelling, attribute) in _attributes_read(cls) for cls, spelling in spellings)


@functools.cache
def _attributes_read(cls: type) -> frozenset[tuple[str, ...]]:
    """Each `a.b.c` in the class's `forward` and the methods that it goes on to name, unless only its device is."""
    chains, waiting, seen = set(), ["forward"], set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        for base in cls.__mro__:
            method = vars(base).get(name)
            if inspect.isfunction(method) and base is not nn.Module:
                found = set(_chains_in(inspect.unwrap(method).__code__))
                chains |= found
                waiting += [chain[1] for chain in found]
    return frozenset(
        chain[:end] for chain in chains for end in range(2, len(chain) + 1) if chain[end:][:1] != ("device",)
    )


def _chains_in(code: CodeType) -> Iterator[tuple[str, ...]]:
    """A variable's name, or "" for any other value, and the attributes that are taken of it in turn."""
    chain: tuple[str, ...] = ("",)
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain += (step.argval,)
        elif step.opname != "EXTENDED_ARG":
            if len(chain) > 1:
                yield chain
            # From Python 3.13 on, one instruction may name two variables.
            is_variable = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
            chain = (step.argrepr.rpartition(" ")[2] if is_variable else "",)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains_in(constant)
