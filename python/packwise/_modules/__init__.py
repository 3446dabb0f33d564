"""Modules whose weights stay packed. Each weight is a uint8 parameter that holds rows of GGUF blocks."""

from typing import Any

import torch
from torch import Tensor, nn

from packwise import _ops
from packwise._modules.activations import Activation
from packwise._modules.pickling import PicklesByReference
from packwise._ops import devices


def frozen(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)


class PackedLinear(PicklesByReference, nn.Linear):
    """A linear module. Where GGUF reorders the matrix's rows or columns, this reorders activations to match."""

    def __init__(
        self,
        blocks: Tensor,
        kind: str,
        bias: nn.Parameter | None,
        exact: bool,
        input_order: Tensor | None = None,
        output_order: Tensor | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = _ops.row_length(blocks, kind), len(blocks)
        self.kind, self.exact, self.input_order, self.output_order = kind, exact, input_order, output_order
        self.weight = frozen(blocks)
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        # With accelerate's offloading the weight changes device for each call, and the permutations must follow.
        x = input if self.input_order is None else input.index_select(-1, self.input_order.to(input.device))
        y = _ops.matmul(x, self.weight, self.kind, self.exact)
        if self.output_order is not None:
            y = y.index_select(-1, self.output_order.to(y.device))
        return y if self.bias is None else y.add_(self.bias.to(y.dtype))

    def move_permutations(self) -> None:
        """Move them to the weight's device. They are not buffers, because transformers empties those while loading."""
        self.input_order, self.output_order = (
            order if order is None or self.weight.is_meta else order.to(self.weight.device)
            for order in (self.input_order, self.output_order)
        )

    def _apply(self, *args: Any, **kwargs: Any) -> "PackedLinear":
        super()._apply(*args, **kwargs)
        self.move_permutations()
        return self

    def dequantize(self) -> Tensor:
        """The float32 matrix that a dense `nn.Linear` would hold."""
        weight = _ops.dequantize(self.weight, self.kind)
        if self.input_order is not None:
            weight = weight[:, self.input_order.argsort()]
        return weight if self.output_order is None else weight[self.output_order]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kind={self.kind}"


class PackedEmbedding(PicklesByReference, nn.Embedding):
    """An embedding, which some families multiply by `scale`."""

    def __init__(self, blocks: Tensor, kind: str, dtype: torch.dtype, padding: int | None, scale: float | None) -> None:
        super().__init__(len(blocks), _ops.row_length(blocks, kind), padding, device="meta", _freeze=True)
        self.weight, self.kind, self.scale = frozen(blocks), kind, scale
        # An empty buffer that carries the output's dtype, so that it follows `model.to(dtype)`.
        self.register_buffer("no_rows", torch.empty(0, dtype=dtype, device="cpu"), persistent=False)

    def reset_parameters(self) -> None:
        """Packed weights are never initialized."""

    @property
    def embed_scale(self) -> Tensor | None:
        """Under the dense module's name, by which peft scales an adapter's rows to match."""
        return None if self.scale is None else self.no_rows.new_full((), self.scale)

    def forward(self, input: Tensor) -> Tensor:
        rows = _ops.gather(self.weight, self.kind, input).to(self.no_rows.dtype)
        return rows if self.scale is None else rows * self.embed_scale

    def dequantize(self) -> Tensor:
        """The float32 table that a dense `nn.Embedding` would hold."""
        return _ops.dequantize(self.weight, self.kind)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kind={self.kind}"


class PackedExperts(PicklesByReference):
    """Gated MoE experts: `gate_proj` and `up_proj`, or both as `gate_up_proj`, and `down_proj`, each a stack."""

    def __init__(
        self,
        stacks: dict[str, tuple[Tensor, str]],
        biases: dict[str, Tensor],
        activation: Activation,
        act_fn: nn.Module | None,
        exact: bool,
    ) -> None:
        super().__init__()
        first = ("gate_up_proj",) * 2 if "gate_up_proj" in stacks else ("gate_proj", "up_proj")
        self.names = (*first, "down_proj")
        self.kinds = tuple(stacks[name][1] for name in self.names)
        self.num_experts, self.activation, self.exact = len(stacks["down_proj"][0]), activation, exact
        self.act_fn, self._act_class = act_fn, type(act_fn)
        for name, (blocks, _) in stacks.items():
            self.register_parameter(name, frozen(blocks))
            self.register_parameter(f"{name}_bias", frozen(biases[name]) if name in biases else None)

    def parts(self) -> tuple[list[Tensor], list[Tensor | None]]:
        """The blocks and the biases of the gate, up and down projections."""
        return [getattr(self, name) for name in self.names], [getattr(self, f"{name}_bias") for name in self.names]

    def has_own_activation(self) -> bool:
        """Whether nobody has hooked or replaced `act_fn`."""
        act = self.act_fn
        if act is None:
            return True
        is_hooked = act._forward_hooks or act._forward_pre_hooks
        return type(act) is self._act_class and not is_hooked

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if "parametrizations" in self._modules and any(name in self.parametrizations for name in self.names):
            raise ValueError(
                "packed experts are blocks, and peft would add its adapter to their bytes. Adapt only linear modules, "
                "as with target_modules=['q_proj', 'v_proj'], or load the model dense (a GGUF file with "
                "quantization_config=GgufConfig(dequantize=True))"
            )
        blocks, biases = self.parts()
        if self.has_own_activation() and not _ops.needs_gradient(hidden_states, top_k_weights, *biases):
            packed = (blocks, " ".join(self.kinds), biases, *self.activation, self.exact)
            return _ops.experts(hidden_states, top_k_index, top_k_weights, *packed)
        total = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, slots = torch.where(top_k_index == expert)
            result = self._one_expert(expert, hidden_states[tokens]) * top_k_weights[tokens, slots, None]
            total = total.index_add(0, tokens, result.to(total.dtype))
        return total

    def _one_expert(self, expert: int, x: Tensor) -> Tensor:
        blocks, biases = self.parts()

        def project(part: int, x: Tensor) -> Tensor:
            y, bias = _ops.matmul(x, blocks[part][expert], self.kinds[part], self.exact), biases[part]
            return y if bias is None else y + bias[expert]

        gate, up = project(0, x).chunk(2, -1) if blocks[0] is blocks[1] else (project(0, x), project(1, x))
        if self.act_fn is not None:
            return project(2, self.act_fn(gate) * up)
        return project(2, devices.gated(*self.activation, gate, up))

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, kinds={self.kinds}"
