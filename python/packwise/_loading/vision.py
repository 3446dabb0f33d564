"""A language model's file and its projector (mmproj) as one multimodal model, with its config and its processor."""

import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from transformers.utils import is_torchvision_available

from packwise import _native
from packwise._gguf import GgufFile
from packwise._loading import sources, tokenization
from packwise._loading.links import TensorLink

# The attribute of a config that takes the projector's path to the quantizer.
PROJECTOR_PATH = "_packwise_projector"


class NoProjectorError(ValueError):
    pass


@dataclass
class _Family:
    processor: str
    image_processor: str
    # The settings of the config that are ids, each with its token. The first is the image token.
    config_ids: dict[str, str]
    # The attributes by which the processor asks its tokenizer for tokens.
    named_tokens: dict[str, str] = field(default_factory=dict)
    video_processor: str | None = None
    feature_extractor: str | None = None
    # The text model's type, where it is not that of the language model by itself.
    text_type: str | None = None
    language_model: str = "language_model"


def _qwen(model_type: str) -> _Family:
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{setting}_token_id": f"<|{token}|>" for setting, token in names.items()}
    return _Family(
        "Qwen3VLProcessor",
        "Qwen2VLImageProcessor",
        ids,
        video_processor="Qwen3VLVideoProcessor",
        text_type=f"{model_type}_text",
    )


def _gemma4(model_type: str, name: str) -> _Family:
    tokens = {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>", "video": "<|video|>", "audio": "<|audio|>"}
    return _Family(
        f"{name}Processor",
        f"{name}ImageProcessor",
        {f"{role}_token_id": token for role, token in tokens.items()},
        {f"{role}_token": token for role, token in (tokens | {"boa": "<|audio>", "eoa": "<audio|>"}).items()},
        video_processor=f"{name}VideoProcessor",
        feature_extractor=f"{name}AudioFeatureExtractor",
        text_type=f"{model_type}_text",
    )


_GEMMA3_TOKENS = {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"}
_PIXTRAL = _Family("PixtralProcessor", "PixtralImageProcessor", {"image_token_index": "[IMG]"})
_FAMILIES = {
    **{name: _qwen(name) for name in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")},
    "gemma3": _Family(
        "Gemma3Processor",
        "Gemma3ImageProcessor",
        {f"{role}_token_index": token for role, token in _GEMMA3_TOKENS.items()},
        {f"{role}_token": token for role, token in _GEMMA3_TOKENS.items()},
    ),
    "gemma4": _gemma4("gemma4", "Gemma4"),
    "gemma4_unified": _gemma4("gemma4_unified", "Gemma4Unified"),
    "idefics3": _Family(
        "Idefics3Processor", "Idefics3ImageProcessor", {"image_token_id": "<image>"}, language_model="text_model"
    ),
    "lfm2_vl": _Family("Lfm2VlProcessor", "Lfm2VlImageProcessor", {"image_token_id": "<image>"}),
    "mistral3": _PIXTRAL,
    "llava": _PIXTRAL,
}


def has_tower(config_class: Any) -> bool:
    return "vision_config" in (getattr(config_class, "sub_configs", None) or ())


def find_projector(source: Any, options: dict[str, Any], model: GgufFile) -> GgufFile:
    """The file that `mmproj_file` names, or the model's own if it bundles a tower, or the projector beside it."""
    place, name = sources.split(source, options["gguf_file"])
    if given := options.get("mmproj_file"):
        path = sources.resolve(place, given, options)
    elif model.header.bundles_tower():
        path = model.path
    elif model.header.may_have_projector() and (
        found := _native.projector_file(_files(place, name, options), Path(name).as_posix())
    ):
        path = sources.resolve(place, found, options)
    else:
        raise NoProjectorError(
            f"{model.path} cannot see images without its projector. Put its mmproj file beside it, or name that with "
            "mmproj_file=. For text alone, use AutoModelForCausalLM and AutoTokenizer"
        )
    return GgufFile(path, language_model=model)


def _files(place: str, name: str, options: dict[str, Any]) -> list[str]:
    """The files of a folder or a repository that lie beside the file `name`, or above it."""
    subfolder = options.get("subfolder") or ""
    if os.path.isdir(place):
        root = Path(place, subfolder)
    else:
        hub = {key: options[key] for key in ("revision", "token") if options.get(key)}
        if not (options.get("local_files_only") or huggingface_hub.is_offline_mode()):
            prefix = f"{subfolder.rstrip('/')}/" if subfolder else ""
            try:
                listed = huggingface_hub.list_repo_files(place, **hub)
                return [file.removeprefix(prefix) for file in listed if file.startswith(prefix)]
            # Its versions use different HTTP libraries, and pass their errors on.
            except Exception as error:  # noqa: BLE001
                warnings.warn(f"Cannot list {place} ({error}), so only a cached projector can be found", stacklevel=2)
        root = Path(sources.resolve(place, name, options)).parents[len(Path(name).parts) - 1]
    return [(folder / file.name).as_posix() for folder in Path(name).parents for file in (root / folder).iterdir()]


def config(model: GgufFile, projector: GgufFile, text_config: Any = None) -> Any:
    """The config of the multimodal class. `text_config` takes the place of the file's."""
    assert model.description is not None
    assert projector.description is not None
    settings = dict(projector.description["config"])
    family = _FAMILIES[settings["model_type"]]
    del settings["image_processor"]
    text = (model.description["config"] if text_config is None else text_config.to_dict()) | {"architectures": None}
    text |= settings.get("text_config", {}) | {"model_type": family.text_type or text["model_type"]}
    if family.text_type and family.text_type.startswith("gemma4") and text.get("pad_token_id") is None:
        # Per-layer embeddings take an image's tokens for padding.
        text["pad_token_id"] = 0

    ids = {name: model.header.token_id(token) for name, token in family.config_ids.items()}
    name, token = next(iter(family.config_ids.items()))
    if ids[name] is None and settings["model_type"] == "gemma3":
        # Some files' vocabulary ends before this token. The tokenizer adds it, and the model never looks it up.
        ids[name] = text["vocab_size"]
    if ids[name] is None:
        raise ValueError(f"{projector.path} is for another model: the vocabulary of {model.path} has no {token}")
    settings |= {name: id for name, id in ids.items() if id is not None}
    settings |= {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
    if settings["model_type"] == "idefics3":
        settings["pad_token_id"] = text.get("pad_token_id")
    return transformers.AutoConfig.for_model(**settings)


def links(file: GgufFile, projector: GgufFile) -> list[TensorLink]:
    """The links of both files, with the names that their parameters have in the multimodal class."""
    assert file.description is not None
    assert projector.description is not None
    inner = _FAMILIES[projector.description["config"]["model_type"]].language_model
    text_links = [TensorLink(**link) for link in file.description["links"]]
    for link in text_links:
        if link.parameter.startswith("model."):
            link.parameter = f"model.{inner}.{link.parameter.removeprefix('model.')}"
    return text_links + [TensorLink(**link) for link in projector.description["links"]]


def processor(model: GgufFile, projector: GgufFile, name_or_path: str, options: dict[str, Any]) -> Any:
    """`options` change settings of the image processor, or else of the tokenizer."""
    assert projector.description is not None
    settings = projector.description["config"]
    family, vision, image_settings = (
        _FAMILIES[settings["model_type"]],
        settings["vision_config"],
        settings["image_processor"],
    )
    use_pil = options.pop("backend", None) == "pil" or options.pop("use_fast", None) is False
    has_pil = hasattr(transformers, f"{family.image_processor}Pil")
    suffix = "Pil" if has_pil and (use_pil or not is_torchvision_available()) else ""
    image_class = getattr(transformers, family.image_processor + suffix)
    changed = {name: options.pop(name) for name in list(options) if name in image_class.valid_kwargs.__annotations__}
    chat_template = options.pop("chat_template", None)
    tokenizer = tokenization.tokenizer(model, name_or_path=name_or_path, **family.named_tokens | options)

    parts = {"image_processor": image_class(**image_settings | changed), "tokenizer": tokenizer}
    if family.video_processor:
        # A video's frames have sizes of their own.
        shared = {name: value for name, value in image_settings.items() if name not in ("size", "max_soft_tokens")}
        parts["video_processor"] = getattr(transformers, family.video_processor)(**shared)
    if family.feature_extractor:
        parts["feature_extractor"] = getattr(transformers, family.feature_extractor)()
    if settings["model_type"] == "idefics3":
        parts["image_seq_len"] = (vision["image_size"] // vision["patch_size"] // settings["scale_factor"]) ** 2
    elif settings["model_type"] == "gemma3":
        parts["image_seq_length"] = settings["mm_tokens_per_image"]
    elif family is _PIXTRAL:
        parts |= {"patch_size": vision["patch_size"], "spatial_merge_size": settings.get("spatial_merge_size", 1)}
    return getattr(transformers, family.processor)(**parts, chat_template=chat_template or tokenizer.chat_template)
