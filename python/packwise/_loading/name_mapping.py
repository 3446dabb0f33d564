"""Links for an architecture that packwise does not describe, from the tensor names that gguf-py knows."""

import re
from typing import Any

import gguf
import numpy as np
from torch import nn
from transformers.pytorch_utils import Conv1D

from packwise._gguf import GgufFile
from packwise._loading.links import TensorLink

# What llama.cpp's converter does to these architectures' tensors, which their names do not show.
_PERMUTED_QK = {
    *("arcee", "arctic", "baichuan", "chameleon", "deci", "deepseek", "internlm2"),
    *("llama-embed", "minicpm", "olmo", "xverse"),
}
_NORMS_PLUS_ONE = {"gemma", "gemma-embedding", "nemotron"}
# These rearrange values in other ways as well.
_UNSUPPORTED = re.compile(r"bloom|falcon.*|gptneox|.*mamba.*|.*rwkv.*|.*hybrid")

# Rotary scaling comes from the config.
_ROPE_TENSORS = ("rope_freqs.", "rope_factors_")


def _qk_permutation(rows: int, heads: int) -> list[int]:
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel().tolist()


def _link(model: Any, file: GgufFile, tensor: str, parameter: str, shape: list[int]) -> TensorLink:
    module, found = model.get_submodule(parameter.rpartition(".")[0]), file.tensors[tensor].shape
    link = TensorLink(tensor, shape, parameter, shape, "vector")
    if isinstance(module, Conv1D) and len(shape) == 2:
        link.shape, link.transposed = shape[::-1], True
    if [length for length in found if length != 1] != [length for length in link.shape if length != 1]:
        raise ValueError(f"the file's {tensor} has the shape {found}, but the config gives {parameter} {shape}")
    if len(found) >= 2 and "ffn_gate_inp" not in tensor:
        link.role = "table" if isinstance(module, nn.Embedding) else "matrix"
    config, part = model.config, tensor.split(".")[-2:][0]
    if file.architecture in _PERMUTED_QK and part in ("attn_q", "attn_k"):
        kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        link.rows = _qk_permutation(shape[0], config.num_attention_heads if part == "attn_q" else kv_heads)
    if file.architecture in _NORMS_PLUS_ONE and tensor.endswith("norm.weight"):
        link.values = "plus_one"
    return link


def _expert_links(file: GgufFile, parameter: str, shape: list[int]) -> list[TensorLink]:
    """The stacks behind a `gate_up_proj` or `down_proj` parameter."""
    found = re.search(r"\.(\d+)\..*experts\.(gate_up|down)_proj$", parameter)
    if not found or len(shape) != 3:
        return []
    whole, gate, up = (f"blk.{found[1]}.ffn_{part}_exps.weight" for part in (found[2], "gate", "up"))
    (count, rows, columns), half = shape, shape[1] // 2
    links = [TensorLink(whole, shape, parameter, shape, "matrix")]
    if whole not in file.tensors:
        halves = ((gate, range(half)), (up, range(half, rows)))
        links = [TensorLink(name, [count, half, columns], parameter, shape, "matrix", rows=[*r]) for name, r in halves]
    fit = all(link.tensor in file.tensors and file.tensors[link.tensor].shape == link.shape for link in links)
    return links if fit else []


def links_by_name(model: Any, file: GgufFile) -> list[TensorLink]:
    architectures = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    if file.architecture not in architectures or _UNSUPPORTED.fullmatch(file.architecture):
        raise ValueError(
            f"packwise cannot tell from their names what the tensors of a {file.architecture!r} file are; "
            "leave out config= to try transformers' own loader"
        )
    names = gguf.get_tensor_name_map(architectures[file.architecture], model.config.num_hidden_layers)
    links: list[TensorLink] = []
    taken: set[str] = set()
    for parameter, value in model.state_dict().items():
        spellings = (parameter, f"{model.base_model_prefix}.{parameter}")
        tensors = [names.get_name(spelling, try_suffixes=(".weight", ".bias")) for spelling in spellings]
        tensor = next((tensor for tensor in tensors if tensor in file.tensors and tensor not in taken), None)
        shape = list(value.shape)
        found = _expert_links(file, parameter, shape) or (
            [_link(model, file, tensor, parameter, shape)] if tensor else []
        )
        links += found
        taken.update(link.tensor for link in found)
    idle = _ROPE_TENSORS + (() if model.get_output_embeddings() else ("output.weight",))
    unmatched = [name for name in file.tensors if name not in taken and not name.startswith(idle)]
    if unmatched:
        raise ValueError(f"these tensors match no parameter of {type(model).__name__}: {', '.join(unmatched)}")
    return links
