"""safetensors reads a tensor's memory itself, so it is given the dense values of a `PackedWeight`."""

from typing import Any

import safetensors.torch

from packwise._integrations import patch_if_present
from packwise._modules.weight import with_dense_values


def _flatten(stock: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    return stock(with_dense_values(tensors) if isinstance(tensors, dict) else tensors, *args, **kwargs)


patch_if_present(safetensors.torch, "_flatten_as_ptr", _flatten)
