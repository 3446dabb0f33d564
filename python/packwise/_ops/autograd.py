"""Derivatives of the two linear operators, for `backward`, forward-mode AD and the transforms of `torch.func`.

`torch.library.register_autograd` covers only the first. So these are autograd kernels like torch's own: each handles one
level of `torch.func`, and passes the call on to the next.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from packwise._ops import heap

# Smaller results do not fragment the heap enough to be worth a check.
_LARGE_BYTES = 1 << 18

LinearMap = Callable[[Tensor, Tensor, str], Tensor]


def is_transformed() -> bool:
    """Whether tensors may carry tangents, or be those of `torch.func`, which `requires_grad` does not show."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether a computation on these must be made of operators that have derivatives."""
    if is_transformed():
        return True
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def register_linear(library: Any, op: Any, exactly: LinearMap, transposed: LinearMap) -> None:
    """`op(x, blocks, kind, ...)` is linear in the rows of `x`. The maps are it without rounding, and its transpose."""

    class PackedProduct(_SingleLevelFunction):
        @staticmethod
        def forward(*args: Any) -> Tensor:
            # An outer transform may differentiate this call too.
            with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True), torch._C._AutoDispatchBelowAutograd():
                return op(*args)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            ctx.save_for_backward(inputs[1])
            ctx.save_for_forward(inputs[1])
            ctx.kind, ctx.constants = inputs[2], len(inputs) - 1
            if type(output) is Tensor and output.is_cpu and output.nbytes >= _LARGE_BYTES:
                heap.trim_if_grown()

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
            return transposed(gradient, ctx.saved_tensors[0], ctx.kind), *[None] * ctx.constants

        @staticmethod
        def jvp(ctx: Any, tangent: Tensor, *_: object) -> Tensor:
            return exactly(tangent, ctx.saved_tensors[0], ctx.kind)

    def autograd_kernel(keys: Any, x: Tensor, *args: Any) -> Tensor:
        if needs_gradient(x):
            with enable_single_level_autograd_function():
                return PackedProduct.apply(x, *args)
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, x, *args)

    def batched(_: Any, dims: tuple[int | None, ...], x: Tensor, *args: Any) -> tuple[Tensor, int]:
        return op(_batch_first(x, dims[0], dims[1]), *args), 0

    library.impl(op, autograd_kernel, "Autograd", with_keyset=True)
    torch.library.register_vmap(op, batched, lib=library)


def register_lookup(library: Any, op: Any) -> None:
    def batched(_: Any, dims: tuple[int | None, ...], blocks: Tensor, kind: str, indices: Tensor) -> tuple[Tensor, int]:
        return op(blocks, kind, _batch_first(indices, dims[2], dims[0])), 0

    torch.library.register_vmap(op, batched, lib=library)


def _batch_first(x: Tensor, dim: int | None, blocks_dim: int | None) -> Tensor:
    if dim is None or blocks_dim is not None:
        raise ValueError("vmap cannot map over packed weights; unpack them with packwise.unpack")
    return x.movedim(dim, 0)
