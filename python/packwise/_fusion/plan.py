"""Whether a module can be fused as it is now, and the fingerprint that says for how long.

The fingerprint covers everything that the result depends on: the submodules, their attributes, hooks, parameters and
buffers, and their classes' code.
"""

import itertools
import logging
import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from packwise import _native, _ops
from packwise._fusion import binding
from packwise._fusion.sites import Site
from packwise._integrations import hf
from packwise._modules.weight import packed_matrix

GLOBAL_HOOKS = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]

# A compiled graph names a module by a string, which the compiler never turns into a variable.
by_handle: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_handles = map(str, itertools.count())
_log = logging.getLogger("packwise.fusion")


def hooks_of(module: nn.Module) -> tuple[Any, ...]:
    return (*module._forward_hooks.values(), *module._forward_pre_hooks.values())


class CallSpec(NamedTuple):
    """What a fused module needs at each call besides its hidden states, and what it returns."""

    returns_weights: bool = False
    needs_angles: bool = False
    # Whether they come as one complex tensor, and not as cosines and sines.
    has_complex_angles: bool = False
    needs_position_ids: bool = False
    needs_per_layer_input: bool = False
    cache_layer: int = -1
    # For attention: the KV heads, and the widths of a key and of a value.
    kv_shape: tuple[int, ...] = ()
    # For a recurrent block: the shapes of one sequence's states.
    state_shapes: tuple[tuple[int, ...], ...] = ()
    # The entry of `shared_kv_states` that it takes its keys and values from, or leaves them in.
    reads_shared_kv: str = ""
    writes_shared_kv: str = ""


def _call_spec(module: nn.Module, site: Site | None) -> CallSpec:
    if site is None:
        return CallSpec()
    native = site.native
    spec = CallSpec(returns_weights=native.is_attention, needs_per_layer_input=native.per_layer_width is not None)
    if native.mixer is None:
        return spec
    mixer, kv_shape = binding.mixer_of(module, site), tuple(native.mixer.kv_shape or ())
    return spec._replace(
        needs_angles=native.mixer.rope_pairs > 0,
        has_complex_angles=native.mixer.has_complex_angles,
        needs_position_ids=native.mixer.needs_positions,
        cache_layer=mixer.layer_idx,
        kv_shape=kv_shape,
        state_shapes=tuple(map(tuple, native.mixer.state_shapes)),
        reads_shared_kv=mixer.layer_type if kv_shape and not native.mixer.writes_kv else "",
        writes_shared_kv=mixer.layer_type if getattr(mixer, "store_full_length_kv", False) else "",
    )


class FusionPlan:
    """How to compute a module as it is now. `kernel` is None if it cannot be fused."""

    def __init__(self, root: nn.Module, site: Site | None) -> None:
        modules = list(root.modules())
        self.tensors = [*root.parameters(), *root.buffers()]
        dicts = {id(table): table for module in modules for table in self._dicts_of(module)}
        # A float weight is watched through its attributes and its blocks, because its own `data_ptr` is slow.
        matrices = [(tensor, packed_matrix(tensor)) for tensor in self.tensors]
        packed: list[Any] = [tensor for tensor, matrix in matrices if matrix is not None]
        addressed = [part for tensor, matrix in matrices for part in (matrix.parts if matrix else [tensor])]
        tables = [*dicts.values(), *GLOBAL_HOOKS, *(vars(weight.packed) for weight in packed)]
        self.watched = ([*tables, *packed], modules, addressed)
        self.fingerprint = _native.fingerprint(*self.watched)
        # While these live, no other object can take their addresses.
        items = [list(table.items()) for table in (*tables, *map(vars, packed))]
        self.kept = items, [(type(module), type(module).forward) for module in modules]

        hooks = [hook for module in modules[1:] for hook in hooks_of(module)]
        # transformers leaves hooks behind once it has recorded any output. They act only while it records again.
        self.has_recorders = bool(hooks)
        is_hooked = not all(map(hf.is_recorder, hooks)) or (len(modules) > 1 and any(GLOBAL_HOOKS))
        self.kernel, self.spec = None, CallSpec()
        try:
            if is_hooked or any(map(self._has_other_forward, modules[1:])):
                raise binding.NotFusable("a submodule is hooked, or has another forward")
            self.kernel, self.spec = binding.bind(root, site), _call_spec(root, site)
        except binding.NotFusable as reason:
            _log.debug("%s is not fused: %s", site.native.path if site else type(root).__name__, reason)

    @staticmethod
    def _dicts_of(module: Any) -> list[dict[Any, Any]]:
        dicts = [vars(module), module._modules, module._parameters, module._forward_hooks, module._forward_pre_hooks]
        if module._buffers:
            dicts.append(module._buffers)
        if hasattr(module, "is_causal") and hasattr(module, "config"):
            # Attention finds its implementation in the config, and its RoPE function among its Python module's names.
            dicts += [vars(module.config), vars(sys.modules[type(module).__module__])]
        return dicts

    @staticmethod
    def _has_other_forward(module: nn.Module) -> bool:
        forward = vars(module).get("forward")
        return forward is not None and not (isinstance(forward, Forward) and forward.module is module)


class Forward:
    """What stands in for the `forward` of one module.

    A copy or an unpickled one has no site until its base model is first called, which finds the sites again.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.handle = module, next(_handles)
        self.site: Site | None = None
        self.plan: FusionPlan | None = None
        by_handle[self.handle] = self

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return type(self), (self.module,)

    def set_site(self, site: Site) -> None:
        self.site, self.plan = site, None

    def current_plan(self) -> FusionPlan | None:
        """The plan, if the module may be fused at this moment."""
        plan = self.plan
        if plan is None or _native.fingerprint(*plan.watched) != plan.fingerprint:
            plan = self.plan = FusionPlan(self.module, self.site)
        if plan.kernel is None or (plan.has_recorders and hf.records_inside_layers()):
            return None
        return plan

    def plan_for(self, x: Any, *others: Tensor | None) -> FusionPlan | None:
        """The plan, if the module may be fused for these inputs."""
        if type(x) is not Tensor or not x.is_cpu or x.dtype not in _ops.FLOATS or torch.jit.is_tracing():
            return None
        # The tensors of `torch.func` have no address to fingerprint.
        plan = None if _ops.is_transformed() else self.current_plan()
        if plan is None or _ops.needs_gradient(x, *others, *plan.tensors):
            return None
        return plan

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the class's own `forward`."""
        return type(self.module).forward(self.module, *args, **kwargs)
