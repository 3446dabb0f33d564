"""Puts a file's tensors into a transformers model, by the links of its description."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from packwise._fusion.parts import activation_of
from packwise._gguf import File
from packwise._integrations import hf
from packwise._modules import Activation, PackedEmbedding, PackedExperts, PackedLinear


@dataclass
class Link:
    """A tensor is its parameter, perhaps `transposed`, with these `rows` and `columns` picked and `values` mapped."""

    tensor: str
    shape: list[int]
    parameter: str
    parameter_shape: list[int]
    role: str
    transposed: bool = False
    rows: list[int] | None = None
    columns: list[int] | None = None
    values: str = "same"


def _order(indices: list[int] | None) -> Tensor | None:
    return None if indices is None else torch.from_numpy(np.array(indices, np.int64))


def _some(names: list[str]) -> str:
    return ", ".join(sorted(names)[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")


def expand(file: File, links: list[Link]) -> Tensor:
    """The dense float32 parameter that these links make up."""
    first = links[0]
    shape = first.parameter_shape if len(first.shape) == len(first.parameter_shape) else first.shape
    parameter = None
    for link in links:
        values = file.values(link.tensor, link.shape)
        if link.values != "same":
            values = {"plus_one": lambda x: x - 1, "negative_exp": lambda x: (-x).log()}[link.values](values)
        if not link.transposed and link.rows is None and link.columns is None:
            return values.view(link.parameter_shape)
        parameter = torch.empty(shape, dtype=torch.float32) if parameter is None else parameter
        target = parameter.mT if link.transposed else parameter
        if link.rows is not None:
            target.index_copy_(max(target.ndim - 2, 0), _order(link.rows), values)
        elif link.columns is not None:
            target.index_copy_(-1, _order(link.columns), values)
        else:
            target.copy_(values)
    assert parameter is not None
    return parameter.view(first.parameter_shape)


def _match(model: Any, links: list[Link]) -> dict[str, list[Link]]:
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
        raise ValueError(f"{type(model).__name__}, as configured, has no place for these tensors: {_some(unused)}")

    # A task's head may be new, to be trained; transformers says so itself. Nothing else is left to chance.
    is_bare = model.base_model is model
    needed = [name for name in shapes if is_bare or name.startswith((body, "lm_head."))]
    missing = [name for name in needed if name not in matched and name not in model.all_tied_weights_keys]
    if missing and all("pooler." in name for name in missing):
        # GGUF files leave out BERT's pooler. Only a task's head reads it, and is trained along with it.
        model.base_model.pooler = None if is_bare else model.base_model.pooler
    elif missing:
        raise ValueError(f"the file has no tensors for these parameters of {type(model).__name__}: {_some(missing)}")
    return matched


def is_plain(module: nn.Module, cls: type[nn.Module]) -> bool:
    return isinstance(module, cls) and type(module).forward is cls.forward


def is_table(module: nn.Module) -> bool:
    """Whether a module only looks rows up, and perhaps scales them."""
    return is_plain(module, nn.Embedding) or _scale_of(module) is not None


def _scale_of(module: nn.Module) -> float | None:
    is_scaled = isinstance(module, nn.Embedding) and type(module).__name__.endswith("ScaledWordEmbedding")
    # T5Gemma2's has a second parameter, which takes the place of one row.
    if not is_scaled or len(module._parameters) != 1:
        return None
    scale = getattr(module, "scalar_embed_scale", getattr(module, "embed_scale", None))
    return scale if isinstance(scale, int | float) else None


def packed_like(module: Any, blocks: Tensor, kind: str, exact: bool, link: Link | None = None) -> nn.Module | None:
    """The packed twin of a linear or embedding module, or None for one whose `forward` is not known."""
    if is_plain(module, nn.Linear) or is_plain(module, Conv1D):
        rows, columns = (_order(link.rows), _order(link.columns)) if link else (None, None)
        return PackedLinear(blocks, kind, module.bias, exact, columns, None if rows is None else rows.argsort())
    if is_table(module) and module.max_norm is None:
        return PackedEmbedding(blocks, kind, module.weight.dtype, module.padding_idx, _scale_of(module))
    return None


def _expert_activation(module: Any) -> Activation | None:
    if type(module).__name__ == "GptOssExperts":
        return "clamped_silu", (module.alpha, module.limit)
    return activation_of(getattr(module, "act_fn", None)) if hf.is_usual_experts(module) else None


def _packed_experts(module: Any, file: File, parameters: dict[str, list[Link]], exact: bool) -> nn.Module | None:
    activation = _expert_activation(module)
    if activation is None or {name.removesuffix("_bias") for name in parameters} != {"gate_up_proj", "down_proj"}:
        return None
    stacks, biases = {}, {}
    for parameter, links in parameters.items():
        # Of two links to one parameter, the gate's comes first.
        names = ("gate_proj", "up_proj") if len(links) == 2 else (parameter.removesuffix("_bias"),)
        for name, link in zip(names, links, strict=True):
            if parameter.endswith("_bias"):
                biases[name] = file.values(link.tensor, link.shape).to(module.down_proj.dtype)
            else:
                stacks[name] = (file.blocks(link.tensor, link.shape), file.tensors[link.tensor].kind)
    return PackedExperts(stacks, biases, activation, getattr(module, "act_fn", None), exact)


def _packed(module: nn.Module, file: File, parameters: dict[str, list[Link]], exact: bool) -> nn.Module | None:
    if "down_proj" in parameters:
        return _packed_experts(module, file, parameters, exact)
    link = parameters.get("weight", [None])[0]
    if link is None or link.role not in ("matrix", "table"):
        return None
    return packed_like(module, file.blocks(link.tensor, link.shape), file.tensors[link.tensor].kind, exact, link)


def load(model: Any, file: File, links: list[Link], *, keep_packed: bool, exact: bool) -> dict[str, Tensor]:
    """Give a model on the meta device its packed modules, and return the state for transformers to load into it."""
    by_module: dict[str, dict[str, list[Link]]] = defaultdict(dict)
    for name, its_links in _match(model, links).items():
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
            state[prefix + name] = expand(file, its_links).to(getattr(module, name).dtype)

    for target, source in model.all_tied_weights_keys.items():
        path, table = target.rpartition(".")[0], model.get_submodule(source.rpartition(".")[0])
        if target not in state and isinstance(table, PackedEmbedding):
            head = packed_like(model.get_submodule(path), table.weight, table.kind, exact)
            if head is None:
                raise ValueError(f"{path} cannot share the packed {source}; load with GgufConfig(dequantize=True)")
            model.set_submodule(path, head)
    return state
