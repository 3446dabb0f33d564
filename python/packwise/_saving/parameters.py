"""Finds a model's parameters under peft's wrappers, and their values with its adapters merged in."""

import copy
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from packwise._loading.links import TensorLink
from packwise._modules import PackedEmbedding, PackedExperts, PackedLinear, PackedModule
from packwise._modules.base import holds_blocks
from packwise._modules.matrix import PackedMatrix
from packwise._modules.weight import PackedWeight


def is_peft(value: object, module: str, name: str) -> bool:
    """peft is optional, and nothing is one of its classes unless it has been imported."""
    cls = getattr(sys.modules.get(f"peft.{module}"), name, None)
    return cls is not None and isinstance(value, cls)


def tuners_in(module: Any) -> Iterator[Any]:
    """The layers of peft that wrap a module, from the outside in."""
    while is_peft(module, "tuners.tuners_utils", "BaseTunerLayer"):
        yield module
        module = module.base_layer


class _DetachOnDeepcopy(torch.overrides.TorchFunctionMode):
    """Lets `deepcopy` copy a tensor that was computed from a parameter, as a tied adapter keeps some."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().clone() if function is Tensor.__deepcopy__ else function(*args, **kwargs or {})


@dataclass
class ParameterRef:
    """A parameter: the module that has it as `attribute`, and the peft layers that wrap that module."""

    name: str
    module: Any
    attribute: str
    tuners: list[Any]

    @property
    def tensor(self) -> Tensor:
        """The parameter, or its blocks if it is packed."""
        module, attribute = self.module, self.attribute
        tensor: Any
        if isinstance(module, PackedExperts) and attribute.endswith("_bias"):
            tensor = module.dense_bias(attribute.removesuffix("_bias"))
        else:
            tensor = getattr(module, attribute) if self.matrix is None else self.matrix.parts[0]
        tensor = tensor.dense() if isinstance(tensor, PackedWeight) else tensor
        if tensor.is_meta or type(tensor) not in (Tensor, nn.Parameter):
            raise ValueError(f"{self.name} is offloaded or sharded; gather the model in one process's memory first")
        if self.matrix is None and not tensor.is_floating_point() and tensor.dtype != torch.long:
            raise ValueError(f"{self.name} is {tensor.dtype}, packed by another library; load the model without that")
        return tensor.detach()

    @property
    def matrix(self) -> PackedMatrix | None:
        is_weight = isinstance(self.module, PackedModule) and self.attribute in self.module.weight_names
        return self.module.matrix(self.attribute) if is_weight else None

    def values(self, link: TensorLink, *, merged: bool) -> Tensor:
        """The parameter as a dense model on the CPU would hold it."""
        if merged and self.tuners:
            values = getattr(self._merged(), self.attribute).detach()
        else:
            values = self.tensor.cpu() if self.matrix is None else self.matrix.dequantize().cpu()
        # With uint8 weights, a packed module is a linear one even where the dense module keeps its matrix transposed.
        values = (
            values.T
            if isinstance(self.module, PackedLinear)
            and self.attribute == "weight"
            and link.transposed
            and not link.stacks_heads
            else values
        )
        if list(values.shape) != link.parameter_shape:
            shapes = f"{list(values.shape)}, but the model's config calls for {link.parameter_shape}"
            raise ValueError(f"{self.name} has the shape {shapes}")
        return values

    def _merged(self) -> nn.Module:
        """peft merges a float32 copy of this one module, so every method and variant that it can merge is saved."""
        dense = self._dense_copy()
        with _DetachOnDeepcopy():
            wrapped = copy.deepcopy(self.tuners[0], {id(self.module): dense})
        for tuner in tuners_in(wrapped.to("cpu", torch.float32)):
            try:
                if tuner.disable_adapters and tuner.merged:
                    tuner.unmerge()
                elif not tuner.disable_adapters and not tuner.merged:
                    tuner.merge()
            except NotImplementedError as error:
                raise ValueError(f"peft cannot merge the adapter of {self.name}: {error}") from error
        return dense

    def _dense_copy(self) -> nn.Module:
        module = self.module
        if isinstance(module, PackedEmbedding):
            return nn.Embedding.from_pretrained(module.dequantize())
        if isinstance(module, PackedLinear):
            dense = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
            dense.weight, dense.bias = nn.Parameter(module.dequantize()), copy.deepcopy(module.bias)
            return dense
        dense = copy.deepcopy(module)
        for name, matrix in dense.matrices().items() if isinstance(dense, PackedModule) else ():
            setattr(dense, name, nn.Parameter(matrix.dequantize()))
        return dense


def _active_version(module: Any) -> Any:
    """Of the versions of a module that peft keeps, the one that the model computes with."""
    if is_peft(module, "utils.other", "TrainableTokensWrapper"):
        return module.token_adapter
    if not is_peft(module, "utils.other", "ModulesToSaveWrapper"):
        return module
    active = [name for name in module.active_adapters if name in module.modules_to_save]
    return module.modules_to_save[active[0]] if active and not module.disable_adapters else module.original_module


def _attributes(module: Any) -> list[str]:
    if isinstance(module, PackedExperts):
        biases = [] if module.down_proj_bias is None else [f"{name}_bias" for name in module.weight_names]
        return [*module.weight_names, *biases]
    buffers = {name: value for name, value in module._buffers.items() if name not in module._non_persistent_buffers_set}
    return [name for name, value in (module._parameters | buffers).items() if value is not None]


def _walk(module: Any, prefix: str) -> Iterator[ParameterRef]:
    module = _active_version(module)
    tuners = list(tuners_in(module))
    module = tuners[-1].base_layer if tuners else module
    if tuners and isinstance(module, PackedExperts) and holds_blocks(module.down_proj):
        raise ValueError(f"{prefix[:-1]} has an adapter on uint8 experts; load the model with weights='float'")
    for attribute in _attributes(module):
        yield ParameterRef(prefix + attribute, module, attribute, tuners)
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.")


def adapted_elsewhere(model: nn.Module, export: Any) -> list[str]:
    """The parameters that have an adapter and are no part of what `export` writes."""
    return [ref.name for ref in _walk(model, "") if ref.tuners and export.ignores(ref.name)]


def by_linked_name(model: nn.Module, export: Any) -> dict[str, ParameterRef]:
    """The parameters of the language model, or of the tower, by their names in the tensor links."""
    refs = _walk(model, "")
    return {export.linked_name(ref.name): ref for ref in refs if not export.ignores(ref.name)}
