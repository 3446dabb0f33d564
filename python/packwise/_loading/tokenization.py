"""A file's tokenizer and generation settings, in transformers' terms."""

import contextlib
import warnings
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast

from packwise._gguf import GgufFile

_TEMPLATE = "tokenizer.chat_template"
_SPECIAL_KEYS = {"unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}  # GGUF's spelling
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def tokenizer(file: GgufFile, **options: Any) -> PreTrainedTokenizerFast:
    """It gives the same ids as `packwise tokenize`."""
    header, vocabulary = file.header, file.header.vocabulary()
    if vocabulary["warning"]:
        warnings.warn(vocabulary["warning"], stacklevel=3)
    backend = tokenizers.Tokenizer.from_str(vocabulary["json"])
    ids = {name: header.get(f"tokenizer.ggml.{key}_token_id") for name, key in _SPECIAL_KEYS.items()}
    ids |= {"bos": vocabulary["bos"], "eos": vocabulary["eos"]}
    if header.get("tokenizer.ggml.model") == "bert":
        ids["cls"] = ids["bos"]
        # BERT tells the two texts of a pair apart by their type ids.
        options = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]} | options
    valid = {name: id for name, id in ids.items() if isinstance(id, int) and 0 <= id < backend.get_vocab_size()}
    settings: dict[str, Any] = {f"{name}_token": backend.id_to_token(id) for name, id in valid.items()}
    keys = [key for key in header.keys() if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")]  # noqa: SIM118
    templates = {key[len(_TEMPLATE) + 1 :] or "default": header.get(key) for key in keys}
    settings["chat_template"] = templates if len(templates) > 1 else templates.get("default")
    settings["model_max_length"] = header.get(f"{file.architecture}.context_length")
    settings = {name: value for name, value in settings.items() if value is not None}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings | options)


def generation_settings(file: GgufFile) -> dict[str, Any]:
    """The tokens that end a turn, and the sampling that the model's makers recommend, if the file says."""
    settings = {name: file.header.get(f"general.sampling.{key}") for name, key in _SAMPLING_KEYS.items()}
    settings = {name: value for name, value in settings.items() if value is not None}
    settings = settings | {"do_sample": True} if settings.get("temperature") else {}
    # A model whose tokenizer cannot be read still runs on ids.
    with contextlib.suppress(ValueError):
        if ends := file.header.end_ids():
            settings["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    return settings
