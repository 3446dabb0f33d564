"""Runs a module with all its submodules as one call, for as long as nobody could tell.

Each known module gets a `forward` of its own. At every call it takes a fingerprint of everything that the result
depends on: the submodules, their attributes, hooks and parameters, and their classes' code. While any submodule is
hooked or replaced, or a gradient is needed, the class's own `forward` runs instead, and the submodules that it calls
make the same choice for themselves.
"""

import itertools
import sys
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from packwise import _adapter, _cache, _native, _ops, _parts
from packwise._attention import kernel_takes

_GLOBAL_HOOKS = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]

# Arguments that change what a mixer computes, or that name its cache in an older way.
_UNFUSED_ARGUMENTS = frozenset(("past_key_values", "cache_params", "is_causal", "cu_seq_lens_q", "seq_idx"))

# A compiled graph names a module by a string, which the compiler never turns into a variable.
_by_handle: "weakref.WeakValueDictionary[str, _Forward]" = weakref.WeakValueDictionary()
_handles = map(str, itertools.count())


def fuse(model: nn.Module) -> None:
    """Give each known module of the model a fused `forward`."""
    for module in model.modules():
        part = _parts.part_of(module)
        if part and _parts.is_unpatched(type(module)) and part in _parts.FUSED_PARTS and "forward" not in vars(module):
            module.forward = _MixingForward(module) if _parts.mixer_of(module) else _Forward(module)


class _Plan:
    """How to compute a module as it is now. `kernel` is None if it cannot be fused."""

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        self.tensors = list(root.parameters())
        dicts = {id(table): table for module in modules for table in self._tables(module)}
        self.watched = ([*dicts.values(), *_GLOBAL_HOOKS], modules, self.tensors)
        self.fingerprint = _native.fingerprint(*self.watched)
        # While these live, no other object can take their addresses.
        self.kept = [list(table.items()) for table in self.watched[0]], [(type(m), type(m).forward) for m in modules]

        hooks = [hook for m in modules[1:] for hook in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())]
        # transformers leaves hooks behind once it has recorded any output. They act only while it records again.
        self.has_recorders = bool(hooks)
        is_hooked = not all(map(_adapter.is_recorder, hooks)) or (len(modules) > 1 and any(_GLOBAL_HOOKS))
        is_patched = any(map(self._has_other_forward, modules[1:]))
        self.kernel = None if is_hooked or is_patched else self._kernel(root, modules)

    @staticmethod
    def _tables(module: Any) -> list[dict[Any, Any]]:
        tables = [vars(module), module._modules, module._parameters, module._forward_hooks, module._forward_pre_hooks]
        if _parts.part_of(module) == "Attention":
            tables += [vars(module.config), vars(sys.modules[type(module).__module__])]
        return tables

    @staticmethod
    def _has_other_forward(module: nn.Module) -> bool:
        forward = vars(module).get("forward")
        return forward is not None and not (isinstance(forward, _Forward) and forward.module is module)

    def _kernel(self, root: nn.Module, modules: list[Any]) -> Any:
        modes = {module.exact for module in modules if hasattr(module, "exact")}
        if len(modes) > 1 or not all(_parts.is_unpatched(type(module)) for module in modules):
            return None
        try:
            steps = _parts.steps(root)
            kernel = _native.Fused(steps, _parts.width_of(steps[0]), any(modes))
        except (_parts.NotFusable, AttributeError, TypeError, ValueError):
            # A part was removed, moved or resized. The module's own code copes with that, or says what is wrong.
            return None
        if mixer := _parts.mixer_of(root):
            name, body = steps[0]["body"]
            self.layer_index, self.is_recurrent = mixer.layer_idx, name == "delta_net"
            if self.is_recurrent:
                state = (body["value_heads"], body["key_dim"], body["value_dim"])
                self.sizes = (tuple(body["conv"].shape[::2]), state)
            else:
                self.sizes = (body["kv_heads"], body["head_dim"])
        return kernel


class _Forward:
    """The `forward` of a module that treats each row by itself."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.handle = module, next(_handles)
        self.plan: _Plan | None = None
        _by_handle[self.handle] = self

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return type(self), (self.module,)

    def current_plan(self) -> _Plan | None:
        """The plan, if the module may be fused at this moment."""
        plan = self.plan
        if plan is None or _native.fingerprint(*plan.watched) != plan.fingerprint:
            plan = self.plan = _Plan(self.module)
        if plan.kernel is None or (plan.has_recorders and _adapter.records_inside_layers()):
            return None
        return plan

    def plan_for(self, x: object, *others: Tensor) -> _Plan | None:
        if type(x) is not Tensor or not x.is_cpu or x.dtype not in _ops.FLOATS or torch.jit.is_tracing():
            return None
        plan = self.current_plan()
        if plan is None or (torch.is_grad_enabled() and _ops.needs_gradient(x, *others, *plan.tensors)):
            return None
        return plan

    def goes_into_graph(self, x: object) -> bool:
        """Whether `torch.compile` may trace this call as one operator."""
        if torch.is_grad_enabled() or torch.compiler.is_exporting() or _adapter.records_inside_layers():
            return False
        return isinstance(x, Tensor) and x.is_cpu and x.dtype in _ops.FLOATS and _is_fusable(self.handle)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            x = args[0]
            if torch.compiler.is_compiling():
                if self.goes_into_graph(x):
                    return _fused_rows(x, self.handle)
            elif plan := self.plan_for(x):
                out = x.new_empty(x.shape)
                plan.kernel(x.contiguous(), out)
                return out
        return type(self.module).forward(self.module, *args, **kwargs)


class _MixingForward(_Forward):
    """The `forward` of attention, a delta net or a whole decoder layer."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.returns_weights = _parts.part_of(module) == "Attention"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) <= 1 and _UNFUSED_ARGUMENTS.isdisjoint(kwargs) and not kwargs.get("output_attentions"):
            x = args[0] if args else kwargs.get("hidden_states")
            out = self._fused(x, kwargs.get("position_embeddings"), kwargs.get("attention_mask"), kwargs.get("cache"))
            if out is not None:
                return (out, None) if self.returns_weights else out
        return type(self.module).forward(self.module, *args, **kwargs)

    def _fused(self, x: Any, angles: Any, mask: Any, cache: Any) -> Tensor | None:
        is_compiling = torch.compiler.is_compiling()
        if is_compiling:
            if not self.goes_into_graph(x):
                return None
            is_recurrent, index, sizes = _mixer_facts(self.handle)
        elif plan := self.plan_for(x, *(angles or ())):
            is_recurrent, index, sizes = plan.is_recurrent, plan.layer_index, plan.sizes
        else:
            return None

        if is_recurrent:
            fits = mask is None or (mask.shape == x.shape[:2] and not mask.is_floating_point())
        else:
            fits = angles is not None and kernel_takes(mask)
        if not fits or x.ndim != 3:
            return None
        find_state: Any = _cache.recurrent_state if is_recurrent else _cache.attention_state
        state = [] if cache is None else find_state(cache, index, x, *sizes)
        if state is None:
            return None
        if is_compiling:
            return _fused_mixer(x, list(angles or ()), mask, state, self.handle)
        return _mix(plan, x, angles, mask, state)


def _mix(plan: Any, x: Tensor, angles: Any, mask: Tensor | None, state: list[Tensor]) -> Tensor:
    if mask is not None:
        mask = mask.bool().contiguous() if plan.is_recurrent else _ops.with_dense_rows(mask)
    angles = None if plan.is_recurrent else (angles[0].contiguous(), angles[1].contiguous())
    out = x.new_empty(x.shape)
    plan.kernel(x.contiguous(), out, angles, mask, state)
    return out


@torch.compiler.assume_constant_result
def _is_fusable(handle: str) -> bool:
    return _by_handle[handle].current_plan() is not None


@torch.compiler.assume_constant_result
def _mixer_facts(handle: str) -> tuple[bool, int, Any]:
    plan: Any = _by_handle[handle].plan
    return plan.is_recurrent, plan.layer_index, plan.sizes


# A module may be hooked or changed after its graph was compiled, so these operators check again at every call.


def _run_rows(x: Tensor, handle: str) -> Tensor:
    out = _by_handle[handle](x)
    return out.clone() if out is x else out.contiguous()


def _run_mixer(x: Tensor, angles: list[Tensor], mask: Tensor | None, state: list[Tensor], handle: str) -> Tensor:
    forward = _by_handle[handle]
    if plan := forward.current_plan():
        return _mix(plan, x, angles, mask, state)
    module = forward.module
    is_recurrent = bool(state) and state[0].ndim == 3
    index = max(getattr(part, "layer_idx", 0) for part in module.modules())
    inputs = {"position_embeddings": tuple(angles) or None, "attention_mask": mask}
    out = type(module).forward(module, x, cache=_cache.around(state, index, is_recurrent), **inputs)
    return (out[0] if isinstance(out, tuple) else out).contiguous()


_fused_rows = _ops.define("_fused_rows(Tensor x, str handle) -> Tensor", _ops.new_like, _run_rows)
_fused_mixer = _ops.define(
    "_fused_mixer(Tensor x, Tensor[] angles, Tensor? mask, Tensor(a!)[] state, str handle) -> Tensor",
    _ops.new_like,
    _run_mixer,
)
