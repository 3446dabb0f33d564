"""Runs fused modules: at once in eager mode, and through an operator under `torch.compile`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from packwise import _native, _ops
from packwise._fusion import kv_cache
from packwise._fusion.plan import by_handle


class LayerInputs(NamedTuple):
    """What a fused module reads besides its hidden states."""

    cos: Tensor | None = None
    sin: Tensor | None = None
    mask: Tensor | None = None
    per_layer_input: Tensor | None = None
    position_ids: Tensor | None = None
    shared_keys: Tensor | None = None
    shared_values: Tensor | None = None


class Call(NamedTuple):
    # The module's `FusionPlan`, or its handle while it is being compiled.
    plan: Any
    inputs: LayerInputs
    # What it writes to: keys and values or recurrent states, and then perhaps the number of tokens seen.
    state: list[Tensor]


def run(x: Tensor, calls: list[Call]) -> Tensor:
    """Passes `x` through one module after another."""
    if not torch.compiler.is_compiling():
        return _run_eagerly(x, calls)
    inputs = [tensor for call in calls for tensor in call.inputs]
    state = [tensor for call in calls for tensor in call.state]
    return _fused_mixers(x, inputs, state, " ".join([f"{call.plan}:{len(call.state)}" for call in calls]))


def _run_eagerly(x: Tensor, calls: list[Call]) -> Tensor:
    native_calls = []
    for plan, (cos, sin, mask, per_layer_input, position_ids, keys, values), state in calls:
        if cos is not None and sin is not None:
            cos, sin = cos.contiguous(), sin.contiguous()
        if mask is not None:
            mask = _ops.last_dim_contiguous(mask) if plan.spec.kv_shape else mask.bool().contiguous()
        if per_layer_input is not None:
            per_layer_input = per_layer_input.contiguous()
        if position_ids is not None:
            position_ids = position_ids.long().contiguous()
        if keys is not None and values is not None:
            state = [_ops.last_dim_contiguous(keys), _ops.last_dim_contiguous(values)]
        native_calls.append((plan.kernel, (cos, sin, mask, per_layer_input, position_ids, state)))
    out = _ops.new_like(x)
    _native.run_fused(x.contiguous(), native_calls, out)
    return out


# A module may be hooked or changed after its graph was compiled, so these operators check again at every call.


def _run_compiled_rows(x: Tensor, handle: str) -> Tensor:
    out = by_handle[handle](x)
    return out.clone() if out is x else out.contiguous()


def _run_compiled_mixers(x: Tensor, inputs: list[Any], state: list[Tensor], modules: str) -> Tensor:
    """`modules` has `handle:count` for each module, where `count` is its number of tensors in `state`."""
    fused: list[Call] = []
    inputs_each = len(LayerInputs._fields)
    for index, entry in enumerate(modules.split()):
        handle, count = entry.split(":")
        forward = by_handle[handle]
        its_inputs = LayerInputs(*inputs[index * inputs_each : (index + 1) * inputs_each])
        its_state, state = state[: int(count)], state[int(count) :]
        if plan := forward.current_plan():
            fused.append(Call(plan, its_inputs, its_state))
        else:
            x, fused = _run_unfused(forward, _run_eagerly(x, fused), its_inputs, its_state), []
    return _run_eagerly(x, fused)


def _run_unfused(forward: Any, x: Tensor, inputs: LayerInputs, state: list[Tensor]) -> Tensor:
    spec = forward.compiled_spec
    angles: Any = (inputs.cos, inputs.sin)
    if spec.has_complex_angles:
        angles = torch.complex(*angles)
    arguments = {
        "position_embeddings": angles,
        "position_ids": inputs.position_ids,
        "attention_mask": inputs.mask,
        "per_layer_input": inputs.per_layer_input,
        "shared_kv_states": {spec.reads_shared_kv: (inputs.shared_keys, inputs.shared_values)},
        "cache": kv_cache.cache_from_state(state, spec.cache_layer, is_recurrent=not spec.kv_shape),
    }
    out = forward.stock(x, **{name: value for name, value in arguments.items() if name in forward.argument_names})
    return out[0] if spec.returns_weights else out


fused_rows = _ops.define("_fused_rows(Tensor x, str handle) -> Tensor", _ops.new_like, _run_compiled_rows)
_fused_mixers = _ops.define(
    "_fused_mixers(Tensor x, Tensor?[] inputs, Tensor(a!)[] state, str modules) -> Tensor",
    _ops.new_like,
    _run_compiled_mixers,
)
