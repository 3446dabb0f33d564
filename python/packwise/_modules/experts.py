"""Packed MoE experts."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from packwise import _analysis, _ops
from packwise._modules.activations import Activation
from packwise._modules.base import FromWeight, PackedModule, frozen, holds_blocks
from packwise._modules.matrix import PackedMatrix
from packwise._modules.weight import PackedWeight, packed_matrix
from packwise._ops import devices

LowRank = tuple[Tensor, Tensor, float]
"""Expert `e`'s weight, in the dense parameter's layout, gains `scale * left[e] @ right[e]`."""

_SEPARATE = ("gate_proj", "up_proj")


def _kernel_arguments(
    gate_up: PackedMatrix, down: PackedMatrix, biases: Sequence[Tensor | None]
) -> tuple[list[Tensor], tuple[str, ...], list[Tensor | None]]:
    """The blocks, types and biases of the gate, up and down projections. A fused stack is given for both."""
    if biases[0] is None or len(gate_up.parts) == 1:
        gate_up_biases: Sequence[Any] = [biases[0]] * 2
    else:
        gate_up_biases = gate_up.split(biases[0])
    blocks = [gate_up.parts[0], gate_up.parts[-1], down.parts[0]]
    return blocks, (gate_up.kinds[0], gate_up.kinds[-1], down.kinds[0]), [*gate_up_biases, biases[1]]


@torch.compiler.allow_in_graph
def _float_experts(
    inputs: list[Tensor], weights: list[Any], biases: list[Any], activation: Activation, exact: bool
) -> Tensor:
    blocks, kinds, biases = _kernel_arguments(weights[0].matrix(), weights[1].matrix(), biases)
    biases = [None if bias is None else bias.contiguous() for bias in biases]
    return _ops.experts(*inputs, blocks, " ".join(kinds), biases, *activation, exact)


def _is_encoded(weight: Any) -> bool:
    """The experts' operator takes only blocks, so scaled or folded experts run one at a time unless they are fused."""
    return weight._scale is not None or weight._signs is not None


class PackedExperts(PackedModule):
    """Gated MoE experts, as stacks.

    With uint8 weights the parameters are the file's: `gate_proj` and `up_proj`, or both as `gate_up_proj`, and
    `down_proj`. With float weights they are the dense module's: `gate_up_proj` and `down_proj`.
    """

    weight_names: ClassVar[tuple[str, ...]] = ("gate_up_proj", "down_proj")
    kinds: Any = FromWeight(lambda module: module._float_arguments()[1] if module.is_packed() else None)
    _low_rank: tuple[tuple[str, LowRank], ...] = ()

    def __init__(
        self,
        stacks: dict[str, tuple[Tensor, str]],
        biases: dict[str, Tensor],
        activation: Activation,
        act_fn: nn.Module | None,
        exact: bool,
    ) -> None:
        super().__init__()
        first = self.weight_names[:1] * 2 if self.weight_names[0] in stacks else _SEPARATE
        self.names = (*first, "down_proj")
        self.kinds = tuple(stacks[name][1] for name in self.names)
        self.num_experts, self.activation, self.exact = len(stacks["down_proj"][0]), activation, exact
        self.act_fn, self._act_class = act_fn, type(act_fn)
        for name, (blocks, _) in stacks.items():
            self.register_parameter(name, frozen(blocks))
            self.register_parameter(f"{name}_bias", frozen(biases[name]) if name in biases else None)

    @property
    def is_transposed(self) -> bool:
        """Whether the dense module is gpt-oss's: `[experts, inputs, outputs]`, with gate and up interleaved."""
        return self.act_fn is None

    def _is_uint8(self) -> bool:
        return "kinds" in self.__dict__

    def is_packed(self) -> bool:
        return len(self.matrices()) == 2

    def matrix(self, name: str = "weight") -> PackedMatrix | None:
        if not self._is_uint8():
            return packed_matrix(getattr(self, name))
        kinds = dict(zip(self.names, self.kinds, strict=True))
        names = [name] if name in kinds else _SEPARATE
        parts, interleaved = tuple(getattr(self, each) for each in names), self.is_transposed and len(names) == 2
        layout = None, None, self.is_transposed, interleaved
        return PackedMatrix(parts, tuple(kinds[each] for each in names), *layout, **self._encodings.get(name, {}))

    def dense_bias(self, name: str) -> Tensor | None:
        """The bias of one of `weight_names`, in the dense module's layout."""
        if name in self.names:
            return getattr(self, f"{name}_bias")
        biases = [getattr(self, f"{each}_bias") for each in _SEPARATE]
        if biases[0] is None:
            return None
        return torch.stack(biases, -1).flatten(-2) if self.is_transposed else torch.cat(biases, -1)

    def _float_arguments(self) -> Any:
        gate_up, down = self.matrices().values()
        return _kernel_arguments(gate_up, down, self._float_biases())

    def _float_biases(self) -> list[Any]:
        return [getattr(self, f"{name}_bias") for name in self.weight_names]

    def parts(self) -> tuple[list[Tensor], list[Tensor | None]]:
        """The blocks and the biases of the gate, up and down projections, for fusion. It needs `is_packed()`."""
        if self._is_uint8():
            return [getattr(self, name) for name in self.names], [getattr(self, f"{name}_bias") for name in self.names]
        blocks, _, biases = self._float_arguments()
        return blocks, biases

    def _uint8_formats(self) -> dict[str, str]:
        if not self._is_uint8():
            return {}
        kinds = zip(self.names, self.kinds, strict=True)
        return {name: kind + self._encoding_label() for name, kind in kinds if holds_blocks(self._parameters.get(name))}

    def use_float_weights(self, path: str, shared: dict[Any, Any]) -> None:
        if not self._is_uint8():
            return
        matrices, biases = self.matrices(), {name: self.dense_bias(name) for name in self.weight_names}
        self._parameters.clear()
        del self.kinds
        self.__dict__.pop("_encodings", None)
        self.names = (self.weight_names[0], *self.weight_names)
        for name, matrix in matrices.items():
            bias = biases[name]
            self.register_parameter(name, self._float_weight(path, name, matrix, shared))
            self.register_parameter(f"{name}_bias", None if bias is None else frozen(bias))

    @contextlib.contextmanager
    def low_rank_update(self, name: str, updates: Sequence[LowRank]) -> Iterator[None]:
        """Add LoRA to one of `weight_names` for some calls, as two thin products beside the packed one."""
        before = self._low_rank
        self._low_rank = (*before, *((name, update) for update in updates))
        try:
            yield
        finally:
            self._low_rank = before

    def has_low_rank_update(self) -> bool:
        return bool(self._low_rank)

    def has_own_activation(self) -> bool:
        """Whether nobody has hooked or replaced `act_fn`."""
        act = self.act_fn
        if act is None:
            return True
        is_hooked = act._forward_hooks or act._forward_pre_hooks
        return type(act) is self._act_class and not is_hooked

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs = [hidden_states, top_k_index, top_k_weights]
        is_plain = self.has_own_activation() and not self._low_rank and not self._encodings
        if self._is_uint8():
            if "parametrizations" in self._modules:
                raise ValueError(
                    "these experts are uint8 blocks, and peft would add its adapter to their bytes. Adapt only linear "
                    "modules, as with target_modules=['q_proj', 'v_proj'], or load the model with weights='float'"
                )
            blocks, biases = self.parts()
            if is_plain and not _ops.needs_gradient(hidden_states, top_k_weights, *biases):
                return _ops.experts(*inputs, blocks, " ".join(self.kinds), biases, *self.activation, self.exact)
        else:
            weights = [self.current(name) for name in self.weight_names]
            biases = self._float_biases()
            is_packed = all(isinstance(weight, PackedWeight) for weight in weights)
            is_packed = is_packed and (torch.compiler.is_compiling() or self.is_packed())
            is_plain = is_plain and is_packed and not any(map(_is_encoded, weights))
            if is_plain and not _ops.needs_gradient(hidden_states, top_k_weights, *weights, *biases):
                return _float_experts(inputs, weights, biases, self.activation, self.exact)
        total = self._one_at_a_time(*inputs)
        if not self.exact and not self.training:
            _analysis.watch_gradient(self, total)
        return total

    def _one_at_a_time(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gate_up, down = (self._projection(name) for name in self.weight_names)
        total = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, slots = torch.where(top_k_index == expert)
            activated = self._activate(gate_up(expert, hidden_states[tokens]))
            result = down(expert, activated) * top_k_weights[tokens, slots, None]
            total = total.index_add(0, tokens, result.to(total.dtype))
        return total

    def _activate(self, both: Tensor) -> Tensor:
        gate, up = (both[..., ::2], both[..., 1::2]) if self.is_transposed else both.chunk(2, -1)
        if self.activation[0] == "limited_silu":
            (limit,) = self.activation[1]
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return devices.gated(*self.activation, gate, up) if self.act_fn is None else self.act_fn(gate) * up

    def _projection(self, name: str) -> Any:
        """A function of an expert's index and its inputs."""
        dense: Any = None if self._is_uint8() else getattr(self, name)
        matrix = None if dense is not None and _ops.needs_gradient(dense) else self.matrix(name)
        bias, updates = self.dense_bias(name), [update for target, update in self._low_rank if target == name]

        def times(x: Tensor, *factors: Tensor) -> Tensor:
            for factor in factors if self.is_transposed else [each.T for each in reversed(factors)]:
                x = x @ factor
            return x

        def project(expert: int, x: Tensor) -> Tensor:
            y = times(x, dense[expert]) if matrix is None else matrix.expert(expert).matmul(x, self.exact)
            for left, right, scale in updates:
                y = y + scale * times(x, left[expert], right[expert])
            return y if bias is None else y + bias[expert]

        return project

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, kinds={self.kinds}"


class PackedUngatedExperts(PackedExperts):
    """Experts with a squared ReLU and no gate. The kernels take `up_proj` as its own ReLU gate, and compute it once."""

    weight_names = ("up_proj", "down_proj")

    def _activate(self, both: Tensor) -> Tensor:
        assert self.act_fn is not None
        return self.act_fn(both)
