"""Writes a model's LoRA layers as an adapter GGUF."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packwise._gguf import GgufFile
from packwise._loading.links import TensorLink
from packwise._messages import format_names
from packwise._saving.parameters import ParameterRef
from packwise._saving.tensors import ChangedTensors, is_head_untied


def changed_parameters(
    parameters: dict[str, ParameterRef], links: list[TensorLink], base: GgufFile | None
) -> list[str]:
    """What was trained beside the adapter. Without a file to compare with, that is whatever is not frozen."""
    if base is None:
        return [ref.name for ref in parameters.values() if any(p.requires_grad for p in ref.module.parameters(False))]
    plain = {name: ParameterRef(ref.name, ref.module, ref.attribute, []) for name, ref in parameters.items()}
    tensors = ChangedTensors(plain, links, base)
    changed = [parameters[tensors.links[name].parameter].name for name in tensors.changed]
    return [*changed, "lm_head.weight"] if is_head_untied(plain, links) else changed


def _lora_factors(tuner: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """`a` as `[experts, rank, inputs]`, and `b` with its scale."""
    if adapter in tuner.lora_A:
        a, b = tuner.lora_A[adapter].weight, tuner.lora_B[adapter].weight
    else:
        a, b = tuner.lora_embedding_A[adapter], tuner.lora_embedding_B[adapter]
    a, b = (factor.detach().to("cpu", torch.float32).flatten(1) for factor in (a, b))
    return a.unflatten(0, (getattr(tuner, "num_experts", 1), -1)), b * tuner.scaling[adapter]


def _active(ref: ParameterRef, names: set[str]) -> list[tuple[Any, str]]:
    """The layers that add to a parameter for one of these adapters, each with that adapter's name."""
    found = []
    for tuner in ref.tuners:
        if tuner.merged:
            raise ValueError(f"the adapter is merged into {ref.name}; call unmerge_adapter(), or save the model")
        is_own = getattr(tuner, "parameter_name", "weight") == ref.attribute
        if is_own and not tuner.disable_adapters:
            found += [(tuner, name) for name in tuner.active_adapters if name in names & getattr(tuner, "r", {}).keys()]
    return found


def write(
    export: Any, model: Any, parameters: dict[str, ParameterRef], other_changes: list[str], path: Path
) -> list[str]:
    """Returns the names of the tensors that the adapter adds to."""
    tuners = [tuner for ref in parameters.values() for tuner in ref.tuners]
    if not tuners:
        raise ValueError("the model has no peft adapter to save; leave out adapter=True")
    if other_changes:
        raise ValueError(
            f"an adapter GGUF holds only LoRA matrices, and would lose the changes to {format_names(other_changes)} (as "
            "modules_to_save and trained biases make); leave out adapter=True to save a merged model"
        )
    configs = {name: model.peft_config[name] for tuner in tuners for name in tuner.active_adapters}
    # The writer refuses other methods by their configs.
    layers, names = [], {name for name, config in configs.items() if config.peft_type == "LORA"}
    for ref in parameters.values():
        if factors := [_lora_factors(*active) for active in _active(ref, names)]:
            # The sum of several adapters is one of their ranks together.
            a, b = (torch.cat(parts, dim=1) for parts in zip(*factors, strict=True))
            layers.append((ref.name, a.flatten(0, 1), b))
    return export.write_adapter(
        path, [json.dumps(each.to_dict(), default=_to_json) for each in configs.values()], layers
    )


def _to_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
