"""Swaps dense modules for packed ones, uint8 weights for float ones, and packed weights back for dense ones."""

import itertools
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from transformers.activations import ReLUSquaredActivation
from transformers.pytorch_utils import Conv1D

from packwise import _analysis
from packwise._integrations import hf
from packwise._modules.activations import Activation, activation_of
from packwise._modules.base import PackedModule, holds_blocks
from packwise._modules.embedding import PackedEmbedding
from packwise._modules.experts import PackedExperts, PackedUngatedExperts
from packwise._modules.linear import (
    PackedConv1D,
    PackedGroupedLinear,
    PackedLinear,
    PackedMultiheadAttention,
    PackedProjection,
)
from packwise._modules.matrix import PackedMatrix
from packwise._modules.weight import PackedWeight, make_ordinary, packed_matrix

_DENSE_CLASSES = {PackedLinear: nn.Linear, PackedConv1D: Conv1D, PackedMultiheadAttention: nn.MultiheadAttention}


def checked_weights(weights: str) -> str:
    if weights not in ("uint8", "float"):
        raise ValueError(f"weights must be 'float' (they read as dense matrices) or 'uint8' (blocks), not {weights!r}")
    return weights


def _is_plain(module: nn.Module, cls: type[nn.Module]) -> bool:
    return isinstance(module, cls) and type(module).forward is cls.forward


def _is_grouped(module: nn.Module) -> bool:
    return type(module).__name__ == "DeepseekV4GroupedLinear" or isinstance(module, PackedGroupedLinear)


def is_linear(module: nn.Module) -> bool:
    is_dense = _is_plain(module, nn.Linear) or _is_plain(module, Conv1D) or _is_grouped(module)
    return is_dense or isinstance(module, PackedProjection)


def is_embedding(module: nn.Module) -> bool:
    """Whether a module only looks rows up, and perhaps scales them."""
    return _is_plain(module, nn.Embedding) or isinstance(module, PackedEmbedding) or _embed_scale(module) is not None


def _embed_scale(module: nn.Module) -> float | None:
    if isinstance(module, PackedEmbedding):
        return module.scale
    is_scaled = isinstance(module, nn.Embedding) and type(module).__name__.endswith("ScaledWordEmbedding")
    # T5Gemma2's has a second parameter, which takes the place of one row.
    if not is_scaled or len(module._parameters) != 1:
        return None
    scale = getattr(module, "scalar_embed_scale", getattr(module, "embed_scale", None))
    return scale if isinstance(scale, int | float) else None


def expert_activation(module: Any) -> Activation | None:
    """The activation of an experts module, if the kernels know both."""
    if isinstance(module, PackedExperts):
        return module.activation
    if type(module).__name__ == "GptOssExperts":
        return "clamped_silu", (module.alpha, module.limit)
    if type(module).__name__ == "DeepseekV4Experts" and activation_of(module.act_fn) == ("silu", ()):
        return "limited_silu", (module.limit,)
    if not hf.is_standard_experts(module):
        return None
    if not module.has_gate:
        return ("relu", ()) if type(getattr(module, "act_fn", None)) is ReLUSquaredActivation else None
    return activation_of(getattr(module, "act_fn", None))


def to_packed_module(module: Any, matrices: dict[str, PackedMatrix], exact: bool) -> Any:
    """The replacement, with uint8 weights, for a dense module; or None for one whose `forward` is not known."""
    packed: PackedModule
    if _is_grouped(module):
        packed = PackedGroupedLinear(matrices["weight"], module.bias, exact)
        packed.n_groups = module.n_groups
    elif is_linear(module):
        packed = PackedLinear(matrices["weight"], module.bias, exact)
        packed.replaces_conv1d = isinstance(module, Conv1D)
    elif is_embedding(module) and module.max_norm is None:
        packed = PackedEmbedding(matrices["weight"], module.weight.dtype, module.padding_idx, _embed_scale(module))
    elif activation := expert_activation(module):
        packed = _packed_experts(module, matrices, activation, exact)
    else:
        return None
    packed.keep_encodings(matrices)
    packed.follow_blocks()
    packed.dense_dtype = getattr(module, packed.weight_names[0]).dtype
    packed._is_hf_initialized = True
    return packed.train(module.training)


def _packed_experts(module: Any, matrices: dict[str, PackedMatrix], activation: Activation, exact: bool) -> Any:
    act_fn = getattr(module, "act_fn", None)
    act_fn = nn.SiLU() if act_fn is nn.functional.silu else act_fn
    stacks: dict[str, tuple[torch.Tensor, str]] = {}
    biases: dict[str, torch.Tensor] = {}
    for name, matrix in matrices.items():
        names = ("gate_proj", "up_proj") if len(matrix.parts) == 2 else (name,)
        stacks |= dict(zip(names, zip(matrix.parts, matrix.kinds, strict=True), strict=True))
        if (bias := getattr(module, f"{name}_bias", None)) is not None:
            shares = matrix._replace(interleaved=act_fn is None).split(bias.detach())
            biases |= {each: share.contiguous() for each, share in zip(names, shares, strict=True)}
    cls = PackedUngatedExperts if "up_proj" in matrices else PackedExperts
    return cls(stacks, biases, activation, act_fn, exact)


def packed_modules(model: nn.Module) -> Iterator[tuple[str, PackedModule]]:
    return ((path, module) for path, module in model.named_modules() if isinstance(module, PackedModule))


def has_uint8_weights(model: nn.Module) -> bool:
    return any(holds_blocks(each) for _, module in packed_modules(model) for each in module.parameters(False))


def watch_for_analysis(model: nn.Module, exact: bool) -> None:
    """Only products with blocks of weights round their inputs."""
    kinds = {kind for _, module in packed_modules(model) for each in module.matrices().values() for kind in each.kinds}
    if kinds - {"F32", "F16", "BF16", "F8_E4M3"}:
        _analysis.monitor(model, exact)


def use_float_weights(model: nn.Module, modules: Iterable[nn.Module] | None = None) -> None:
    """Give all packed modules of a model, or those given, weights that read as dense matrices."""
    chosen = None if modules is None else set(modules)
    shared: dict[Any, Any] = {}
    for path, module in packed_modules(model):
        if chosen is None or module in chosen:
            module.use_float_weights(path, shared)


def matching_modules(model: nn.Module, patterns: Iterable[str], argument: str) -> set[nn.Module]:
    """The modules that the patterns name, with all that they hold. Names from before a wrapping still match."""
    found: set[nn.Module] = set()
    named = [(_unwrapped_name(name), name, module) for name, module in model.named_modules(remove_duplicate=False)]
    for pattern in patterns:
        matches = [module for *names, module in named if any(fnmatchcase(name, pattern) for name in names)]
        if not any(next(module.parameters(), None) is not None for module in matches):
            raise ValueError(
                f"{argument}={pattern!r} names no module with weights. Give a name from model.named_modules(), in "
                "which * stands for any text"
            )
        found.update(each for module in matches for each in module.modules())
    return found


def _unwrapped_name(name: str) -> str:
    for prefix in ("_orig_mod.", "module.", "base_model.model."):
        name = name.removeprefix(prefix)
    return name


def unpack(model: nn.Module, patterns: list[str]) -> list[str]:
    named = matching_modules(model, patterns, "patterns")
    # A float weight that is tied is one object. Its copies share blocks with it, but are not tied.
    tied = {id(each) for module in named if isinstance(module, PackedModule) for each in module.parameters(False)}
    chosen = {
        path: module
        for path, module in packed_modules(model)
        if module.matrices() and any(id(each) in tied for each in module.parameters(False))
    }
    was_conv1d = [module for module in chosen.values() if isinstance(module, PackedLinear) and module.replaces_conv1d]
    use_float_weights(model, chosen.values())
    for wrapper in model.modules():
        # peft took this for an `nn.Linear`, and must now merge its adapter the other way round.
        if wrapper._modules.get("base_layer") in was_conv1d and hasattr(wrapper, "fan_in_fan_out"):
            wrapper.fan_in_fan_out = True

    ordinary: dict[int, nn.Parameter] = {}
    for module in chosen.values():
        for name, weight in list(module._parameters.items()):
            if isinstance(weight, PackedWeight):
                weight.unpack()
                make_ordinary(weight)
            if isinstance(weight, PackedWeight):
                replacement = nn.Parameter(weight.dense(), weight.requires_grad)
                module._parameters[name] = ordinary.setdefault(id(weight.packed), replacement)
        if type(module) in _DENSE_CLASSES:
            module.__class__ = _DENSE_CLASSES[type(module)]
            del module.exact
    return list(chosen)


class DdpIgnoredParameters:
    """The parameters that DistributedDataParallel need not broadcast: every process has read them from the file.

    A broadcast would write to them, and so give each process a private copy of every page. DDP asks the outermost
    module, and the wrappers of peft and `torch.compile` pass the question on, so this answers under their names too.
    """

    def __init__(self, model: Any) -> None:
        self.model = model

    def __iter__(self) -> Iterator[str]:
        parameters = self.model.named_parameters(remove_duplicate=False)
        names = [name for name, each in parameters if each.dtype == torch.uint8 or packed_matrix(each) is not None]
        return map("".join, itertools.product(("", "_orig_mod."), ("", "base_model.", "base_model.model."), names))
