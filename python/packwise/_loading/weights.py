"""Puts a GGUF file's tensors into a transformers model, as packed modules or as dense parameters."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from packwise._gguf import GgufFile
from packwise._integrations import hf
from packwise._messages import format_names
from packwise._modules import Activation, PackedEmbedding, PackedExperts, PackedLinear
from packwise._modules.activations import activation_of


@dataclass
class TensorLink:
    """How a GGUF tensor is made from a transformers parameter.

    The parameter is `transposed` if need be,
    then `rows` and `columns` index it, and `values` names an elementwise function.
    """

    tensor: str
    shape: list[int]
    parameter: str
    parameter_shape: list[int]
    role: str
    transposed: bool = False
    rows: list[int] | None = None
    columns: list[int] | None = None
    values: str = "same"


def _index_tensor(indices: list[int] | None) -> Tensor | None:
    return None if indices is None else torch.from_numpy(np.array(indices, np.int64))


def dequantize_parameter(file: GgufFile, links: list[TensorLink]) -> Tensor:
    """The dense float32 parameter that these links make up."""
    first = links[0]
    shape = first.parameter_shape if len(first.shape) == len(first.parameter_shape) else first.shape
    parameter = None
    for link in links:
        values = file.dequantize(link.tensor, link.shape)
        if link.values != "same":
            values = {"plus_one": lambda x: x - 1, "negative_exp": lambda x: (-x).log()}[link.values](values)
        if not link.transposed and link.rows is None and link.columns is None:
            return values.view(link.parameter_shape)
        parameter = torch.empty(shape, dtype=torch.float32) if parameter is None else parameter
        target = parameter.mT if link.transposed else parameter
        if link.rows is not None:
            target.index_copy_(max(target.ndim - 2, 0), _index_tensor(link.rows), values)
        elif link.columns is not None:
            target.index_copy_(-1, _index_tensor(link.columns), values)
        else:
            target.copy_(values)
    assert parameter is not None
    return parameter.view(first.parameter_shape)


def _links_by_parameter(model: Any, links: list[TensorLink]) -> dict[str, list[TensorLink]]:
    """The links of each of the model's parameters. The model may have another head than the file, or none."""
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    body = f"{model.base_model_prefix}."
    matched, unused = defaultdict(list), []
    for link in links:
        names = (link.parameter, link.parameter.removeprefix(body), body + link.parameter)
        name = next((name for name in names if name in shapes), None)
        if name is not None and shapes[name] != link.parameter_shape:
            raise ValueError(
                f"the file's {link.tensor} makes a parameter of the shape {link.parameter_shape}, but the config "
                f"gives {name} the shape {shapes[name]}; use the config of this very model"
            )
        if name is not None:
            matched[name].append(link)
        elif link.parameter != "lm_head.weight":
            unused.append(link.tensor)
    if unused:
        raise ValueError(
            f"{type(model).__name__}, as configured, has no place for these tensors: {format_names(sorted(unused))}"
        )

    # A task's head may be new, to be trained; transformers warns of that. No other parameter may stay random.
    is_bare = model.base_model is model
    needed = [name for name in shapes if is_bare or name.startswith((body, "lm_head."))]
    missing = [name for name in needed if name not in matched and name not in model.all_tied_weights_keys]
    if missing and all("pooler." in name for name in missing):
        # GGUF files leave out BERT's pooler. Only a task's head reads it, and is trained along with it.
        model.base_model.pooler = None if is_bare else model.base_model.pooler
    elif missing:
        raise ValueError(
            f"the file has no tensors for these parameters of {type(model).__name__}: {format_names(sorted(missing))}"
        )
    return matched


def is_plain(module: nn.Module, cls: type[nn.Module]) -> bool:
    return isinstance(module, cls) and type(module).forward is cls.forward


def is_embedding(module: nn.Module) -> bool:
    """Whether a module only looks rows up, and perhaps scales them."""
    return is_plain(module, nn.Embedding) or _embed_scale(module) is not None


def _embed_scale(module: nn.Module) -> float | None:
    is_scaled = isinstance(module, nn.Embedding) and type(module).__name__.endswith("ScaledWordEmbedding")
    # T5Gemma2's has a second parameter, which takes the place of one row.
    if not is_scaled or len(module._parameters) != 1:
        return None
    scale = getattr(module, "scalar_embed_scale", getattr(module, "embed_scale", None))
    return scale if isinstance(scale, int | float) else None


def to_packed_module(
    module: Any, blocks: Tensor, kind: str, exact: bool, link: TensorLink | None = None
) -> nn.Module | None:
    """The packed replacement for a linear or embedding module, or None for one whose `forward` is not known."""
    if is_plain(module, nn.Linear) or is_plain(module, Conv1D):
        rows, columns = (_index_tensor(link.rows), _index_tensor(link.columns)) if link else (None, None)
        return PackedLinear(blocks, kind, module.bias, exact, columns, None if rows is None else rows.argsort())
    if is_embedding(module) and module.max_norm is None:
        return PackedEmbedding(blocks, kind, module.weight.dtype, module.padding_idx, _embed_scale(module))
    return None


def _expert_activation(module: Any) -> Activation | None:
    if type(module).__name__ == "GptOssExperts":
        return "clamped_silu", (module.alpha, module.limit)
    return activation_of(getattr(module, "act_fn", None)) if hf.is_standard_experts(module) else None


def _packed_experts(
    module: Any, file: GgufFile, parameters: dict[str, list[TensorLink]], exact: bool
) -> nn.Module | None:
    activation = _expert_activation(module)
    if activation is None or {name.removesuffix("_bias") for name in parameters} != {"gate_up_proj", "down_proj"}:
        return None
    stacks, biases = {}, {}
    for parameter, links in parameters.items():
        # Of two links to one parameter, the gate's comes first.
        names = ("gate_proj", "up_proj") if len(links) == 2 else (parameter.removesuffix("_bias"),)
        for name, link in zip(names, links, strict=True):
            if parameter.endswith("_bias"):
                biases[name] = file.dequantize(link.tensor, link.shape).to(module.down_proj.dtype)
            else:
                stacks[name] = (file.blocks(link.tensor, link.shape), file.tensors[link.tensor].kind)
    return PackedExperts(stacks, biases, activation, getattr(module, "act_fn", None), exact)


def _packed(
    module: nn.Module, file: GgufFile, parameters: dict[str, list[TensorLink]], exact: bool
) -> nn.Module | None:
    if "down_proj" in parameters:
        return _packed_experts(module, file, parameters, exact)
    link = parameters.get("weight", [None])[0]
    if link is None or link.role not in ("matrix", "table"):
        return None
    return to_packed_module(module, file.blocks(link.tensor, link.shape), file.tensors[link.tensor].kind, exact, link)


def load(model: Any, file: GgufFile, links: list[TensorLink], *, keep_packed: bool, exact: bool) -> dict[str, Tensor]:
    """Give a model on the meta device its packed modules, and return the state for transformers to load into it."""
    by_module: dict[str, dict[str, list[TensorLink]]] = defaultdict(dict)
    for name, its_links in _links_by_parameter(model, links).items():
        path, _, parameter = name.rpartition(".")
        by_module[path][parameter] = its_links

    state: dict[str, Tensor] = {}
    for path, parameters in by_module.items():
        module, prefix = model.get_submodule(path), f"{path}." if path else ""
        packed = _packed(module, file, parameters, exact) if keep_packed else None
        if packed is not None:
            model.set_submodule(path, packed)
            placed = {name: value for name, value in packed.state_dict().items() if not value.is_meta}
            state |= {prefix + name: value for name, value in placed.items()}
            parameters = {name: links for name, links in parameters.items() if name == "bias"}
        for name, its_links in parameters.items():
            state[prefix + name] = dequantize_parameter(file, its_links).to(getattr(module, name).dtype)

    for target, source in model.all_tied_weights_keys.items():
        path, table = target.rpartition(".")[0], model.get_submodule(source.rpartition(".")[0])
        if target not in state and isinstance(table, PackedEmbedding):
            head = to_packed_module(model.get_submodule(path), table.weight, table.kind, exact)
            if head is None:
                raise ValueError(f"{path} cannot share the packed {source}; load with GgufConfig(dequantize=True)")
            model.set_submodule(path, head)
    return state
