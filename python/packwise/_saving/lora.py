"""Writes a model's LoRA layers as an adapter GGUF."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packwise._gguf import File
from packwise._loading.weights import Link, _some
from packwise._saving.holders import Holder
from packwise._saving.tensors import Supply, head_parted


def changed_parameters(held: dict[str, Holder], links: list[Link], base: File | None) -> list[str]:
    """What was trained beside the adapter. Without a file to compare with, that is whatever is not frozen."""
    if base is None:
        return [
            holder.name for holder in held.values() if any(p.requires_grad for p in holder.module.parameters(False))
        ]
    plain = {name: Holder(holder.name, holder.module, holder.attribute, []) for name, holder in held.items()}
    supply = Supply(plain, links, base)
    changed = [held[supply.links[tensor].parameter].name for tensor in supply.kinds]
    return changed + ["lm_head.weight"] * head_parted(plain, links)


def _factors(tuner: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """`a` as `[experts, rank, inputs]`, and `b` with its scale."""
    if adapter in tuner.lora_A:
        a, b = tuner.lora_A[adapter].weight, tuner.lora_B[adapter].weight
    else:
        a, b = tuner.lora_embedding_A[adapter], tuner.lora_embedding_B[adapter]
    a, b = (factor.detach().to("cpu", torch.float32).flatten(1) for factor in (a, b))
    return a.unflatten(0, (getattr(tuner, "num_experts", 1), -1)), b * tuner.scaling[adapter]


def _active(holder: Holder, names: set[str]) -> list[tuple[Any, str]]:
    """The layers that add to a parameter for one of these adapters, each with that adapter's name."""
    found = []
    for tuner in holder.tuners:
        if tuner.merged:
            raise ValueError(f"the adapter is merged into {holder.name}; call unmerge_adapter(), or save the model")
        is_own = getattr(tuner, "parameter_name", "weight") == holder.attribute
        if is_own and not tuner.disable_adapters:
            found += [(tuner, name) for name in tuner.active_adapters if name in names & getattr(tuner, "r", {}).keys()]
    return found


def write(export: Any, model: Any, held: dict[str, Holder], other_changes: list[str], path: Path) -> list[str]:
    """Returns the names of the tensors that the adapter adds to."""
    tuners = [tuner for holder in held.values() for tuner in holder.tuners]
    if not tuners:
        raise ValueError("the model has no peft adapter to save; leave out adapter=True")
    if other_changes:
        raise ValueError(
            f"an adapter GGUF holds only LoRA matrices, and would lose the changes to {_some(other_changes)} (as "
            "modules_to_save and trained biases make); leave out adapter=True to save a merged model"
        )
    configs = {name: model.peft_config[name] for tuner in tuners for name in tuner.active_adapters}
    # The writer refuses other methods by their configs.
    layers, names = [], {name for name, config in configs.items() if config.peft_type == "LORA"}
    for holder in held.values():
        if factors := [_factors(*active) for active in _active(holder, names)]:
            # The sum of several adapters is one of their ranks together.
            a, b = (torch.cat(parts, dim=1) for parts in zip(*factors, strict=True))
            layers.append((holder.name, a.flatten(0, 1), b))
    return export.write_adapter(path, [json.dumps(each.to_dict(), default=_plain) for each in configs.values()], layers)


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
