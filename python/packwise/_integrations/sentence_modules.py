"""The modules and settings of sentence-transformers that a GGUF file describes."""

import json
import re
from typing import Any

import torch
from torch import nn

from packwise._gguf import GgufFile
from packwise._loading.links import TensorLink, dequantize_parameter

try:
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize
except ImportError:  # Before version 5.4.
    from sentence_transformers.models import Dense, Normalize  # type: ignore[no-redef]

_PREFIX = "sentence_transformers."
# The values of GGUF's `pooling_type`.
_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}
_ACTIVATIONS = {None: nn.Identity, "identity": nn.Identity, "tanh": nn.Tanh, "gelu": nn.GELU, "silu": nn.SiLU}


def embedder(model: Any, guessed: list[Any], file: GgufFile) -> list[Any]:
    """The modules of a SentenceTransformer. The file's settings apply where the caller gave none."""
    mode = _POOLING.get(file.header.get(f"{file.architecture}.pooling_type"))
    _restore_prompts(model, file)
    if len(guessed) != 2 or mode is None:
        return guessed
    transformer, pooling = guessed
    _take_plain_text(transformer)
    if model.truncate_dim is None:
        model.truncate_dim = file.header.get(f"{_PREFIX}truncate_dim")
    include_prompt = file.flag(f"{_PREFIX}include_prompt", True)
    pooling = type(pooling)(transformer.get_embedding_dimension(), mode, include_prompt=include_prompt)
    normalize = [Normalize()] if file.flag(f"{file.architecture}.normalize_embeddings", False) else []
    return [transformer, pooling, *_dense_modules(file), *normalize]


def reranker(model: Any, guessed: list[Any], file: GgufFile) -> list[Any]:
    """The same for a CrossEncoder."""
    if "cls.output.weight" not in file.tensors:
        return guessed
    [transformer] = guessed
    if template := file.header.get("tokenizer.chat_template.rerank"):
        # The default prompt is part of the template.
        transformer.tokenizer.chat_template = _as_jinja(template)
        transformer.modality_config["message"] = transformer.modality_config["text"] | {"format": "flat"}
        transformer.input_formatter.message_format = "flat"
        transformer.input_formatter.supported_modalities = list(transformer.modality_config)
    else:
        _restore_prompts(model, file)
        _take_plain_text(transformer)
    if model.activation_fn is None and not file.flag(f"{_PREFIX}sigmoid", True):
        model.activation_fn = nn.Identity()
    if list(transformer.auto_model.config.id2label.values()) != ["yes", "no"]:
        return guessed
    weight = torch.tensor([[1.0, -1.0]])
    return [transformer, Dense(2, 1, False, nn.Identity(), init_weight=weight, module_input_name="scores")]


def _restore_prompts(model: Any, file: GgufFile) -> None:
    for key in file.header.keys():  # noqa: SIM118 (it is no dict)
        if key.startswith(f"{_PREFIX}prompts.") and model.prompts.get(name := key.split(".", 2)[2]) is None:
            model.prompts[name] = file.header.get(key)
    if model.default_prompt_name is None:
        model.default_prompt_name = file.header.get(f"{_PREFIX}default_prompt_name")


def _take_plain_text(transformer: Any) -> None:
    """The library would put each text through the chat template that the model inherited from its base."""
    if getattr(transformer, "modality_config", {}).pop("message", None):
        transformer.input_formatter.supported_modalities = list(transformer.modality_config)


def _dense_modules(file: GgufFile) -> list[Any]:
    parameters: dict[str, dict[str, torch.Tensor]] = {}
    for link in (TensorLink(**link) for link in (file.description or {}).get("links", [])):
        module, _, name = link.tensor.partition(".")
        if module.startswith("dense_"):
            parameters.setdefault(module, {})[f"init_{name}"] = dequantize_parameter(file, [link])
    modules = []
    for module, values in parameters.items():
        activation = _ACTIVATIONS[file.header.get(f"{file.architecture}.{module}_activation")]()
        outputs, inputs = values["init_weight"].shape
        modules.append(Dense(inputs, outputs, "init_bias" in values, activation, **values))
    return modules


def _as_jinja(template: str) -> str:
    """llama.cpp's template for a pair, as a chat template for messages with the roles `query` and `document`."""
    texts = {
        f"{{{role}}}": f"messages | selectattr('role', 'eq', '{role}') | map(attribute='content') | first"
        for role in ("query", "document")
    }
    parts = re.split(r"(\{query\}|\{document\})", template)
    refusal = "raise_exception('this file has its instruction in its template, and takes no prompt')"
    pieces = [texts.get(part) or json.dumps(part, ensure_ascii=False) for part in parts]
    return "".join("{{ " + piece + " }}" for piece in [f"{refusal} if messages[0].role == 'system' else ''", *pieces])
