"""The `forward` functions that fused modules are given.

A layer's weights push everything else out of the processor's caches, and the Python that follows runs many times
slower than usual. So within one decode step, layers with no hook between them only join a queue, and the last of them
runs it.
"""

import functools
import inspect
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from packwise import _ops
from packwise._fusion import binding, calls, cuda, kv_cache
from packwise._fusion.calls import Call, LayerInputs
from packwise._fusion.plan import GLOBAL_HOOKS, CallSpec, Forward, by_handle, hooks_of
from packwise._fusion.sites import find_sites
from packwise._integrations import hf
from packwise._integrations.attention import kernel_supports_mask

# The arguments of a layer that are used or change nothing. Any other that its `forward` names must be None.
_KNOWN_ARGUMENTS = frozenset(
    (
        *("position_embeddings", "attention_mask", "cache", "per_layer_input", "shared_kv_states"),
        *("position_ids", "use_cache", "output_attentions"),
    )
)
# Keywords that change what a mixer computes, or that name its cache in an older way.
_UNFUSED_KEYWORDS = frozenset(("past_key_values", "cache_params", "is_causal", "cu_seq_lens_q", "seq_idx"))

_QUEUE_KEYWORD = "_packwise_queue"
# Longer inputs gain nothing from the queue, and Ctrl-C should be heard between their layers.
_MAX_QUEUED_ROWS = 64

_ForwardType = TypeVar("_ForwardType", bound=Forward)


def install(cls: type[_ForwardType], module: nn.Module) -> _ForwardType | None:
    """Gives the module a `forward` of this class, unless it has someone else's."""
    if "forward" not in vars(module) and binding.is_unpatched(type(module)):
        module.forward = cls(module)
    forward = vars(module).get("forward")
    return forward if type(forward) is cls and forward.module is module else None


def _goes_into_graph(forward: Forward, x: object) -> bool:
    """Whether `torch.compile` may trace this call as one operator."""
    if torch.is_grad_enabled() or torch.compiler.is_exporting() or hf.records_inside_layers():
        return False
    return isinstance(x, Tensor) and x.is_cpu and x.dtype in _ops.FLOATS and _is_fusable(forward.handle)


class RowsForward(Forward):
    """For a module that treats each row by itself: a norm, an activation, an MLP or an MoE block."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            if torch.compiler.is_compiling():
                if _goes_into_graph(self, args[0]):
                    return calls.fused_rows(args[0], self.handle)
            elif plan := self.plan_for(args[0]):
                return calls.run(args[0], [Call(plan, LayerInputs(), [])])
        return cuda.call(self.module, args[0] if args else None, args, kwargs)


class CudaForward(Forward):
    """For a module that has a kernel on CUDA, and on the CPU is fused only as a part of a larger one."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return cuda.call(self.module, args[0] if args else kwargs.get("hidden_states"), args, kwargs)


class LayerQueue:
    """The layers of one pass that have been called but not yet run. Each of them returned its input."""

    def __init__(self, base_model: str, layers: int, last_layers: int) -> None:
        self.base_model, self.layers_left = base_model, layers
        # The base model reads the hidden states before this many last layers.
        self.last_layers = last_layers
        self.calls: list[Call] = []
        self.input: Tensor | None = None
        self.cache_layers: list[int] = []

    def claim(self, cache_layer: int) -> bool:
        """A layer that is used twice must have written its KV cache before it can make room there again."""
        is_free = cache_layer not in self.cache_layers
        self.cache_layers.append(cache_layer)
        return is_free

    def add(self, x: Tensor, call: Call) -> Tensor:
        self._count_layer(x)
        # Before the first call, other code may have run and added a hook.
        may_wait = bool(self.calls) or (
            x.shape[0] * x.shape[1] <= _MAX_QUEUED_ROWS
            and not hf.recorded_outputs()
            and _queueable_layers(self.base_model)[0] > 0
        )
        self.calls.append(call)
        self.input = x
        return x if may_wait and self.layers_left > 0 and self.layers_left != self.last_layers else self._run(x)

    def run_before_unfused_layer(self, x: Tensor) -> Tensor:
        self._count_layer(x)
        return self._run(x)

    def require_empty(self) -> None:
        if self.calls:
            raise RuntimeError(
                "this model's forward skips layers or changes the hidden states between them, which packwise's fused "
                "layers did not expect. Please report it; meanwhile, any forward hook on a layer avoids the problem."
            )

    def _count_layer(self, x: Tensor) -> None:
        self.layers_left -= 1
        if x is not self.input:
            self.require_empty()

    def _run(self, x: Tensor) -> Tensor:
        queued, self.calls = self.calls, []
        return calls.run(x, queued) if queued else x


class BaseModelForward(Forward):
    """For the base model, which passes a queue on to its layers along with any other keyword that it does not know."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.has_fused_submodules = False
        self.layers_path: str | None = None

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.module).forward.__get__(self.module))

    def fuse_submodules(self) -> None:
        self.has_fused_submodules = True
        for module, site in find_sites(self.module):
            takes_state = site.native.is_layer or site.native.mixer is not None
            if forward := install(MixingForward if takes_state else RowsForward, module):
                forward.set_site(site)
            if site.native.is_layer:
                self.layers_path = site.native.path.rpartition(".")[0]
        for module in self.module.modules():
            if cuda.has_kernel(module):
                install(CudaForward, module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layers, last_layers = _queueable_layers(self.handle)
        # Qwen3-VL adds an image's features to the hidden states between its layers.
        if not layers or kwargs.get("deepstack_visual_embeds") is not None:
            return self.stock(*args, **kwargs)
        queue = kwargs[_QUEUE_KEYWORD] = LayerQueue(self.handle, layers, last_layers)
        output = self.stock(*args, **kwargs)
        queue.require_empty()
        return output


@functools.cache
def _argument_names(function: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return tuple(parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD)


class MixingForward(Forward):
    """For a whole layer, or a module that mixes tokens: attention, a delta net or a convolution."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.argument_names = _argument_names(type(module).forward)
        self.unknown_arguments = tuple(name for name in self.argument_names[1:] if name not in _KNOWN_ARGUMENTS)
        self.compiled_spec = CallSpec()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        queue = kwargs.pop(_QUEUE_KEYWORD, None)
        arguments = {**dict(zip(self.argument_names, args)), **kwargs}  # noqa: B905 (the rest are keywords)
        x: Any = arguments.get(self.argument_names[0])
        prepared = self._prepare(x, arguments, queue) if self._supports(arguments) else None
        if prepared is not None:
            call, spec = prepared
            out = calls.run(x, [call]) if queue is None else queue.add(x, call)
            return (out, None) if spec.returns_weights else out
        if queue is not None and args:
            args = (queue.run_before_unfused_layer(x), *args[1:])
        elif queue is not None:
            kwargs[self.argument_names[0]] = queue.run_before_unfused_layer(x)
        return cuda.call(self.module, x, args, kwargs)

    def _supports(self, arguments: dict[str, Any]) -> bool:
        for name in self.unknown_arguments:
            if arguments.get(name) is not None:
                return False
        return _UNFUSED_KEYWORDS.isdisjoint(arguments) and not arguments.get("output_attentions")

    def _prepare(self, x: Any, arguments: dict[str, Any], queue: LayerQueue | None) -> tuple[Call, CallSpec] | None:
        """The call, with room made in the cache for its tokens, or None if it cannot be fused."""
        angles = arguments.get("position_embeddings")
        cos, sin = (angles.real, angles.imag) if isinstance(angles, Tensor) else angles or (None, None)
        mask, per_layer_input = arguments.get("attention_mask"), arguments.get("per_layer_input")
        plan: Any
        if torch.compiler.is_compiling():
            if not _goes_into_graph(self, x):
                return None
            plan, spec = self.handle, CallSpec(*_compiled_spec(self.handle))
        elif plan := self.plan_for(x, cos, sin, per_layer_input):
            spec = plan.spec
        else:
            return None

        position_ids = arguments.get("position_ids") if spec.needs_position_ids else None
        if (
            x.ndim != 3
            or (spec.needs_position_ids and position_ids is None)
            or (spec.needs_angles and cos is None)
            or (spec.needs_per_layer_input and per_layer_input is None)
        ):
            return None
        if not _takes_mask(spec, mask, x):
            return None
        shared: Any = arguments.get("shared_kv_states")
        if (spec.reads_shared_kv or spec.writes_shared_kv) and shared is None:
            return None
        if spec.reads_shared_kv:
            keys, values = shared[spec.reads_shared_kv]
            if _ops.needs_gradient(keys, values):
                return None
            return Call(plan, LayerInputs(cos, sin, mask, per_layer_input, position_ids, keys, values), []), spec

        cache = arguments.get("cache")
        if cache is not None and queue is not None and spec.cache_layer >= 0 and not queue.claim(spec.cache_layer):
            return None
        state = kv_cache.state_for(cache, spec, x)
        if state is None:
            return None
        if spec.writes_shared_kv:
            shared[spec.writes_shared_kv] = (state[0], state[1])
        return Call(plan, LayerInputs(cos, sin, mask, per_layer_input, position_ids), state), spec


def _takes_mask(spec: CallSpec, mask: Any, x: Tensor) -> bool:
    if spec.kv_shape:
        return kernel_supports_mask(mask)
    return mask is None or not spec.state_shapes or (mask.shape == x.shape[:2] and not mask.is_floating_point())


@torch.compiler.assume_constant_result
def _queueable_layers(handle: str) -> tuple[int, int]:
    """For a base model, `LayerQueue`'s `layers` and `last_layers`, or zeros if anything could see what passes between."""
    base_forward = by_handle[handle]
    if not base_forward.has_fused_submodules:
        base_forward.fuse_submodules()
    base_model = base_forward.module
    if base_forward.layers_path is None or any(GLOBAL_HOOKS) or not binding.still_unpatched(type(base_model)):
        return 0, 0
    # The modules on the way to the list, such as BERT's encoder, pass the queue on too.
    container = base_model
    for name in base_forward.layers_path.split("."):
        container = container._modules.get(name)
        if container is None or "forward" in vars(container) or not binding.still_unpatched(type(container)):
            return 0, 0
    if type(container) is not nn.ModuleList:
        return 0, 0

    layers = list(container)[: base_model.config.num_hidden_layers]
    for layer in layers:
        forward = layer.forward
        if type(forward) is not MixingForward or forward.module is not layer or layer._compiled_call_impl is not None:
            return 0, 0
        if (layer._forward_hooks or layer._forward_pre_hooks) and not all(map(hf.is_recorder, hooks_of(layer))):
            return 0, 0
        if layer.training and layer.gradient_checkpointing:
            return 0, 0
    # transformers drops the rows that nobody wants before the first layer that shares a KV cache.
    return len(layers), len(layers) - getattr(base_model, "first_kv_shared_layer_idx", len(layers))


@torch.compiler.assume_constant_result
def _is_fusable(handle: str) -> bool:
    return by_handle[handle].current_plan() is not None


@torch.compiler.assume_constant_result
def _compiled_spec(handle: str) -> tuple[Any, ...]:
    forward = by_handle[handle]
    forward.compiled_spec = forward.plan.spec
    return tuple(forward.compiled_spec)
