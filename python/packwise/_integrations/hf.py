"""Checks transformers' version, and wraps the private API of it that a running model needs."""

from collections.abc import Callable
from typing import Any

import transformers

SUPPORTED = (5, 27)
if tuple(int(part) for part in transformers.__version__.split(".")[:2]) != SUPPORTED:
    raise ImportError(
        f"packwise works with transformers {SUPPORTED[0]}.{SUPPORTED[1]}, but {transformers.__version__} is installed."
        f" Run `pip install 'transformers=={SUPPORTED[0]}.{SUPPORTED[1]}.*'`, or upgrade packwise."
    )


from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchingManager
from transformers.integrations.sdpa_attention import sdpa_attention_forward as sdpa  # noqa: F401
from transformers.masking_utils import sdpa_mask
from transformers.utils import output_capturing

from packwise._integrations import patch

ATTENTION = "packwise"


def uses_our_attention(config: Any) -> bool:
    return config._attn_implementation == ATTENTION


def use_our_attention(model: Any) -> None:
    """A class that has only eager attention may add to its mask, which ours makes boolean or leaves out."""
    if model._supports_sdpa or model._supports_flash_attn:
        model.set_attn_implementation(ATTENTION)


def uses_default_attention(config: Any) -> bool:
    return config._attn_implementation == "sdpa"


def is_pretrained(model: object) -> bool:
    return isinstance(model, transformers.PreTrainedModel)


def disable_hub_kernels(model: Any) -> None:
    """With Hub kernels on, every change of mode would give norms and activations their stock `forward` back."""
    model._use_kernels = False


def recorded_outputs() -> Any:
    """The names of what transformers is collecting in this call, such as `attentions`."""
    return output_capturing._active_collector.get() or ()


def records_inside_layers() -> bool:
    return any("hidden_states" not in name for name in recorded_outputs())


def is_recorder(hook: object) -> bool:
    return getattr(hook, "__module__", None) == output_capturing.__name__


def is_standard_experts(module: Any) -> bool:
    """Whether a module is `down_proj(act_fn(gate) * up)` over stacks, with the gate's rows before the others."""
    is_gated = getattr(getattr(module, "_apply_gate", None), "__name__", None) == "_default_apply_gate"
    return is_gated and module.is_concatenated and not (module.is_transposed or module.has_post_expert_norm)


def dequantize_with_torch(blocks: Any, type_id: int) -> Any:
    """The flat float32 values of some blocks, on their device."""
    from transformers.integrations.gguf import dequant

    return dequant.dequantize(blocks, type_id)


def metal_kernels() -> tuple[Any, int]:
    """ggml's kernels, or False if they cannot be had, and the most rows that their `mul_mat_vec` takes."""
    from transformers.integrations.gguf import kernels

    return kernels.get_gguf_kernel(), kernels.MAX_GEMV_ROWS


def run_transformers_command() -> None:
    from transformers.cli.transformers import app

    app(prog_name="python -m packwise.transformers")


def _attention_for_batching(stock: Any, manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """Continuous batching accepts only attention functions of its own. It puts ours back when it stops."""
    is_ours = uses_our_attention(model.config)
    if is_ours:
        model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
    stock(manager, model, *args, **kwargs)
    if is_ours:
        manager._original_attn_impl = ATTENTION


def _mask(*, config: Any = None, allow_is_causal_skip: bool = True, **options: Any) -> Any:
    """The masks of `sdpa`.

    Layers that share a KV cache may be given only the last queries. No mask would then mean that those come first.
    """
    may_skip = allow_is_causal_skip and not getattr(config, "num_kv_shared_layers", 0)
    return sdpa_mask(config=config, allow_is_causal_skip=may_skip, **options)


def register_attention(function: Callable[..., Any]) -> None:
    """Loaded models need this, so it outlasts `disable`. It touches no other model."""
    AttentionInterface.register(ATTENTION, function)
    AttentionMaskInterface.register(ATTENTION, _mask)
    patch(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _attention_for_batching)
