"""A file's tokenizer and generation settings, in transformers' terms."""

import contextlib
import math
import warnings
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast

from packwise._gguf import GgufFile

_TEMPLATE = "tokenizer.chat_template"
_SPECIAL_KEYS = {"unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}  # GGUF's spelling
_SAMPLING = "general.sampling."
# For each key: its setting in transformers, and the range that the binary accepts too.
_SAMPLING_KEYS = {
    "temp": ("temperature", 0, 100),
    "top_k": ("top_k", -(2**63), 2**64),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "penalty_repeat": ("repetition_penalty", 0.01, 100),
}
_STEPS = ["penalties", "temperature", "top_k", "top_p", "min_p"]
# These steps and keys of llama.cpp do nothing until another setting turns them on.
_IDLE = ("dry", "top_n_sigma", "typ_p", "xtc", "xtc_threshold", "mirostat_tau", "mirostat_eta")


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
    # llama.cpp's template for a reranker's pairs is not Jinja.
    templates.pop("rerank", None)
    if default := header.chat_template():
        templates["default"] = default
    settings["chat_template"] = templates if len(templates) > 1 else templates.get("default")
    context = header.get(f"{file.architecture}.context_length")
    settings["model_max_length"] = header.get("sentence_transformers.max_seq_length") or context
    settings["truncation_side"] = "left" if file.flag("sentence_transformers.truncate_left", False) else None
    settings = {name: value for name, value in settings.items() if value is not None}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings | options)


def generation_settings(file: GgufFile, warn: bool = True) -> dict[str, Any]:
    """The tokens that end a turn or are never sampled, and the sampling that the model's makers recommend."""
    settings, problems = _sampling(file)
    for problem in problems if warn else []:
        warnings.warn(f"{problem}; to make up for it, change the model's generation_config", stacklevel=2)
    if suppressed := [id for id in file.header.integers("tokenizer.ggml.suppress_tokens") or [] if id >= 0]:
        settings["suppress_tokens"] = suppressed
    # A model whose tokenizer cannot be read still runs on ids.
    with contextlib.suppress(ValueError):
        if ends := file.header.end_ids():
            settings["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    return settings


def _number(value: Any) -> float:
    """A float32 as the decimal that was meant, or NaN for what is not a number."""
    try:
        return float(f"{value:.7g}" if isinstance(value, float) else value)
    except (TypeError, ValueError):
        return math.nan


def _sampling(file: GgufFile) -> tuple[dict[str, Any], list[str]]:
    """The settings that the `general.sampling.*` keys give, and a sentence for each key that is not applied."""
    keys = [key for key in file.header.keys() if key.startswith(_SAMPLING)]  # noqa: SIM118
    values = {key.removeprefix(_SAMPLING): file.header.get(key) for key in keys}
    settings: dict[str, Any] = {}
    problems = {}
    for key, value in values.items():
        if key in _SAMPLING_KEYS:
            name, low, high = _SAMPLING_KEYS[key]
            if low <= (number := _number(value)) <= high:
                settings[name] = max(int(number), 0) if name == "top_k" else number
            else:
                problems[key] = "it is not a number" if math.isnan(number) else f"{name} must be from {low} to {high}"
        elif key == "sequence":
            if [step for step in str(value).split(";") if step not in _IDLE] != _STEPS:
                problems[key] = f"the order of the steps is always {';'.join(_STEPS)}"
        elif key == "penalty_last_n":
            if _number(value) > 0 and _number(values.get("penalty_repeat", 1)) != 1:
                problems[key] = "transformers applies the repetition penalty to the whole sequence"
        elif key not in _IDLE and _number(value) != 0:
            problems[key] = "transformers does not implement it"
    if _number(values.get("penalty_last_n")) == 0:
        settings.pop("repetition_penalty", None)
    if settings.get("temperature") == 0:
        # transformers objects to the settings of sampling beside greedy decoding.
        settings = {name: value for name, value in settings.items() if name == "repetition_penalty"}
        settings["do_sample"] = False
    elif settings.keys() - {"repetition_penalty"}:
        settings["do_sample"] = True
    described = [
        f"the file's {_SAMPLING}{key} = {values[key]!r} is not applied: {why}" for key, why in problems.items()
    ]
    return settings, described
