"""Lets fused modules write into transformers' own KV caches and recurrent states in place.

The caches keep their classes and their meaning. A dynamic layer's `keys` and `values` become views of larger
buffers, so that a step appends where transformers would copy. Any cache that is not known here is left to the
module's own `forward`, for which `state_for` returns None.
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

from packwise._fusion.plan import CallSpec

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


def state_for(cache: Any, spec: CallSpec, x: Tensor) -> list[Tensor] | None:
    """The tensors that a fused module reads and writes for the tokens of `x`. Without a cache they are temporary."""
    if spec.kv_shape:
        return _temporary_kv(spec, x) if cache is None else _kv(_layer(cache, spec.cache_layer), spec, x)
    if spec.state_shapes:
        if cache is None:
            return [*(state.zero_() for state in _empty_states(spec, x)), _zero_length()]
        return _recurrent_states(_layer(cache, spec.cache_layer), spec, x)
    return []


def _empty_kv(spec: CallSpec, x: Tensor, batches: int, tokens: int) -> list[Tensor]:
    heads, key_dim, value_dim = spec.kv_shape
    return [x.new_empty((batches, heads, tokens, key_dim)), x.new_empty((batches, heads, tokens, value_dim))]


def _empty_states(spec: CallSpec, x: Tensor) -> list[Tensor]:
    """The convolution's last inputs, in the type of `x`, and any recurrent state, in float32."""
    conv, *others = spec.state_shapes
    return [x.new_empty((len(x), *conv)), *(x.new_empty((len(x), *shape), dtype=torch.float32) for shape in others)]


def _zero_length() -> Tensor:
    return torch.zeros((), dtype=torch.long, device="cpu")


def _temporary_kv(spec: CallSpec, x: Tensor) -> list[Tensor]:
    return [*_empty_kv(spec, x, len(x), x.shape[1]), _zero_length()]


def _layer(cache: Any, index: int) -> Any:
    if type(cache) not in (DynamicCache, StaticCache, Cache) or cache.offloading:
        return None
    if cache.layer_class_to_replicate is not None:
        while len(cache.layers) <= index:
            cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[index]
    return None if getattr(layer, "record_past", False) else layer


def _kv(layer: Any, spec: CallSpec, x: Tensor) -> list[Tensor] | None:
    """The KV cache of a layer: views that end with slots for the tokens of `x`, or a static cache and its length."""
    is_static = type(layer) is StaticLayer
    if not is_static and (
        type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or torch.compiler.is_compiling()
    ):
        return None
    if not layer.is_initialized:
        layer.lazy_initialization(*_empty_kv(spec, x, len(x), 0))
    if layer.keys.requires_grad or layer.values.requires_grad:
        return None
    if is_static:
        return [layer.keys, layer.values, layer.cumulative_length]

    tokens, buffer = x.shape[1], getattr(layer, "_packwise_room", None)
    is_current = buffer is not None and buffer.keys is layer.keys and buffer.values is layer.values
    if buffer is None or not is_current or buffer.end + tokens > buffer.buffers[0].shape[2]:
        buffer = layer._packwise_room = _reallocate(layer, spec, x)
    buffer.end += tokens
    state = kept = buffer.views()
    if layer.is_sliding:
        layer.cumulative_length += tokens
        buffer.start = max(buffer.start, buffer.end - layer.sliding_window + 1)
        kept = buffer.views()
    layer.keys, layer.values = buffer.keys, buffer.values = kept
    return state


def _reallocate(layer: Any, spec: CallSpec, x: Tensor) -> KVBuffer:
    cached = layer.keys.shape[2] if layer.keys.numel() else 0
    needed = cached + x.shape[1]
    capacity = needed + _SPARE_TOKENS + (0 if layer.is_sliding else needed // 2)
    buffer = KVBuffer(_empty_kv(spec, x, len(layer.keys) if cached else len(x), capacity), 0, cached)
    if cached:
        for view, old in zip(buffer.views(), (layer.keys, layer.values), strict=True):
            view.copy_(old)
    return buffer


def _recurrent_states(layer: Any, spec: CallSpec, x: Tensor) -> list[Tensor] | None:
    """The convolution's last inputs, any recurrent state, and the number of tokens seen."""
    if type(layer) is not LinearAttentionLayer:
        return None
    if not layer.is_conv_states_initialized[0]:
        layer.lazy_initialization(*_empty_states(spec, x))
    states = [layer.conv_states[0], layer.recurrent_states[0]]
    parts = [*states[: len(spec.state_shapes)], layer.cumulative_length_linear]
    if any(part.requires_grad or not part.is_contiguous() for part in parts):
        return None
    if not layer.has_previous_state[0]:
        layer.has_previous_state[0] = True
    return parts


def cache_from_state(state: list[Tensor], index: int, is_recurrent: bool) -> Cache | None:
    """The inverse of `state_for`: a cache whose layer `index` uses these tensors, without copying them."""
    if not state:
        return None
    if is_recurrent:
        layer = LinearAttentionLayer()
        conv, *recurrent, length = state
        layer.lazy_initialization(conv, *recurrent)
        layer.conv_states[0], layer.cumulative_length_linear = conv, length
        layer.recurrent_states.update(enumerate(recurrent))
        layer.has_previous_state[0] = True
    else:
        layer = StaticLayer(state[0].shape[2])
        layer.keys, layer.values, layer.cumulative_length = state
        layer.device, layer.is_initialized = state[0].device, True
    return Cache(layers=[layer] * (index + 1))
