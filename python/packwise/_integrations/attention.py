"""`attn_implementation="packwise"`, which attention modules call when they are not fused. It takes the masks of `sdpa`."""

from typing import Any

import torch
from torch import Tensor, nn

from packwise import _ops
from packwise._integrations import hf


def kernel_supports_mask(mask: object) -> bool:
    """The kernel takes any choice of positions that all heads share, but no additive bias."""
    return mask is None or (
        isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim == 4 and mask.shape[1] == 1
    )


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    wants_weights = bool(kwargs.get("output_attentions")) or "attentions" in hf.recorded_outputs()
    use_kernel = (
        query.is_cpu
        and query.dtype in _ops.FLOATS
        and (key.dtype, key.shape) == (value.dtype, value.shape)
        and not dropout
        and kernel_supports_mask(attention_mask)
        and not _ops.needs_gradient(query, key, value, s_aux)
    )
    # torch's fused attention has no forward-mode derivative.
    needs_weights = wants_weights or softcap is not None or s_aux is not None or _ops.is_transformed()
    if not (use_kernel or needs_weights):
        return hf.sdpa(module, query, key, value, attention_mask, dropout, scale, causal)

    weights = None
    if wants_weights or not use_kernel:
        weights = _weights(query, key, attention_mask, causal, scale, softcap, s_aux)
        weights = nn.functional.dropout(weights, dropout)
    if use_kernel:
        return _ops.attention(query.transpose(1, 2), key, value, attention_mask, causal, scale, softcap, s_aux), weights
    return (weights @ _repeat_kv(value, query)).transpose(1, 2).contiguous(), weights


def _repeat_kv(states: Tensor, query: Tensor) -> Tensor:
    return states.repeat_interleave(query.shape[1] // states.shape[1], 1)


def _weights(
    query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """How much each query attends to each position, [batch, heads, tokens, positions]."""
    scores = query @ _repeat_kv(key, query).mT * scale
    if cap is not None:
        scores = cap * torch.tanh(scores / cap)
    if mask is None and causal and query.shape[2] > 1:
        mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.where(mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]].to(query.dtype)


hf.register_attention(attention_forward)
