"""Saves a transformers model as a GGUF file, or its LoRA layers as an adapter GGUF."""

import copy
import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel

from packwise import _compat, _native
from packwise._gguf import POOLED_HEAD, GgufFile
from packwise._loading.links import TensorLink
from packwise._messages import format_names
from packwise._saving import lora, parameters, projector, retention, tensors, tokenizer_metadata

__getattr__ = _compat.stored_names(__name__)

# These follow the tokenizer, or the class that the model was loaded as.
_NOT_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "architectures", "model_type")


@dataclass
class SaveReport:
    """The type of each tensor that was written anew, and the names of those that were copied from the model's file."""

    written: dict[str, str]
    copied: list[str]
    retained: float | None = None
    """With a `kind`, the share of the change to the matrices that the file holds."""

    def __str__(self) -> str:
        kinds = [*self.written.values()]
        counts = ", ".join(f"{kinds.count(kind)} as {kind}" for kind in sorted(set(kinds))) or "none"
        survival = "" if self.retained is None else f" {self.retained:.0%} of the change survived."
        return f"Copied {len(self.copied)} tensors and wrote {counts}.{survival}"


def _transformers_model(model: Any) -> Any:
    """What is left without the wrappers of torch.compile, of distributed training and of peft."""
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    if parameters.is_peft(model, "peft_model", "PeftModel"):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError(f"GGUF cannot hold the learned prompt of {model.peft_type}; call save_pretrained")
        model = extract_model_from_parallel(model.get_base_model(), keep_torch_compile=False)
    if not hasattr(getattr(model, "config", None), "model_type"):
        raise TypeError(f"save_gguf takes a transformers model, with or without peft, and not a {type(model).__name__}")
    return model


def _tokenizer_of(given: Any) -> Any:
    """A processor's tokenizer, with the processor's chat template, which is the one that knows images."""
    if not hasattr(given, "image_processor"):
        return given
    tokenizer = copy.copy(given.tokenizer)
    tokenizer.chat_template = given.chat_template or tokenizer.chat_template
    return tokenizer


def _base(model: Any) -> GgufFile | None:
    """The file that the model was loaded from, if it is still there."""
    origin = getattr(model, "_packwise_origin", None)
    if origin is None:
        return None
    if os.path.exists(path := origin[0]) and (file := GgufFile(path)).origin == origin:
        return file
    warnings.warn(
        f"{path} was moved or changed after the model was loaded, so nothing is copied from it, and metadata that "
        "neither the config nor the tokenizer holds is left out",
        stacklevel=4,
    )
    return None


def _changed_settings(config: Any, loaded: dict[str, Any]) -> list[str]:
    before, after = type(config).from_dict(json.loads(json.dumps(loaded))).to_dict(), config.to_dict()
    return [name for name in loaded if name not in _NOT_SETTINGS and before.get(name) != after.get(name)]


def _links(export: Any, refs: dict[str, Any]) -> list[TensorLink]:
    """A classifier or a Dense module that the model was loaded without stays as it is in the file."""
    links = [TensorLink(**link) for link in json.loads(export.describe())["links"]]
    return [link for link in links if link.parameter in refs or not link.tensor.startswith(POOLED_HEAD)]


def _check_constants(model: Any, export: Any) -> None:
    expected = {each["parameter"]: each["values"] for each in json.loads(export.describe())["constants"]}
    for name, buffer in model.named_buffers():
        if (values := expected.get(export.linked_name(name))) is not None and buffer.tolist() != values:
            raise ValueError(f"{name} is not what the config implies; call save_pretrained, and convert that folder")


@torch.no_grad()
def save(model: Any, tokenizer: Any, path: str | os.PathLike[str], adapter: bool, kind: str | None) -> SaveReport:
    model, path = _transformers_model(model), Path(path)
    if adapter and kind is not None:
        raise ValueError("an adapter is always saved in F32; leave out kind")
    processor, tokenizer = tokenizer, _tokenizer_of(tokenizer)
    base, settings = _base(model), []
    if base is None and kind == "same":
        raise ValueError(
            'kind="same" takes its types from the GGUF file that the model was loaded from, and there is none; name a mix such as "Q4_K_M"'
        )
    if base is None:
        name = Path(model.config.name_or_path).name or path.stem
        # The config names the class of the checkpoint, which may have had another head.
        config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
        export = _native.Export.from_config(json.dumps(config), name)
    elif path.exists() and any(path.samefile(shard) for shard in {tensor.path for tensor in base.tensors.values()}):
        raise ValueError(f"{path} is the file that the model was loaded from; save under another name")
    else:
        export = _native.Export.from_gguf(base.path)
        text_config = model.config.get_text_config()
        if settings := _changed_settings(text_config, json.loads(export.describe())["config"]):
            export.reconfigure(text_config.to_json_string())
    _check_constants(model, export)
    refs = parameters.by_linked_name(model, export)
    tower = None if adapter else projector.writer(model, processor, base, path)
    adapted = parameters.adapted_elsewhere(model, export)
    if left_out := [name for name in adapted if tower is None or tower.export.ignores(name)]:
        warnings.warn(
            f"The adapter on {format_names(left_out, 3)} is left out, since the file has no place for it. Text never "
            "passes through that, but images or audio do, and save_pretrained keeps it.",
            stacklevel=4,
        )

    if adapter:
        others = [f"the config's {name}" for name in settings] + lora.changed_parameters(
            refs, _links(export, refs), base
        )
        others += tokenizer_metadata.changes(base, tokenizer).affecting_results() if base else []
        return SaveReport(dict.fromkeys(lora.write(export, model, refs, others, path), "F32"), [])

    if base is None:
        tokenizer_metadata.import_tokenizer(export, model, tokenizer)
    else:
        tokenizer_metadata.changes(base, tokenizer).apply(export, base)
    tokenizer_metadata.amend_generation(export, model, base)
    if tensors.is_head_untied(refs, _links(export, refs)):
        export.untie()
    changed = tensors.ChangedTensors(refs, _links(export, refs), base)
    kinds = changed.write(export, path, kind)
    old = {name: tensor.kind for name, tensor in base.tensors.items()} if base else {}
    supplied = set(changed.kinds)
    if tower is not None:
        kinds |= tower.write(path, kind)
        supplied |= tower.changed.kinds.keys()
        old |= {name: tensor.kind for name, tensor in tower.base.tensors.items()} if tower.base else {}
    written = {name: kind for name, kind in kinds.items() if name in supplied or old.get(name) != kind}
    report = SaveReport(written, [name for name in kinds if name not in written])
    if kind is not None:
        saved = [(changed, GgufFile(path))]
        if tower is not None:
            saved.append((tower.changed, GgufFile(tower.path(path))))
        report.retained = retention.retained(saved)
        retention.warn_if_little(report.retained, kind, base is not None)
    return report
