"""Puts a GGUF file's tensors into a transformers model, as packed modules or as dense parameters."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packwise._gguf import GgufFile
from packwise._messages import format_names
from packwise._modules import PackedEmbedding
from packwise._modules.base import frozen
from packwise._modules.matrix import PackedMatrix
from packwise._modules.replace import to_packed_module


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


def _linked_matrix(file: GgufFile, links: list[TensorLink]) -> PackedMatrix:
    """Of two links to one parameter, the gate's comes first."""
    parts = tuple(file.blocks(link.tensor, link.shape) for link in links)
    matrix = PackedMatrix(parts, tuple(file.tensors[link.tensor].kind for link in links))
    if len(links[0].shape) == 3:
        return matrix._replace(interleaved=links[0].transposed and len(links) == 2)
    rows, columns = _index_tensor(links[0].rows), _index_tensor(links[0].columns)
    return matrix._replace(input_order=columns, output_order=None if rows is None else rows.argsort())


def _packed(module: Any, file: GgufFile, parameters: dict[str, list[TensorLink]], exact: bool, prepare: Any) -> Any:
    """The module's packed replacement, or None if it stays dense."""
    names = [name for name, links in parameters.items() if links[0].role in ("matrix", "table")]
    if sorted(names) not in (["weight"], ["down_proj", "gate_up_proj"]):
        return None
    matrices = {name: prepare(_linked_matrix(file, parameters[name])) for name in names}
    if None in matrices.values():
        return None
    # Experts split their biases as they split their weights, so they need them now.
    for name in parameters.keys() & {"gate_up_proj_bias", "down_proj_bias"}:
        setattr(module, name, frozen(dequantize_parameter(file, parameters[name]).to(getattr(module, name).dtype)))
    return to_packed_module(module, matrices, exact)


def load(
    model: Any,
    file: GgufFile,
    links: list[TensorLink],
    exact: bool,
    prepare: Callable[[PackedMatrix], PackedMatrix | None] | None,
) -> dict[str, Tensor]:
    """Give a model on the meta device its packed modules, and return the state for transformers to load into it.

    `prepare` may rearrange each matrix, or give None for one that is to be dense. Without it, all are dense.
    """
    by_module: dict[str, dict[str, list[TensorLink]]] = defaultdict(dict)
    for name, its_links in _links_by_parameter(model, links).items():
        path, _, parameter = name.rpartition(".")
        by_module[path][parameter] = its_links

    state: dict[str, Tensor] = {}
    for path, parameters in by_module.items():
        module, prefix = model.get_submodule(path), f"{path}." if path else ""
        packed = None if prepare is None else _packed(module, file, parameters, exact, prepare)
        if packed is not None:
            model.set_submodule(path, packed)
            state |= {prefix + name: value.detach() for name, value in packed.named_parameters() if not value.is_meta}
            parameters = {name: links for name, links in parameters.items() if name == "bias"}
        for name, its_links in parameters.items():
            state[prefix + name] = dequantize_parameter(file, its_links).to(getattr(module, name).dtype)

    for target, source in model.all_tied_weights_keys.items():
        path, embedding = target.rpartition(".")[0], model.get_submodule(source.rpartition(".")[0])
        if target not in state and isinstance(embedding, PackedEmbedding):
            head = to_packed_module(model.get_submodule(path), embedding.matrices(), exact)
            if head is None:
                raise ValueError(f"{path} cannot share the packed {source}; load with GgufConfig(dequantize=True)")
            model.set_submodule(path, head)
    return state
