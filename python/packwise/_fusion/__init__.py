"""Runs a module with all its submodules as one call of the model's graph, while that cannot change any result.

The extension finds, from a family's description, which modules are a layer, a block or a norm (`sites`). Each of those
gets a `forward` of its own (`forwards`), which checks at every call that the module is still what the description says
(`plan`, `binding`). While any submodule is hooked or replaced, or a gradient is needed, the class's own `forward` runs
instead, and the submodules that it calls make the same choice for themselves. On CUDA, the same `forward`s
lead to kernels for norms, RoPE and the delta net (`cuda`).
"""

from typing import Any

from torch import nn

from packwise import _compat
from packwise._fusion.forwards import BaseModelForward, RowsForward, install
from packwise._fusion.sites import describes
from packwise._modules.activations import activation_of

__all__ = ["describes", "fuse"]
__getattr__ = _compat.stored_names(__name__)


def fuse(model: Any) -> None:
    """Give a fused `forward` to the activations of a transformers model, and to its layers if they are described."""
    module: nn.Module
    for module in model.modules():
        if activation_of(module):
            install(RowsForward, module)
    # In a multimodal class, only the language model is described. A tower runs on its packed modules one by one.
    base_model = model.get_decoder() if hasattr(model, "_packwise_projector_origin") else model.base_model
    if describes(base_model) and (forward := install(BaseModelForward, base_model)):
        forward.fuse_submodules()
