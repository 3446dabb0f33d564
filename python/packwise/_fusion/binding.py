"""Checks that a module is what its site describes, and binds the site's graph to the module's parameters.

A module that differs in any way raises `NotFusable`, and runs as transformers wrote it.
"""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from packwise import _native
from packwise._fusion.sites import Site
from packwise._integrations import hf
from packwise._modules import PackedConv1D, PackedExperts, PackedLinear, PackedUngatedExperts
from packwise._modules.activations import activation_of

_FLOAT_KINDS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_PROJECTIONS = (PackedLinear, PackedConv1D)
_EXPERTS = (PackedExperts, PackedUngatedExperts)
_SETTING_TYPES = (bool, int, float, str, tuple, type(None))
# These are read from the module at each call.
_LIVE_SETTINGS = ("training", "layer_idx")

# Each class's `forward`, and its Python module's RoPE function, when a model of it was first fused.
_first_seen: dict[type, tuple[object, object]] = {}


class NotFusable(Exception):
    """Says how a module differs from its description."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise NotFusable(reason)


def is_unpatched(cls: type[nn.Module]) -> bool:
    """Whether the class still runs the code that its library gave it."""
    code = (cls.forward, getattr(sys.modules[cls.__module__], "apply_rotary_pos_emb", None))
    packages = [inspect.unwrap(function).__module__.partition(".")[0] for function in code if function is not None]
    is_original = all(package in ("torch", "transformers", "kernels", "packwise") for package in packages)
    return is_original and _first_seen.setdefault(cls, code) == code


def still_unpatched(cls: type[nn.Module]) -> bool:
    """A quick `is_unpatched`, for the `forward` alone."""
    return _first_seen[cls][0] is cls.forward if cls in _first_seen else is_unpatched(cls)


def mixer_of(module: nn.Module, site: Site) -> Any:
    """The attention, delta net or convolution module within a site's module, which knows its layer of the cache."""
    parts = _submodule(module, site.native.mixer.path).modules()
    mixer = next((part for part in parts if getattr(part, "layer_idx", None) is not None), None)
    _require(mixer is not None, "no submodule has a layer_idx")
    return mixer


def bind(module: nn.Module, site: Site | None) -> Any:
    """The extension's `FusedModule` for this module as it is now. Only an activation function needs no site."""
    _require(all(is_unpatched(type(part)) for part in module.modules()), "a class's code is patched")
    if site is None:
        _require(activation_of(module) and not getattr(module, "inplace", False), "it is not described")
        return _native.FusedModule.activation(activation_of(module))

    _require_like(module, site.reference)
    if site.native.mixer is not None and site.native.mixer.kv_shape is not None:
        _require(hf.uses_our_attention(mixer_of(module, site).config), "it has another attention implementation")
    modes = {part.exact for part in module.modules() if isinstance(part, (*_PROJECTIONS, PackedExperts))}
    _require(len(modes) <= 1, "only some of its submodules are exact")

    unused = {id(parameter) for parameter in module.parameters()}
    weights = []
    for parameter in site.native.parameters:
        tensor, weight = _weight(module, parameter)
        unused.discard(id(tensor))
        weights.append(weight)
    _require(not unused, "it has a parameter that is not described")
    try:
        return site.native.bind(weights, any(modes))
    except ValueError as error:
        # A parameter was resized, or moved to another device or type.
        raise NotFusable(str(error)) from None


def _require_like(module: Any, reference: Any) -> None:
    """Requires the classes, settings and submodules of `reference`. Packed modules stand for dense ones."""
    if type(module) in _PROJECTIONS:
        _require(module.blocks is not None, "a weight is unpacked")
        return
    if type(module) in _EXPERTS:
        _require(module.has_own_activation(), "the experts' activation is hooked or replaced")
        _require(module.is_packed() and not module.has_low_rank_update(), "the experts are unpacked or adapted")
        return
    _require(type(module) is type(reference), f"a {type(reference).__name__} was replaced")
    for name, expected in vars(reference).items():
        if name.startswith("_") or name in _LIVE_SETTINGS or not isinstance(expected, _SETTING_TYPES):
            continue
        value = getattr(module, name, NotFusable)
        if "dropout" in name or "jitter" in name or (type(module) is nn.Dropout and name == "p"):
            _require(not (module.training and value), f"{name} applies in training mode")
        else:
            _require(isinstance(value, _SETTING_TYPES) and value == expected, f"{name} was changed")
    _require(module._modules.keys() == reference._modules.keys(), "a submodule was added or removed")
    for name, child in reference._modules.items():
        if child is None:
            _require(module._modules[name] is None, f"{name} was added")
        else:
            _require_like(module._modules[name], child)


def _submodule(module: nn.Module, path: str) -> Any:
    for name in filter(None, path.split(".")):
        module = module._modules.get(name)
        _require(module is not None, f"{path} was removed")
    return module


def _alias(tensor: Any) -> Tensor:
    """A second tensor over the same memory, which keeps it alive even if the parameter is given other data."""
    _require(type(tensor) in (Tensor, nn.Parameter) and tensor.is_contiguous(), "a parameter is not a plain tensor")
    return tensor.detach()


def _factors(matrix: Any, part: int) -> tuple[Tensor | None, Tensor | None]:
    """The scale of one part of a packed matrix, and its signs."""
    return None if matrix.scale is None else matrix.scale[..., part].flatten().contiguous(), matrix.signs


def _weight(module: nn.Module, parameter: Any) -> tuple[Any, object]:
    """The module's tensor for one of the site's parameters, and the form in which the extension takes it."""
    path, _, name = parameter.name.rpartition(".")
    owner = _submodule(module, path)
    if type(owner) in _EXPERTS:
        # In the order of `PackedExperts.parts`: gate, up, down.
        index = 2 if name.startswith("down_proj") else int(parameter.is_second_half)
        name = owner.names[index]
        if parameter.role == "vector":
            bias = getattr(owner, f"{name}_bias")
            return bias, _alias(bias)
        blocks, stack = owner.parts()[0][index], owner.matrix(owner.weight_names[index // 2])
        factors = _factors(stack, -1 if index == 1 else 0)
        return getattr(owner, name), ((_alias(blocks), owner.kinds[index]), owner.activation, factors)

    tensor: Any = getattr(owner, name, None)
    if parameter.role == "vector":
        return tensor, _alias(tensor)
    if type(owner) in _PROJECTIONS:
        factors = _factors(owner.matrix(), 0)
        return tensor, ((_alias(owner.blocks), owner.kind), owner.input_order, owner.output_order, factors)
    _require(parameter.role == "router", f"{parameter.name} is not packed")
    matrix = _alias(tensor)
    _require(matrix.dtype in _FLOAT_KINDS, f"{parameter.name} is {matrix.dtype}")
    return tensor, ((matrix.view(torch.uint8), _FLOAT_KINDS[matrix.dtype]), None, None, (None, None))
