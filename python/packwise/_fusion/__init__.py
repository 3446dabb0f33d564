"""Runs a module with all its submodules as one call, for as long as nobody could tell.

Each known module gets a `forward` of its own, which checks its plan at every call. While any submodule is hooked or
replaced, or a gradient is needed, the class's own `forward` runs instead, and the submodules that it calls make the
same choice for themselves.

A layer's weights push everything else out of the processor's caches, and the Python that follows runs many times
slower than usual. So within one decoding step, layers that nobody looks between only join a queue, and the last of
them runs it.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from packwise import _native, _ops
from packwise._fusion import kv_cache, parts
from packwise._fusion.plan import GLOBAL_HOOKS, Forward, Plan, by_handle, hooks_of
from packwise._integrations import hf
from packwise._integrations.attention import kernel_supports_mask

# Arguments that change what a mixer computes, or that name its cache in an older way.
_UNFUSED_ARGUMENTS = frozenset(("past_key_values", "cache_params", "is_causal", "cu_seq_lens_q", "seq_idx"))

_QUEUE = "_packwise_queue"
# Longer inputs gain nothing from the queue, and Ctrl-C should be heard between their layers.
_QUEUED_ROWS = 64

# A layer's plan (its handle, in a graph), its cosines and sines, its mask and its state.
_Item = tuple[Any, Any, Tensor | None, list[Tensor]]


def fuse(model: nn.Module) -> None:
    """Give each known module of the model a fused `forward`."""
    for module in model.modules():
        part = parts.part_of(module)
        if part is None or not parts.is_unpatched(type(module)) or "forward" in vars(module):
            continue
        if part in parts.ROW_PARTS:
            module.forward = _RowsForward(module)
        elif part in parts.STACKS:
            module.forward = _StackForward(module)
        elif parts.mixer_of(module):
            module.forward = _MixingForward(module)


def _goes_into_graph(forward: Forward, x: object) -> bool:
    """Whether `torch.compile` may trace this call as one operator."""
    if torch.is_grad_enabled() or torch.compiler.is_exporting() or hf.records_inside_layers():
        return False
    return isinstance(x, Tensor) and x.is_cpu and x.dtype in _ops.FLOATS and _is_fusable(forward.handle)


class _RowsForward(Forward):
    """For a module that treats each row by itself."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            if torch.compiler.is_compiling():
                if _goes_into_graph(self, args[0]):
                    return _fused_rows(args[0], self.handle)
            elif plan := self.plan_for(args[0]):
                return _run(args[0], [(plan, None, None, [])])
        return self.stock(*args, **kwargs)


class _Queue:
    """The layers of one pass that have been called but not yet run. Each of them returned its input."""

    def __init__(self, stack: str, layers: int) -> None:
        self.stack, self.layers_left = stack, layers
        self.items: list[_Item] = []
        self.cache_layers: list[int] = []

    def claim(self, cache_layer: int) -> bool:
        """A layer that is used twice must have written its cache before it can make room there again."""
        is_free = cache_layer not in self.cache_layers
        self.cache_layers.append(cache_layer)
        return is_free

    def add(self, x: Tensor, item: _Item) -> Tensor:
        self.layers_left -= 1
        # Before the first item, anybody's code may have run and added a hook.
        may_wait = self.items or (
            x.shape[0] * x.shape[1] <= _QUEUED_ROWS and not hf.recorded_outputs() and _unwatched_layers(self.stack)
        )
        self.items.append(item)
        return x if may_wait and self.layers_left > 0 else self.run(x)

    def run(self, x: Tensor) -> Tensor:
        items, self.items = self.items, []
        return _run_mixers(x, items) if items else x


class _StackForward(Forward):
    """For the model's body, which passes a queue on to its layers."""

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.module).forward.__get__(self.module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if layers := _unwatched_layers(self.handle):
            kwargs[_QUEUE] = _Queue(self.handle, layers)
        return self.stock(*args, **kwargs)


class _MixingForward(Forward):
    """For attention, a delta net or a whole decoder layer."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.returns_weights = parts.part_of(module) == "Attention"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        queue, item = kwargs.pop(_QUEUE, None), None
        x = args[0] if args else kwargs.get("hidden_states")
        if len(args) <= 1 and _UNFUSED_ARGUMENTS.isdisjoint(kwargs) and not kwargs.get("output_attentions"):
            angles, mask = kwargs.get("position_embeddings"), kwargs.get("attention_mask")
            item = self._item(x, angles, mask, kwargs.get("cache"), queue)
        if item is not None:
            out = _run_mixers(x, [item]) if queue is None else queue.add(x, item)
            return (out, None) if self.returns_weights else out
        if queue is not None:
            queue.layers_left -= 1
            args = (queue.run(x), *args[1:])
        return self.stock(*args, **kwargs)

    def _item(self, x: Any, angles: Any, mask: Any, cache: Any, queue: _Queue | None) -> _Item | None:
        plan: Any
        if torch.compiler.is_compiling():
            if not _goes_into_graph(self, x):
                return None
            plan, (is_recurrent, index, sizes) = self.handle, _mixer_facts(self.handle)
        elif plan := self.plan_for(x, *(angles or ())):
            is_recurrent, index, sizes = plan.is_recurrent, plan.layer_index, plan.sizes
        else:
            return None

        if is_recurrent:
            fits = mask is None or (mask.shape == x.shape[:2] and not mask.is_floating_point())
        else:
            fits = angles is not None and kernel_supports_mask(mask)
        if not fits or x.ndim != 3 or (queue is not None and not queue.claim(index)):
            return None
        find_state: Any = kv_cache.recurrent_state if is_recurrent else kv_cache.attention_state
        state = [] if cache is None else find_state(cache, index, x, *sizes)
        return None if state is None else (plan, None if is_recurrent else angles, mask, state)


def _run(x: Tensor, items: list[_Item]) -> Tensor:
    calls = []
    for plan, angles, mask, state in items:
        if mask is not None:
            mask = mask.bool().contiguous() if angles is None else _ops.last_dim_contiguous(mask)
        calls.append((plan.kernel, angles and (angles[0].contiguous(), angles[1].contiguous()), mask, state))
    out = _ops.new_like(x)
    _native.run_fused(x.contiguous(), calls, out)
    return out


def _run_mixers(x: Tensor, items: list[_Item]) -> Tensor:
    if not torch.compiler.is_compiling():
        return _run(x, items)
    inputs = [tensor for _, angles, mask, _ in items for tensor in (*(angles or (None, None)), mask)]
    state = [tensor for item in items for tensor in item[3]]
    return _fused_mixers(x, inputs, state, " ".join([item[0] for item in items]))


@torch.compiler.assume_constant_result
def _unwatched_layers(handle: str) -> int:
    """The number of layers that a body runs, if they are all ours and nobody sees what passes between them."""
    body = by_handle[handle].module
    if type(body.layers) is not nn.ModuleList or any(GLOBAL_HOOKS) or not parts.still_unpatched(type(body)):
        return 0
    layers = list(body.layers)[: body.config.num_hidden_layers]
    for layer in layers:
        forward = layer.forward
        if type(forward) is not _MixingForward or forward.module is not layer or layer._compiled_call_impl is not None:
            return 0
        if (layer._forward_hooks or layer._forward_pre_hooks) and not all(map(hf.is_recorder, hooks_of(layer))):
            return 0
    return len(layers)


@torch.compiler.assume_constant_result
def _is_fusable(handle: str) -> bool:
    return by_handle[handle].current_plan() is not None


@torch.compiler.assume_constant_result
def _mixer_facts(handle: str) -> tuple[bool, int, Any]:
    plan: Any = by_handle[handle].plan
    return plan.is_recurrent, plan.layer_index, plan.sizes


# A module may be hooked or changed after its graph was compiled, so these operators check again at every call.


def _run_rows(x: Tensor, handle: str) -> Tensor:
    out = by_handle[handle](x)
    return out.clone() if out is x else out.contiguous()


def _run_compiled_mixers(x: Tensor, inputs: list[Any], state: list[Tensor], handles: str) -> Tensor:
    waiting: list[_Item] = []
    for index, handle in enumerate(handles.split()):
        (cos, sin, mask), its_state = inputs[3 * index : 3 * index + 3], state[3 * index : 3 * index + 3]
        forward, angles = by_handle[handle], None if cos is None else (cos, sin)
        plan: Plan | None = forward.current_plan()
        if plan is not None:
            waiting.append((plan, angles, mask, its_state))
            continue
        layer_index = max(getattr(part, "layer_idx", 0) for part in forward.module.modules())
        cache = kv_cache.cache_from_state(its_state, layer_index, is_recurrent=angles is None)
        out = forward.stock(_run(x, waiting), position_embeddings=angles, attention_mask=mask, cache=cache)
        x, waiting = out[0] if isinstance(out, tuple) else out, []
    return _run(x, waiting)


_fused_rows = _ops.define("_fused_rows(Tensor x, str handle) -> Tensor", _ops.new_like, _run_rows)
_fused_mixers = _ops.define(
    "_fused_mixers(Tensor x, Tensor?[] inputs, Tensor(a!)[] state, str handles) -> Tensor",
    _ops.new_like,
    _run_compiled_mixers,
)
