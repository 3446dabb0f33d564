"""Glue to other libraries: what packwise registers with them, and what it patches in them.

This module imports none of them. A patch changes nothing for a model without packed weights.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from packwise._import_hooks import watch, when_imported

# A library's module, and ours that patches it.
_PATCHES = {
    "transformers.modeling_utils": "pretrained",
    "peft": "peft",
    "safetensors.torch": "safetensors",
    "sentence_transformers": "sentence_transformers",
    "transformer_lens.model_bridge": "transformer_lens",
    "nnsight.intervention.source": "nnsight",
}
for _name in _PATCHES:
    watch(_name)


def patch(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Route a function, class method or static method through `wrapper(stock, ...)`. The result undoes that."""
    original = vars(owner)[name]
    stock = getattr(original, "__func__", original)
    routed = functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))
    setattr(owner, name, type(original)(routed) if isinstance(original, classmethod | staticmethod) else routed)
    return functools.partial(setattr, owner, name, original)


def patch_if_present(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """For a library whose version packwise does not pin: another version must still import."""
    if name in vars(owner):
        patch(owner, name, wrapper)


def patch_libraries() -> None:
    """Patch each library now, or when it is imported."""
    for theirs, ours in _PATCHES.items():
        when_imported(theirs, functools.partial(importlib.import_module, f"{__name__}.{ours}"))


def register_checkpoint_format() -> None:
    """After `import packwise` alone, `from_pretrained` loads what `save_pretrained` wrote for a packed model."""

    def supports(stock: Any, config: Any) -> bool:
        if config.get("quant_method") == "packwise":
            importlib.import_module("packwise._packing.quantizer")
        return stock(config)

    def install() -> None:
        quantizers = importlib.import_module("transformers.quantizers.auto")
        patch_if_present(quantizers.AutoHfQuantizer, "supports_quant_method", supports)

    when_imported("transformers.quantizers.auto", install)
