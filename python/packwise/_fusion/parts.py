"""Describes transformers' modules to the extension, which then computes one with all its submodules in a call.

A class is listed here only if its `forward` is known to do just what its description says. Anything else raises
`NotFusable`, and runs as transformers wrote it.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations

from packwise._integrations import hf
from packwise._modules import Activation, PackedExperts, PackedLinear

Spec = dict[str, Any]

_DENSE = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3_5", "Gemma2", "Gemma3", "Phi3")
_MIXTURES = ("Mixtral", "Qwen2Moe", "Qwen3Moe", "Qwen3_5Moe")
_DECODERS = _DENSE + _MIXTURES
_NORM_PLUS_ONE = ("Qwen3_5", "Qwen3_5Moe", "Gemma2", "Gemma3")

# Each known class, by name, as its family and its part.
_CLASSES = {
    family + part: (family, part)
    for part, families in {
        "RMSNorm": (*_DECODERS, "GptOss", "Lfm2", "Gemma4"),
        "RMSNormGated": ("Qwen3_5", "Qwen3_5Moe"),
        "MLP": (*_DECODERS, "Gemma4Text"),
        "TopKRouter": _MIXTURES,
        "SparseMoeBlock": _MIXTURES,
        "Attention": _DECODERS,
        "GatedDeltaNet": ("Qwen3_5", "Qwen3_5Moe"),
        "DecoderLayer": _DECODERS,
        "Model": ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "Gemma2", "Phi3"),
        "TextModel": ("Qwen3_5", "Qwen3_5Moe", "Gemma3"),
    }.items()
    for family in families
}
_ACTIVATIONS = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}
_FLOAT_KINDS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}

# Each class's `forward`, and its Python module's rotary function, when a model of it was first loaded.
_first_seen: dict[type, tuple[object, object]] = {}


class NotFusable(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise NotFusable


def part_of(module: nn.Module) -> str | None:
    """What a known module is, such as `MLP`."""
    cls = type(module)
    if cls in _ACTIVATIONS:
        return "Activation"
    return (
        _CLASSES[cls.__name__][1] if cls.__name__ in _CLASSES and cls.__module__.startswith("transformers.") else None
    )


def is_unpatched(cls: type[nn.Module]) -> bool:
    """Whether the class still runs the code that its library gave it."""
    code = (cls.forward, getattr(sys.modules[cls.__module__], "apply_rotary_pos_emb", None))
    homes = [inspect.unwrap(function).__module__.partition(".")[0] for function in code if function is not None]
    is_theirs = all(home in ("torch", "transformers", "kernels", "packwise") for home in homes)
    return is_theirs and _first_seen.setdefault(cls, code) == code


def still_unpatched(cls: type[nn.Module]) -> bool:
    """A quick `is_unpatched`, for the `forward` alone."""
    return _first_seen[cls][0] is cls.forward if cls in _first_seen else is_unpatched(cls)


def activation_of(module: nn.Module) -> Activation | None:
    return (_ACTIVATIONS[type(module)], ()) if type(module) in _ACTIVATIONS else None


def _family(module: nn.Module, part: str) -> str:
    _require(part_of(module) == part)
    return _CLASSES[type(module).__name__][0]


def _alias(tensor: Tensor | None) -> Tensor | None:
    """It keeps the memory alive even if the parameter is given other data."""
    _require(tensor is None or (type(tensor) in (Tensor, nn.Parameter) and tensor.is_contiguous()))
    return None if tensor is None else tensor.detach()


def _linear(module: Any, rows: slice | None = None) -> Spec:
    _require(type(module) is PackedLinear and (rows is None or (module.bias is None and module.output_order is None)))
    _require(module.blocks is not None)
    blocks = _alias(module.blocks if rows is None else module.blocks[rows])
    orders = {"input_order": module.input_order, "output_order": module.output_order}
    return {"weight": (blocks, module.kind), "bias": _alias(module.bias), **orders}


def _dense_linear(module: Any) -> Spec:
    _require(module.weight.dtype in _FLOAT_KINDS)
    weight = (_alias(module.weight.view(torch.uint8)), _FLOAT_KINDS[module.weight.dtype])
    return {"weight": weight, "bias": _alias(getattr(module, "bias", None)), "input_order": None, "output_order": None}


def _norm(module: Any, part: str = "RMSNorm") -> Spec:
    plus_one = _family(module, part) in _NORM_PLUS_ONE and part == "RMSNorm"
    _require(getattr(module, "with_scale", True))
    epsilon = module.eps if plus_one else module.variance_epsilon
    return {"weight": _alias(module.weight), "epsilon": epsilon, "plus_one": plus_one}


def _activation(module: nn.Module) -> Activation | None:
    _require(activation_of(module) and not getattr(module, "inplace", False))
    return activation_of(module)


def _mlp(module: Any) -> Spec:
    if _family(module, "MLP") == "Phi3":
        inner, act = module.down_proj.in_features, module.activation_fn
        gate, up = _linear(module.gate_up_proj, slice(inner)), _linear(module.gate_up_proj, slice(inner, None))
    else:
        gate, up, act = _linear(module.gate_proj), _linear(module.up_proj), module.act_fn
    return {"gate": gate, "up": up, "down": _linear(module.down_proj), "activation": _activation(act)}


def _mixture(module: Any) -> Spec:
    family, router, experts = _family(module, "SparseMoeBlock"), module.gate, module.experts
    _require(_family(router, "TopKRouter") == family and type(experts) is PackedExperts and experts.is_packed())
    _require(experts.has_own_activation() and not (module.training and getattr(module, "jitter_noise", 0)))
    shared = None
    if family in ("Qwen2Moe", "Qwen3_5Moe"):
        _require(type(module.shared_expert_gate) is nn.Linear)
        shared = (_dense_linear(module.shared_expert_gate), _mlp(module.shared_expert))
    blocks, biases = experts.parts()
    return {
        "router": _dense_linear(router),
        "used": router.top_k,
        "renormalize": bool(getattr(router, "norm_topk_prob", True)),
        "experts": {
            "weights": list(zip(map(_alias, blocks), experts.kinds, strict=True)),
            "biases": list(map(_alias, biases)),
            "activation": experts.activation,
        },
        "shared": shared,
    }


def _attention(module: Any) -> Spec:
    family, width = _family(module, "Attention"), module.head_dim
    _require(hf.uses_our_attention(module.config) and not (module.training and module.attention_dropout))
    heads = module.o_proj.in_features // width
    kv_heads = heads // module.num_key_value_groups
    if family == "Phi3":
        ends = [0, heads * width, (heads + kv_heads) * width, None]
        query, key, value = (_linear(module.qkv_proj, slice(*ends[part : part + 2])) for part in range(3))
    else:
        query, key, value = _linear(module.q_proj), _linear(module.k_proj), _linear(module.v_proj)
    return {
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": width,
        "query": query,
        "key": key,
        "value": value,
        "output": _linear(module.o_proj),
        "gated": family.startswith("Qwen3_5"),
        "norms": [_norm(module.q_norm), _norm(module.k_norm)] if family.startswith(("Qwen3", "Gemma3")) else None,
        "scale": module.scaling,
        "soft_cap": module.attn_logit_softcapping if family == "Gemma2" else None,
        "causal": module.is_causal,
    }


def _delta_net(module: Any) -> Spec:
    _family(module, "GatedDeltaNet")
    _require(type(module.conv1d) is nn.Conv1d and module.conv1d.bias is None)
    _require(module.activation == module.norm.activation == "silu")
    return {
        "key_heads": module.num_k_heads,
        "value_heads": module.num_v_heads,
        "key_dim": module.head_k_dim,
        "value_dim": module.head_v_dim,
        "qkv": _linear(module.in_proj_qkv),
        "gate": _linear(module.in_proj_z),
        "decay": _linear(module.in_proj_a),
        "strength": _linear(module.in_proj_b),
        "output": _linear(module.out_proj),
        "conv": _alias(module.conv1d.weight),
        "decay_bias": _alias(module.dt_bias),
        "log_rate": _alias(module.A_log),
        "norm": _norm(module.norm, "RMSNormGated"),
    }


_BODIES: dict[str | None, tuple[str, Callable[[Any], object]]] = {
    "RMSNorm": ("norm", _norm),
    "Activation": ("activation", _activation),
    "MLP": ("mlp", _mlp),
    "SparseMoeBlock": ("mixture", _mixture),
    "Attention": ("attention", _attention),
    "GatedDeltaNet": ("delta_net", _delta_net),
}
ROW_PARTS = ("RMSNorm", "Activation", "MLP", "SparseMoeBlock")
# Their `forward` hands each layer's output straight to the next layer, along with any keyword that it does not know.
STACKS = ("Model", "TextModel")
MIXERS = ("Attention", "GatedDeltaNet")


def _step(body: nn.Module, before: nn.Module | None = None, after: nn.Module | None = None) -> Spec:
    """A step with a norm before it is a residual one."""
    _require(part_of(body) in _BODIES)
    name, describe = _BODIES[part_of(body)]
    norms = {"before": None if before is None else _norm(before), "after": None if after is None else _norm(after)}
    return {"body": (name, describe(body)), "residual": before is not None, **norms}


def mixer_of(module: Any) -> Any:
    """The attention or delta net that a module is or holds."""
    if part_of(module) != "DecoderLayer":
        return module if part_of(module) in MIXERS else None
    return module.linear_attn if getattr(module, "block_type", None) == "linear_attention" else module.self_attn


def steps(module: Any) -> list[Spec]:
    if part_of(module) != "DecoderLayer":
        return [_step(module)]
    family, mixer = _family(module, "DecoderLayer"), mixer_of(module)
    _require(part_of(mixer) in MIXERS and part_of(module.mlp) in ("MLP", "SparseMoeBlock"))
    if family == "Phi3":
        dropouts = (module.resid_attn_dropout, module.resid_mlp_dropout)
        _require(all(type(dropout) is nn.Dropout and not (dropout.training and dropout.p) for dropout in dropouts))
    if family.startswith("Gemma"):
        second = _step(module.mlp, module.pre_feedforward_layernorm, module.post_feedforward_layernorm)
        return [_step(mixer, module.input_layernorm, module.post_attention_layernorm), second]
    return [_step(mixer, module.input_layernorm), _step(module.mlp, module.post_attention_layernorm)]


def width_of(step: Spec) -> int | None:
    """The width of the rows that a step takes and gives; an activation takes any."""
    name, body = step["body"]
    if name == "activation":
        return None
    if name == "norm":
        return len(body["weight"])
    if name == "mixture":
        return body["experts"]["weights"][2][0].shape[1]
    return len(body["down" if name == "mlp" else "output"]["weight"][0])
