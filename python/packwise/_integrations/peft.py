"""LoRA on packed experts, a GGUF file as an adapter's base, and the remedy for peft's errors on uint8 weights."""

import contextlib
import functools
import os
from typing import Any

from peft.tuners.lora import layer
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import save_and_load

from packwise._integrations import patch_if_present
from packwise._integrations.pretrained import explain_uint8
from packwise._loading import patches, sources
from packwise._modules import PackedExperts
from packwise._modules.base import holds_blocks


def _activate_lora(stock: Any, wrapper: Any, active_adapters: list[str]) -> Any:
    """peft would add the update to the whole stack, and keep that dense sum for the backward pass."""
    experts = wrapper.get_base_layer()
    is_packed = isinstance(experts, PackedExperts) and wrapper.parameter_name in experts.weight_names
    if not is_packed or holds_blocks(wrapper.get_param()) or not hasattr(wrapper, "get_delta_factors"):
        return stock(wrapper, active_adapters)
    updates = [wrapper.get_delta_factors(name) for name in active_adapters if name in wrapper.lora_A]
    return experts.low_rank_update(wrapper.parameter_name, updates) if updates else contextlib.nullcontext()


def _has_file(stock: Any, repo_id: str, filename: str, **options: Any) -> Any:
    """peft saves resized embeddings with an adapter only if it finds a config of the base to compare with."""
    if filename == "config.json" and patches.is_installed() and sources.names_gguf(repo_id):
        return os.path.isfile(repo_id) or not os.path.isabs(repo_id)
    return stock(repo_id, filename, **options)


def _inject_adapter(stock: Any, tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """An adapter's base is the GGUF file, and not the folder or repository that holds it."""
    config = tuner.peft_config[adapter_name]
    if hasattr(model, "_packwise_name") and config.base_model_name_or_path == model.name_or_path:
        config.base_model_name_or_path = model._packwise_name
    return stock(tuner, model, adapter_name, *args, **kwargs)


patch_if_present(BaseTuner, "inject_adapter", _inject_adapter)
patch_if_present(save_and_load, "check_file_exists_on_hf_hub", _has_file)
if hasattr(layer, "ParamWrapper"):
    patch_if_present(layer.ParamWrapper, "_activate_lora", _activate_lora)
for _method in ("inject_adapter", "merge_adapter", "_unload_and_optionally_merge"):
    patch_if_present(BaseTuner, _method, functools.partial(explain_uint8, lambda tuner, *_, **__: tuner))
