"""Runs torch's functions and operators on a `PackedWeight`. Each does one of these things:

- A view or a `.to(...)` gives another packed weight.
- A product or a lookup of rows runs the packed kernels (see `products`).
- A write makes the dense tensor, which replaces the blocks for all views.
- Anything else gets the values that it reads, dequantized for that one call.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from packwise import _ops
from packwise._modules import products
from packwise._modules.weight import PackedWeight, Storage, make_ordinary, packed_matrix, view_like, warn_of_unpacking

aten = torch.ops.aten

_LAYER_FUNCTIONS = (nn.functional.linear, nn.functional.multi_head_attention_forward)


def call_function(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args and isinstance(args[0], PackedWeight) else None
    if first is not None and function in _METHODS:
        return _METHODS[function](function, *args, **kwargs)
    if function in _LAYER_FUNCTIONS:
        with products.as_a_layer():
            return function(*args, **kwargs)
    result = function(*args, **kwargs)
    if first is not None and (result is None or result is first):
        make_ordinary(first)
    return result


# Methods that never reach the dispatcher.


def _set_requires_grad(function: Any, weight: PackedWeight, requires_grad: bool = True) -> Any:
    if requires_grad and isinstance(weight, nn.Parameter):
        weight.unpack("now requires a gradient")
        make_ordinary(weight)
    return function(weight, requires_grad)


def _set_data(function: Any, weight: PackedWeight, data: Tensor) -> None:
    old = weight.packed
    if not isinstance(data, PackedWeight):
        warn_of_unpacking(weight, "was given other data")
        data = view_like(Storage(None, dense=data.detach()), data)
    function(weight, data)
    weight.packed, weight.is_whole = data.packed, data.is_whole
    data.packed.name = data.packed.name or old.name
    make_ordinary(weight)


def _of_values(function: Any, weight: PackedWeight, *args: Any, **kwargs: Any) -> Any:
    return function(weight.dense(), *args, **kwargs)


def _format(function: Any, weight: PackedWeight, spec: str) -> str:
    return function(weight.dense() if weight.ndim == 0 else weight, spec)


def _read_only_array(function: Any, weight: PackedWeight, *args: Any, **kwargs: Any) -> Any:
    """A write to the array of a packed weight would change only a temporary copy."""
    array = _of_values(function, weight, *args, **kwargs)
    array.flags.writeable = weight.packed.matrix is None
    return array


def _share_memory(function: Any, weight: PackedWeight) -> PackedWeight:
    """Blocks are never written to, so other processes need only a copy or the mmap."""
    if weight.packed.dense is not None:
        function(weight.packed.dense)
    return weight


_METHODS: dict[Any, Callable[..., Any]] = {
    Tensor.requires_grad_: _set_requires_grad,
    Tensor.requires_grad.__set__: _set_requires_grad,
    Tensor.data.__set__: _set_data,
    Tensor.numpy: _read_only_array,
    Tensor.__array__: _read_only_array,
    Tensor.tolist: _of_values,
    Tensor.__format__: _format,
    Tensor.__dlpack__: _of_values,
    Tensor.share_memory_: _share_memory,
}


# Operators.


def call_operator(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args and isinstance(args[0], PackedWeight) else None
    # Under `inference_mode`, operators such as `linear` and `reshape` arrive whole.
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    if first is not None:
        if torch.Tag.inplace_view in op.tags:
            raise NotImplementedError(f"{op} would reshape a packed weight in place; call packwise.unpack first")
        if op.is_view and op is not aten.view.dtype:
            return _apply_view(op, first, args[1:], kwargs)
        if op is aten._to_copy.default and (copied := _packed_copy(first, **kwargs)) is not None:
            return copied
        if op is aten.copy_.default and _copy_keeps_packed(first, args[1]):
            return first
        if op.__name__.startswith("new_") or op.overloadpacket.__name__.endswith("_like"):
            return op(torch.empty(first.shape, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
    if op.namespace == "c10d":
        return _collective(op, args, kwargs)

    values = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    written = [values.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    for weight in _weights_in(written):
        weight.unpack("was written to")
    if (result := products.run(op, args, kwargs)) is not None:
        return result
    dense_args, dense_kwargs, pairs = _dense_arguments(args, kwargs)
    result = op(*dense_args, **dense_kwargs)
    # An in-place operator returns its argument.
    return next((weight for weight, dense in pairs if dense is result), result) if written else result


def _weights_in(tree: Any) -> list[PackedWeight]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, PackedWeight)]


def _dense_arguments(args: Any, kwargs: Any) -> tuple[Any, Any, list[tuple[PackedWeight, Tensor]]]:
    pairs = {id(weight): (weight, weight.dense()) for weight in _weights_in((args, kwargs))}
    dense_args, dense_kwargs = tree_map_only(PackedWeight, lambda weight: pairs[id(weight)][1], (args, kwargs))
    return dense_args, dense_kwargs, list(pairs.values())


def _apply_view(op: Any, weight: PackedWeight, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """torch works the strides out on a meta tensor."""
    matrix, dense = weight.packed.matrix, weight.packed.dense
    length = dense.untyped_storage().nbytes() // dense.element_size() if dense is not None else 0
    with _disable_current_modes():
        meta = torch.empty(length if matrix is None else math.prod(matrix.shape), device="meta")
        views = op(meta.as_strided(weight.shape, weight.stride(), weight.storage_offset()), *args, **kwargs)
    with torch.inference_mode(weight.is_inference()):
        return tree_map_only(Tensor, lambda view: view_like(weight.packed, view, weight.dtype), views)


def _packed_copy(weight: PackedWeight, dtype: Any = None, device: Any = None, **options: Any) -> Tensor | None:
    """`.to(...)` keeps a matrix packed. A part of one stays packed only on its own device."""
    matrix, dtype, device = weight.packed.matrix, dtype or weight.dtype, device or weight.device
    keeps_layout = options.get("memory_format") in (None, torch.preserve_format) and not options.get("pin_memory")
    if matrix is None or dtype not in _ops.FLOATS or weight.ndim < 2 or not keeps_layout:
        return None
    if not weight.is_whole and (device != weight.device or not (weight.is_contiguous() or weight.mT.is_contiguous())):
        return None
    return view_like(Storage(matrix.to(device), weight.packed.exact), weight, dtype)


def _copy_keeps_packed(weight: PackedWeight, source: Any) -> bool:
    """Does a `copy_` that needs no unpacking: of other blocks, as from a `state_dict`, or of the same values."""
    matrix, other = weight.packed.matrix, packed_matrix(source)
    if matrix is None or not isinstance(source, Tensor) or source.shape != weight.shape:
        return False
    if weight.is_whole and other is not None and other.transposed == matrix.transposed:
        weight.packed.matrix = other.to(weight.device)
        return True
    if torch.compiler.is_compiling() or weight.is_meta:
        return False
    return torch.equal(weight.dense(), source.to(weight.device, weight.dtype))


def _collective(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """torch.distributed's operators do not declare their writes. DDP's first broadcast usually changes nothing."""
    dense_args, dense_kwargs, pairs = _dense_arguments(args, kwargs)
    result = op(*dense_args, **dense_kwargs)
    for work in tree_leaves(result):
        if isinstance(work, torch.ScriptObject):
            torch.distributed.Work.unbox(work).wait()
    for weight, dense in pairs:
        weight.copy_(dense)
    return result
