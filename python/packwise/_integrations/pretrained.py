"""Makes the methods of `PreTrainedModel` right for a model with packed weights."""

import functools
import math
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel
from transformers.integrations import PeftAdapterMixin
from transformers.modeling_utils import ModuleUtilsMixin

from packwise._integrations import attention, patch  # noqa: F401 (an unpickled model may use this attention)
from packwise._modules import PackedEmbedding, replace
from packwise._modules.base import holds_blocks
from packwise._modules.weight import packed_matrix, stored_bytes, with_dense_values

UINT8_REMEDY = (
    'Its packed weights are uint8 blocks. Load it with weights="float", as in packwise.enable(weights="float"), or '
    "first call packwise.unpack(model, patterns) for the modules concerned."
)


def explain_uint8(model_of: Callable[..., Any], stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Give the remedy for what torch raises when a library takes blocks for values."""
    try:
        return stock(*args, **kwargs)
    except RuntimeError as error:
        if not replace.has_uint8_weights(model_of(*args, **kwargs)):
            raise
        raise RuntimeError(f"This model failed with: {error}\n{UINT8_REMEDY}") from error


def _num_parameters(stock: Any, model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """transformers counts the bytes of a uint8 weight."""
    total, seen = stock(model, only_trainable, exclude_embeddings), set()
    for _, module in () if only_trainable else replace.packed_modules(model):
        if any(map(holds_blocks, module.parameters(False))):
            for matrix in module.matrices().values():
                is_excluded = exclude_embeddings and isinstance(module, PackedEmbedding)
                if id(matrix.parts[0]) not in seen and not is_excluded:
                    total += math.prod(matrix.shape) - matrix.nbytes
                seen.add(id(matrix.parts[0]))
    return total


def _memory_footprint(stock: Any, model: Any, *args: Any, **kwargs: Any) -> int:
    """transformers counts a float weight at its dense size."""
    return stock(model, *args, **kwargs) - sum(each.nbytes - stored_bytes(each) for each in model.parameters())


def _save_pretrained(stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    # With an adapter loaded, transformers saves only that.
    was_packed = hasattr(getattr(model, "hf_quantizer", None), "after_loading") or any(replace.packed_modules(model))
    if not was_packed or getattr(model, "_hf_peft_config_loaded", False):
        return stock(model, *args, **kwargs)
    from packwise._packing import checkpoint

    return checkpoint.save(stock, model, *args, **kwargs)


def _adapter_state_dict(stock: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """peft saves the base's embeddings beside an adapter that adds to them, in case they changed. Packed ones did not."""
    state = stock(*args, **kwargs)
    return with_dense_values({name: each for name, each in state.items() if packed_matrix(each) is None})


def _finalize_model_loading(stock: Any, model: Any, load_config: Any, loading_info: Any) -> Any:
    """Our quantizers finish here: after weights are tied, and before accelerate dispatches or offloads them."""
    loading_info = stock(model, load_config, loading_info)
    if hasattr(load_config.hf_quantizer, "after_loading"):
        load_config.hf_quantizer.after_loading(model, loading_info.missing_and_mismatched())
    return loading_info


patch(ModuleUtilsMixin, "num_parameters", _num_parameters)
patch(PreTrainedModel, "get_memory_footprint", _memory_footprint)
patch(PeftAdapterMixin, "get_adapter_state_dict", _adapter_state_dict)
patch(PreTrainedModel, "save_pretrained", _save_pretrained)
patch(PreTrainedModel, "_finalize_model_loading", _finalize_model_loading)
patch(PreTrainedModel, "_resize_token_embeddings", functools.partial(explain_uint8, lambda model, *_, **__: model))
