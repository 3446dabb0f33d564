"""What `enable` patches, so that transformers loads GGUF configs, tokenizers, processors and models through packwise."""

import copy
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

from transformers import (
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    modeling_utils,
)
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils import hub

from packwise import _native
from packwise._gguf import GgufFile
from packwise._integrations import patch
from packwise._integrations.quantizer import PackwiseQuantizer
from packwise._loading import sources, tokenization, vision
from packwise._loading.quantizer import STOCK_CONFIG, PackedGgufQuantizer
from packwise._modules.replace import checked_weights

_LOADER_OPTIONS = ("trust_remote_code", "code_revision", "_from_auto", "_from_pipeline", "_commit_hash")

_unpatchers: list[Callable[[], object]] = []


def _with_gguf_file(source: Any, options: dict[str, Any]) -> dict[str, Any]:
    """A model's name may be that of a GGUF file, which then needs no `gguf_file=`."""
    return options | {"gguf_file": str(source)} if sources.names_gguf(source) else options


def _cached_files(stock: Any, path_or_repo_id: Any, filenames: list[str], **options: Any) -> Any:
    """Loaders look beside a model for an adapter, a processor and more. A GGUF file comes with none of them."""
    if not sources.names_gguf(path_or_repo_id):
        return stock(path_or_repo_id, filenames, **options)
    if options.get("_raise_exceptions_for_missing_entries", True):
        raise OSError(f"{path_or_repo_id} is a GGUF file, so it has no {', '.join(filenames)}")
    return None


def _config_dict(stock: Any, cls: type, source: Any, **given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    options = _with_gguf_file(source, given)
    if not options.get("gguf_file"):
        return stock(cls, source, **options)
    file = GgufFile(sources.resolve(source, options["gguf_file"], options))
    if file.description is not None:
        unused = {key: value for key, value in given.items() if key not in sources.HUB_OPTIONS + _LOADER_OPTIONS}
        return file.description["config"], unused
    try:
        config, unused = stock(cls, file.path if sources.names_gguf(source) else source, **options)
    except ValueError as error:
        raise ValueError(
            f"transformers cannot read this {file.architecture!r} file ({error}), and packwise describes only "
            f"{', '.join(_native.architectures())}. With the original model's config=, it may load by tensor names."
        ) from error
    return config | {STOCK_CONFIG: True}, unused


def _with_projector(source: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The options with which a multimodal class loads a file: its config, which says where the projector is."""
    config = options.get("config")
    if not options.get("gguf_file") or hasattr(config, vision.PROJECTOR_PATH):
        return options
    file = GgufFile(sources.resolve(source, options["gguf_file"], options))
    if file.description is None:
        return options
    projector = vision.find_projector(source, options, file)
    options = {name: value for name, value in options.items() if name != "mmproj_file"}
    if vision.has_tower(config):
        config = copy.deepcopy(config)
    else:
        # A pipeline has read the language model's config already.
        config = vision.config(file, projector, config if isinstance(config, PreTrainedConfig) else None)
        config.name_or_path = str(source)
        for name in [name for name in options if name != "dtype" and name in vars(config)]:
            setattr(config, name, options.pop(name))
    setattr(config, vision.PROJECTOR_PATH, projector.path)
    return options | {"config": config}


def _multimodal_model(stock: Any, cls: type, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
    source = pretrained_model_name_or_path
    return stock(cls, source, *args, **_with_projector(source, _with_gguf_file(source, options)))


def _processor(stock: Any, cls: type, pretrained_model_name_or_path: Any, **given: Any) -> Any:
    """A model that cannot see has a tokenizer for its processor, as it has in transformers."""
    source = pretrained_model_name_or_path
    options = _with_gguf_file(source, given)
    if not options.get("gguf_file"):
        return stock(cls, source, **given)
    file = GgufFile(sources.resolve(source, options["gguf_file"], options))
    try:
        projector = vision.find_projector(source, options, file)
    except vision.NoProjectorError:
        return stock(cls, source, **given)
    not_settings = (*sources.HUB_OPTIONS, *_LOADER_OPTIONS, "gguf_file", "mmproj_file", "config", "quantization_config")
    settings = {name: value for name, value in options.items() if name not in not_settings}
    return vision.processor(file, projector, str(source), settings)


def _model(stock: Any, cls: type, pretrained_model_name_or_path: Any = None, *args: Any, **options: Any) -> Any:
    source = pretrained_model_name_or_path
    options = _with_gguf_file(source, options)
    if vision.has_tower(getattr(cls, "config_class", None)):
        options = _with_projector(source, options)
    result = stock(cls, source, *args, **options)
    model = result[0] if isinstance(result, tuple) else result
    if options.get("gguf_file") and (origin := getattr(model, "_packwise_origin", None)):
        model._packwise_name = sources.full_name(source, options["gguf_file"], origin[0], options.get("subfolder"))
        # Libraries load a tokenizer or a second copy by this name. With uint8 weights it stays as the caller gave it.
        if PackwiseQuantizer.weights == "float":
            model.name_or_path = model.config.name_or_path = model._packwise_name
    return result


def _checkpoint_files(stock: Any, **options: Any) -> Any:
    if not options["gguf_file"]:
        return stock(**options)
    source = options["pretrained_model_name_or_path"]
    return [sources.resolve(source, options["gguf_file"], options["download_kwargs"])], None


def _conversions(stock: Any, *args: Any, **options: Any) -> Any:
    """Our state needs no renaming, and building transformers' table of renamings takes longer than loading does."""
    is_ours = any(isinstance(argument, PackedGgufQuantizer) for argument in (*args, *options.values()))
    return [] if is_ours else stock(*args, **options)


def _tokenizer(stock: Any, cls: type, pretrained_model_name_or_path: Any, *inputs: Any, **options: Any) -> Any:
    source = pretrained_model_name_or_path
    options = _with_gguf_file(source, options)
    if not options.get("gguf_file"):
        return stock(cls, source, *inputs, **options)
    file = GgufFile(sources.resolve(source, options["gguf_file"], options))
    not_settings = (
        *sources.HUB_OPTIONS,
        *_LOADER_OPTIONS,
        "gguf_file",
        "mmproj_file",
        "config",
        "use_fast",
        "quantization_config",
    )
    settings = {key: value for key, value in options.items() if key not in not_settings}
    try:
        return tokenization.tokenizer(file, **{"name_or_path": str(source)} | settings)
    except ValueError as error:
        if file.description is not None:
            raise
        warnings.warn(f"{error}. transformers' own reader takes the tokenizer.", stacklevel=2)
        if sources.names_gguf(source):
            source, options["gguf_file"] = os.path.split(file.path)
        return stock(cls, source, *inputs, **options)


def is_installed() -> bool:
    return bool(_unpatchers)


def install(exact: bool, weights: str) -> None:
    PackwiseQuantizer.weights, PackwiseQuantizer.exact = checked_weights(weights), exact
    if not _unpatchers:
        _unpatchers.append(functools.partial(AUTO_QUANTIZER_MAPPING.update, gguf=AUTO_QUANTIZER_MAPPING["gguf"]))
        AUTO_QUANTIZER_MAPPING["gguf"] = PackedGgufQuantizer
        _unpatchers.append(patch(hub, "cached_files", _cached_files))
        _unpatchers.append(patch(PreTrainedConfig, "_get_config_dict", _config_dict))
        _unpatchers.append(patch(PreTrainedModel, "from_pretrained", _model))
        _unpatchers.append(patch(modeling_utils, "_get_resolved_checkpoint_files", _checkpoint_files))
        _unpatchers.append(patch(modeling_utils, "get_model_conversion_mapping", _conversions))
        _unpatchers.append(patch(AutoTokenizer, "from_pretrained", _tokenizer))
        _unpatchers.append(patch(AutoProcessor, "from_pretrained", _processor))
        for auto_class in (AutoModelForImageTextToText, AutoModelForMultimodalLM):
            _unpatchers.append(patch(auto_class, "from_pretrained", _multimodal_model))


def uninstall() -> None:
    PackwiseQuantizer.weights, PackwiseQuantizer.exact = "uint8", False
    while _unpatchers:
        _unpatchers.pop()()
