"""Puts a GGUF file's tensors into a transformers model, as packed modules or as dense parameters."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from packwise._gguf import POOLED_HEAD, GgufFile
from packwise._loading.links import TensorLink, dequantize_parameter, packed_parameter
from packwise._messages import format_names
from packwise._modules import PackedEmbedding
from packwise._modules.base import frozen
from packwise._modules.matrix import PackedMatrix
from packwise._modules.replace import to_packed_module


def _links_by_parameter(
    model: Any, links: list[TensorLink], constants: dict[str, Tensor]
) -> dict[str, list[TensorLink]]:
    """The links of each of the model's parameters. The model may have another head than the file, or none."""
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items() if name not in constants}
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
        elif link.parameter != "lm_head.weight" and not link.tensor.startswith(POOLED_HEAD):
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


def _constants(model: Any, file: GgufFile) -> dict[str, Tensor]:
    """The buffers that the file holds as keys."""
    prefix = f"{model.base_model_prefix}." if model.base_model is model else ""
    constants = file.description["constants"] if file.description else []
    return {each["parameter"].removeprefix(prefix): torch.tensor(each["values"], device="cpu") for each in constants}


def _packed(module: Any, file: GgufFile, parameters: dict[str, list[TensorLink]], exact: bool, prepare: Any) -> Any:
    """The module's packed replacement, or None if it stays dense."""
    names = [name for name, links in parameters.items() if links[0].role in ("matrix", "table")]
    if sorted(names) not in (["weight"], ["down_proj", "gate_up_proj"], ["down_proj", "up_proj"]):
        return None
    # Latent attention's `kv_b_proj` is partly transposed in a file, where its blocks lie along the other axis.
    if parameters[names[0]][0].stacks_heads:
        return None
    matrices: dict[str, Any] = {name: packed_parameter(file, parameters[name]) for name in names}
    if None in matrices.values():
        warnings.warn(
            "This file splits some parameters into tensors of different types, scales or foldings. Those are loaded "
            "dense, which takes more memory.",
            stacklevel=1,
        )
        return None
    matrices = {name: prepare(matrix) for name, matrix in matrices.items()}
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
    state = _constants(model, file)
    by_module: dict[str, dict[str, list[TensorLink]]] = defaultdict(dict)
    for name, its_links in _links_by_parameter(model, links, state).items():
        path, _, parameter = name.rpartition(".")
        by_module[path][parameter] = its_links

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
