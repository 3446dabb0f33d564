"""Warns when a model that rounds activations to eight bits is used to measure small effects.

The rounding is a step function, so a small change to an activation moves the output by noise that can be far larger
than the true effect. Two uses are noticed: a hook that changes a value, and a gradient that trains nothing.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from packwise import _ops
from packwise._integrations import patch

_MONITOR = "_packwise_monitor"
# transformers and accelerate record outputs and move tensors with hooks.
_HARMLESS_HOOKS = ("transformers", "accelerate", "peft", "torch", "packwise")


class RoundingMonitor:
    """Shared by a model's modules. It holds none of them, so that copying one module does not copy the model."""

    def __init__(self, model: nn.Module, exact: bool) -> None:
        self.exact, self.has_warned, self.checked_backward = exact, False, -1
        self.own_parameters = {id(parameter) for parameter in model.parameters()}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"own_parameters": set(), "checked_backward": -1}

    def is_active(self) -> bool:
        return not (self.exact or self.has_warned)

    def warn(self, use: str) -> None:
        if self.is_active():
            self.has_warned = True
            warnings.warn(
                f"{use}, but this packed model rounds activations to eight bits, which can swamp a small effect or "
                "flip its sign. Call packwise.set_exact(model), or load it with exact=True.",
                stacklevel=2,
            )


def monitor(model: nn.Module, exact: bool) -> None:
    shared = RoundingMonitor(model, exact)
    for module in model.modules():
        setattr(module, _MONITOR, shared)


def monitor_of(module: nn.Module) -> RoundingMonitor | None:
    return module.__dict__.get(_MONITOR)


def share_monitor(model: object, wrapper: nn.Module) -> None:
    """Extend a model's monitor to the modules that another library has put around it."""
    if isinstance(model, nn.Module) and (shared := next(filter(None, map(monitor_of, model.modules())), None)):
        for module in wrapper.modules():
            vars(module).setdefault(_MONITOR, shared)


class set_exact:
    """Takes effect at once. As a context manager it puts the old settings back at the end."""

    def __init__(self, model: nn.Module, exact: bool) -> None:
        from packwise._modules.replace import packed_modules
        from packwise._modules.weight import PackedWeight

        modules = [module for _, module in packed_modules(model)] if isinstance(model, nn.Module) else []
        if not modules:
            raise ValueError(
                f"set_exact takes a torch module with packed weights, and this {type(model).__name__} is none"
            )
        storages = [each.packed for each in model.parameters() if isinstance(each, PackedWeight)]
        owners: list[Any] = [*modules, *storages, *map(monitor_of, modules)]
        self._before = [(owner, owner.exact) for owner in owners if hasattr(owner, "exact")]
        for owner, _ in self._before:
            owner.exact = exact

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        for owner, exact in self._before:
            owner.exact = exact


# Gradients.


def watch_gradient(module: nn.Module, output: Tensor) -> None:
    """For the output of a product on eight-bit activations, in a module that is not in training mode."""
    if torch.compiler.is_compiling() or not (output.requires_grad or _ops.is_transformed()):
        return
    shared = monitor_of(module)
    if shared is None or not shared.is_active() or not output.is_cpu:
        return
    if torch.autograd.forward_ad._current_level >= 0:
        shared.warn("Forward-mode derivatives are being taken")
    elif output.requires_grad:
        output.register_hook(functools.partial(_check_backward, shared))


def _check_backward(shared: RoundingMonitor, _: Tensor) -> None:
    """The first product that a backward pass reaches has all the others upstream of it."""
    task = torch._C._current_graph_task_id()
    if task == shared.checked_backward:
        return
    shared.checked_backward = task
    leaves = list(_leaves_given_gradients(torch._C._current_autograd_node()))
    parameters = {id(leaf) for leaf in leaves if isinstance(leaf, nn.Parameter)}
    trains_adapter = bool(parameters - shared.own_parameters)
    # `pack` leaves norms and biases trainable, so they get gradients in an attribution too.
    trains_model = bool(parameters) and len(parameters) == len(leaves)
    if not (trains_adapter or trains_model):
        shared.warn("Gradients are being taken with respect to inputs or activations")


def _leaves_given_gradients(root: Any) -> Iterator[Tensor]:
    waiting, seen = [root], {None, root}
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable") and _will_get_gradient(node):
            yield node.variable
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                waiting.append(following)


def _will_get_gradient(leaf_node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(leaf_node)
    except RuntimeError:  # torch raises this for the inputs of `autograd.grad`.
        return True


# Hooks.


class _WatchedHook:
    """A user's forward hook or pre-hook, with a check of whether it changes what the module gives or gets."""

    def __init__(self, hook: Callable[..., Any], is_pre_hook: bool) -> None:
        functools.update_wrapper(self, hook, updated=())
        self.hook, self.is_pre_hook = hook, is_pre_hook

    def __call__(self, module: nn.Module, *values: Any) -> Any:
        if torch.compiler.is_compiling() or _ops.is_transformed() or (module.training and torch.is_grad_enabled()):
            return self.hook(module, *values)
        shared = monitor_of(module)
        if shared is None or not shared.is_active():
            return self.hook(module, *values)
        watched = values if self.is_pre_hook else values[-1]
        before = [tensor.detach().clone() for tensor in _activations(watched)]
        result = self.hook(module, *values)
        after = _activations(watched if result is None else result)
        if any(not _is_same(old, new) for old, new in zip(before, after, strict=False)):
            shared.warn(f"A hook on {type(module).__name__} changed a value")
        return result


def _activations(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.is_cpu]


def _is_same(old: Tensor, new: Tensor) -> bool:
    return old.shape == new.shape and bool(((old == new) | (old.isnan() & new.isnan())).all())


def _register(is_pre_hook: bool, stock: Any, module: nn.Module, hook: Any, *args: Any, **kwargs: Any) -> Any:
    library = (getattr(hook, "__module__", None) or "").partition(".")[0]
    if monitor_of(module) is not None and library not in _HARMLESS_HOOKS:
        hook = _WatchedHook(hook, is_pre_hook)
    return stock(module, hook, *args, **kwargs)


patch(nn.Module, "register_forward_hook", functools.partial(_register, False))
patch(nn.Module, "register_forward_pre_hook", functools.partial(_register, True))
