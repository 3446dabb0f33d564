"""Lets fused modules write into transformers' own KV caches and recurrent states in place.

The caches keep their classes and their meaning. A dynamic layer's `keys` and `values` become views of larger
buffers, so that a step appends where transformers would copy. Any cache that is not known here is left to the
module's own `forward`, for which these functions return None.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    StaticCache,
    StaticLayer,
)

_SPARE_TOKENS = 128


@dataclass
class KVBuffer:
    """Buffers whose positions from `start` to `end` are the views `keys` and `values`.

    Only the owner of the latest views may append. A layer that was cropped, reordered or copied gets new buffers,
    so no tensor that was ever handed out changes.
    """

    buffers: list[Tensor]
    start: int
    end: int
    keys: Tensor | None = None
    values: Tensor | None = None

    def views(self) -> list[Tensor]:
        return [each.narrow(2, self.start, self.end - self.start) for each in self.buffers]


def _layer(cache: Any, index: int) -> Any:
    if type(cache) not in (DynamicCache, StaticCache, Cache) or cache.offloading:
        return None
    if cache.layer_class_to_replicate is not None:
        while len(cache.layers) <= index:
            cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[index]
    return None if getattr(layer, "record_past", False) else layer


def attention_state(cache: Any, index: int, x: Tensor, heads: int, width: int) -> list[Tensor] | None:
    """The KV cache of a layer: views that end with slots for the tokens of `x`, or a static cache and its length."""
    layer = _layer(cache, index)
    is_static = type(layer) is StaticLayer
    if not is_static and (
        type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or torch.compiler.is_compiling()
    ):
        return None
    if not layer.is_initialized:
        nothing = x.new_empty((len(x), heads, 0, width))
        layer.lazy_initialization(nothing, nothing)
    if layer.keys.requires_grad or layer.values.requires_grad:
        return None
    if is_static:
        return [layer.keys, layer.values, layer.cumulative_length]

    tokens, buffer = x.shape[1], getattr(layer, "_packwise_room", None)
    is_current = buffer is not None and buffer.keys is layer.keys and buffer.values is layer.values
    if buffer is None or not is_current or buffer.end + tokens > buffer.buffers[0].shape[2]:
        buffer = layer._packwise_room = _reallocate(layer, x, heads, width)
    buffer.end += tokens
    state = kept = buffer.views()
    if layer.is_sliding:
        layer.cumulative_length += tokens
        buffer.start = max(buffer.start, buffer.end - layer.sliding_window + 1)
        kept = buffer.views()
    layer.keys, layer.values = buffer.keys, buffer.values = kept
    return state


def _reallocate(layer: Any, x: Tensor, heads: int, width: int) -> KVBuffer:
    cached = layer.keys.shape[2] if layer.keys.numel() else 0
    needed = cached + x.shape[1]
    capacity = needed + _SPARE_TOKENS + (0 if layer.is_sliding else needed // 2)
    shape = (len(layer.keys) if cached else len(x), heads, capacity, width)
    buffer = KVBuffer([x.new_empty(shape), x.new_empty(shape)], 0, cached)
    if cached:
        for view, old in zip(buffer.views(), (layer.keys, layer.values), strict=True):
            view.copy_(old)
    return buffer


def recurrent_state(cache: Any, index: int, x: Tensor, conv: tuple[int, ...], state: tuple[int, ...]) -> Any:
    """The convolution's last inputs, the recurrence's state and the number of tokens seen."""
    layer = _layer(cache, index)
    if type(layer) is not LinearAttentionLayer:
        return None
    if not layer.is_conv_states_initialized[0]:
        layer.lazy_initialization(x.new_empty((len(x), *conv)), x.new_empty((len(x), *state), dtype=torch.float32))
    parts = [layer.conv_states[0], layer.recurrent_states[0], layer.cumulative_length_linear]
    if any(part.requires_grad or not part.is_contiguous() for part in parts):
        return None
    if not layer.has_previous_state[0]:
        layer.has_previous_state[0] = True
    return parts


def cache_from_state(state: list[Tensor], index: int, is_recurrent: bool) -> Cache | None:
    """The inverse of the functions above: a cache whose layer `index` uses these tensors, without copying them."""
    if not state:
        return None
    if is_recurrent:
        layer = LinearAttentionLayer()
        layer.lazy_initialization(*state[:2])
        layer.conv_states[0], layer.recurrent_states[0], layer.cumulative_length_linear = state
        layer.has_previous_state[0] = True
    else:
        layer = StaticLayer(state[0].shape[2])
        layer.keys, layer.values, layer.cumulative_length = state
        layer.device, layer.is_initialized = state[0].device, True
    return Cache(layers=[layer] * (index + 1))
