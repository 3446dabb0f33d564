"""On CUDA, runs RMS norms, RoPE and the delta net's decode step as one kernel each.

A norm is replaced as a whole. Attention and the delta net run transformers' own `forward`, in a copy that finds our
function under the name of theirs, so their submodules, hooks and caches behave as ever. Whatever a kernel does not
cover goes to transformers' code. So does everything under `torch.compile`, which fuses these operations itself, and
across module boundaries.
"""

import functools
import inspect
import sys
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from packwise import _ops
from packwise._fusion import rebinding
from packwise._fusion.cuda_families import DELTA_RULES, NORMS, ROPES, Norm, Rope
from packwise._ops import devices

_ROPE, _DELTA_RULE = "apply_rotary_pos_emb", "torch_recurrent_gated_delta_rule"


def has_kernel(module: nn.Module) -> bool:
    """Whether `call` may do more for this module than run its class's `forward`."""
    cls = type(module)
    return _is_original(cls.forward, cls.__module__) and (cls.__name__ in NORMS or bool(_replacements(cls.forward)))


def call(module: Any, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The module's `forward`, with kernels where they apply. `x` is its first argument."""
    cls = type(module)
    is_inference = not torch.compiler.is_compiling() and not module.training and _kernels_for(x)
    if not (is_inference and _is_original(cls.forward, cls.__module__)):
        return cls.forward(module, *args, **kwargs)
    if cls.__name__ not in NORMS:
        return _with_kernels(cls.forward)(module, *args, **kwargs)
    out = None if kwargs else _norm(module, NORMS[cls.__name__], args)
    return cls.forward(module, *args, **kwargs) if out is None else out


def _kernels_for(x: Any, *others: Any) -> Any:
    """The device's kernels, if nothing but the values of these tensors matters. The others may be None."""
    kernels = devices.layer_kernels_for(x.device.type) if type(x) is Tensor else None
    if kernels is None or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack():
        return None
    for tensor in (x, *(other for other in others if other is not None)):
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype not in _ops.FLOATS or tensor.device != x.device:
            return None
    return None if _ops.needs_gradient(x, *others) else kernels


def _is_original(function: Any, module_name: str) -> bool:
    """Whether a function is one that this module of transformers defines, under no decorator but the library's."""
    if not module_name.startswith("transformers.models."):
        return False
    if isinstance(function, nn.Module):
        # The `kernels` package turns the functions that it could replace into modules.
        return type(function).__module__ == module_name
    if not isinstance(function, FunctionType):
        return False
    home = function.__globals__.get("__name__", "")
    if inner := getattr(function, "__wrapped__", None):
        return home.partition(".")[0] in ("transformers", "kernels") and _is_original(inner, module_name)
    return home == module_name


def _are_original(namespace: dict[str, Any], *names: str) -> bool:
    return all(_is_original(namespace[name], namespace["__name__"]) for name in names if name in namespace)


def _norm(module: Any, style: Norm, args: tuple[Any, ...]) -> Tensor | None:
    if len(args) != 1 + style.is_gated or (style.is_gated and module.activation != "silu"):
        return None
    cls = type(module)
    if "_norm" in vars(module) or (hasattr(cls, "_norm") and not _is_original(cls._norm, cls.__module__)):
        return None
    x, gate = args[0], args[1] if style.is_gated else None
    weight = module.weight if vars(module).get("with_scale", True) else None
    eps, kernels = getattr(module, style.eps), _kernels_for(x, weight, gate)
    # The families differ in the type that they give a mixture of types.
    if kernels is None or not isinstance(eps, float | int) or (weight is not None and weight.dtype != x.dtype):
        return None
    return kernels.rms_norm(x, weight, style.offset, eps, gate)


def _replacements(forward: Any) -> dict[str, Any]:
    """Our functions for those that a `forward` of transformers calls."""
    module_name, used = inspect.unwrap(forward).__module__, rebinding.global_names(forward)
    namespace, family = vars(sys.modules[module_name]), module_name.split(".")[2]
    names: dict[str, Any] = {}
    if _ROPE in used and family in ROPES:
        rotate = _rope_one if ROPES[family].takes_one_tensor else _rope_both
        names[_ROPE] = _or_stock(namespace, _ROPE, functools.partial(rotate, ROPES[family]))
    if _DELTA_RULE in used and family in DELTA_RULES:
        names[_DELTA_RULE] = _or_stock(namespace, _DELTA_RULE, _delta_step)
    return names


@functools.cache
def _with_kernels(forward: Any) -> Any:
    names = _replacements(forward)
    # After a graph break, the compiler looks at frames that it did not trace into. It cannot guard the copy's globals.
    return torch.compiler.disable(rebinding.rebound(forward, names)) if names else forward


def _or_stock(namespace: dict[str, Any], name: str, ours: Any) -> Any:
    """Calls `ours`, or else what `name` now means, if somebody has patched that or `ours` returns None."""
    helpers = ("rotate_half", "_apply_rotary_emb") if name == _ROPE else ("l2norm",)

    def either(*args: Any, **kwargs: Any) -> Any:
        result = ours(*args, **kwargs) if _are_original(namespace, name, *helpers) else None
        return namespace[name](*args, **kwargs) if result is None else result

    return either


def _rope(style: Rope, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> Any:
    kernels = _kernels_for(q, k, cos, sin)
    if kernels is None or not (style.keeps_dtype or q.dtype == cos.dtype == sin.dtype == (q if k is None else k).dtype):
        return None
    rotated = cos.shape[-1] * style.values_per_angle
    if rotated != q.shape[-1] and not style.is_partial:
        return None
    return kernels.rope(q, k, cos, sin, rotated, style.is_interleaved)


def _rope_both(style: Rope, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
    results = _rope(style, q.transpose(1, 2), k.transpose(1, 2), cos, sin) if unsqueeze_dim == 1 else None
    return None if results is None else (results[0].transpose(1, 2), results[1].transpose(1, 2))


def _rope_one(style: Rope, x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
    results = _rope(style, x, None, cos, sin) if unsqueeze_dim == 2 else None
    return None if results is None else results[0]


def _delta_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> Any:
    if initial_state is None or not output_final_state or not use_qk_l2norm_in_kernel:
        return None
    if others.get("cu_seqlens") is not None or others.get("seq_idx") is not None:
        return None
    kernels = _kernels_for(query, key, value, g, beta, initial_state)
    return None if kernels is None else kernels.delta_step(query, key, value, g, beta, initial_state)
