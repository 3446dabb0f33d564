"""Loads packed models in sentence-transformers. One `gguf_file`, or a file's path, serves for all of a model's parts."""

import os
from typing import Any

from sentence_transformers import CrossEncoder, SentenceTransformer

from packwise._gguf import GgufFile
from packwise._integrations import patch_if_present, sentence_modules
from packwise._loading import patches, sources
from packwise._modules import replace


def _init(stock: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if not patches.is_installed():
        return stock(model, *args, **kwargs)
    source = args[0] if args else kwargs.get("model_name_or_path")
    name = (kwargs.get("model_kwargs") or {}).get("gguf_file")
    if sources.names_gguf(source):
        hub = {key: kwargs.get(key) for key in sources.HUB_OPTIONS} | {"cache_dir": kwargs.get("cache_folder")}
        source, name = os.path.split(os.path.abspath(sources.resolve(source, source, hub)))
        kwargs.pop("model_name_or_path", None)
        args = (source, *args[1:])
    if name:
        tokenizer_key = "tokenizer_kwargs" if "tokenizer_kwargs" in kwargs else "processor_kwargs"
        for key in ("model_kwargs", "config_kwargs", tokenizer_key):
            kwargs[key] = {"gguf_file": name} | (kwargs.get(key) or {})
    return stock(model, *args, **kwargs)


def _load_default_modules(stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Without a `modules.json`, sentence-transformers guesses the modules and settings, which a GGUF file states."""
    modules, options = stock(model, *args, **kwargs)
    if origin := getattr(modules[0].auto_model, "_packwise_origin", None):
        restore = sentence_modules.reranker if isinstance(model, CrossEncoder) else sentence_modules.embedder
        modules = restore(model, modules, GgufFile(origin[0]))
    return modules, options


def _load_modules(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """sentence-transformers casts all its modules to the dtype of the first parameter, so that cannot be uint8."""
    modules, options = stock(*args, **kwargs)
    for module in modules.values() if isinstance(modules, dict) else modules:
        replace.use_float_weights(module)
    return modules, options


for _class in (SentenceTransformer, CrossEncoder):
    patch_if_present(_class, "__init__", _init)
    patch_if_present(_class, "_load_default_modules", _load_default_modules)
for _class in SentenceTransformer.__mro__:
    patch_if_present(_class, "_load_modules", _load_modules)
