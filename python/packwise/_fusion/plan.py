"""Whether a module can be fused as it is now, and the fingerprint that says for how long.

The fingerprint covers everything that the result depends on: the submodules, their attributes, hooks and parameters,
and their classes' code.
"""

import itertools
import sys
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from packwise import _native, _ops
from packwise._fusion import parts
from packwise._integrations import hf

GLOBAL_HOOKS = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]

# A compiled graph names a module by a string, which the compiler never turns into a variable.
by_handle: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_handles = map(str, itertools.count())


def hooks_of(module: nn.Module) -> tuple[Any, ...]:
    return (*module._forward_hooks.values(), *module._forward_pre_hooks.values())


class Plan:
    """How to compute a module as it is now. `kernel` is None if it cannot be fused."""

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        self.tensors = list(root.parameters())
        dicts = {id(table): table for module in modules for table in self._tables(module)}
        self.watched = ([*dicts.values(), *GLOBAL_HOOKS], modules, self.tensors)
        self.fingerprint = _native.fingerprint(*self.watched)
        # While these live, no other object can take their addresses.
        self.kept = [list(table.items()) for table in self.watched[0]], [(type(m), type(m).forward) for m in modules]

        hooks = [hook for m in modules[1:] for hook in hooks_of(m)]
        # transformers leaves hooks behind once it has recorded any output. They act only while it records again.
        self.has_recorders = bool(hooks)
        is_hooked = not all(map(hf.is_recorder, hooks)) or (len(modules) > 1 and any(GLOBAL_HOOKS))
        is_patched = any(map(self._has_other_forward, modules[1:]))
        self.kernel = None if is_hooked or is_patched else self._kernel(root, modules)

    @staticmethod
    def _tables(module: Any) -> list[dict[Any, Any]]:
        tables = [vars(module), module._modules, module._parameters, module._forward_hooks, module._forward_pre_hooks]
        if parts.part_of(module) == "Attention":
            tables += [vars(module.config), vars(sys.modules[type(module).__module__])]
        return tables

    @staticmethod
    def _has_other_forward(module: nn.Module) -> bool:
        forward = vars(module).get("forward")
        return forward is not None and not (isinstance(forward, Forward) and forward.module is module)

    def _kernel(self, root: nn.Module, modules: list[Any]) -> Any:
        modes = {module.exact for module in modules if hasattr(module, "exact")}
        if len(modes) > 1 or not all(parts.is_unpatched(type(module)) for module in modules):
            return None
        try:
            steps = parts.steps(root)
            kernel = _native.Fused(steps, parts.width_of(steps[0]), any(modes))
        except (parts.NotFusable, AttributeError, TypeError, ValueError):
            # A part was removed, moved or resized. The module's own code copes with that, or says what is wrong.
            return None
        if mixer := parts.mixer_of(root):
            name, body = steps[0]["body"]
            self.layer_index, self.is_recurrent = mixer.layer_idx, name == "delta_net"
            if self.is_recurrent:
                state = (body["value_heads"], body["key_dim"], body["value_dim"])
                self.sizes = (tuple(body["conv"].shape[::2]), state)
            else:
                self.sizes = (body["kv_heads"], body["head_dim"])
        return kernel


class Forward:
    """What stands in for the `forward` of one module."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.handle = module, next(_handles)
        self.plan: Plan | None = None
        by_handle[self.handle] = self

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return type(self), (self.module,)

    def current_plan(self) -> Plan | None:
        """The plan, if the module may be fused at this moment."""
        plan = self.plan
        if plan is None or _native.fingerprint(*plan.watched) != plan.fingerprint:
            plan = self.plan = Plan(self.module)
        if plan.kernel is None or (plan.has_recorders and hf.records_inside_layers()):
            return None
        return plan

    def plan_for(self, x: Any, *others: Tensor) -> Plan | None:
        if type(x) is not Tensor or not x.is_cpu or x.dtype not in _ops.FLOATS or torch.jit.is_tracing():
            return None
        # The tensors of `torch.func` have no address to fingerprint.
        plan = None if _ops.is_transformed() else self.current_plan()
        if plan is None or _ops.needs_gradient(x, *others, *plan.tensors):
            return None
        return plan

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)
