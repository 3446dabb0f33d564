"""Saves a multimodal model's vision tower: as a projector file beside the language model's, or within it."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

from packwise import _native
from packwise._gguf import GgufFile
from packwise._loading.links import TensorLink
from packwise._saving import parameters, tensors


class TowerWriter:
    """Finds what has changed in a tower before anything is written."""

    def __init__(self, model: Any, export: Any, base: GgufFile | None, is_bundled: bool) -> None:
        self.export, self.base, self.is_bundled = export, base, is_bundled
        links = [TensorLink(**link) for link in json.loads(export.describe())["links"]]
        self.changed = tensors.ChangedTensors(parameters.by_linked_name(model, export), links, base)

    def write(self, model_path: Path, kind: str | None) -> dict[str, str]:
        """Writes the tower of the language model that is now at `model_path`, and returns each tensor's type."""
        if self.is_bundled and not self.changed.kinds:
            return {}
        self.export.accompany(model_path)
        # A bundled tower is added to a file that has the mix already.
        kind = None if self.is_bundled and kind != "same" else kind
        return self.changed.write(self.export, self.path(model_path), kind)

    def path(self, model_path: Path) -> Path:
        return model_path if self.is_bundled else projector_path(model_path)


def projector_path(model_path: Path) -> Path:
    return model_path.with_name(f"mmproj-{model_path.name}")


def writer(model: Any, processor: Any, language_model: GgufFile | None, path: Path) -> TowerWriter | None:
    """None if the model has no tower, or one that cannot be saved, which gives a warning."""
    if getattr(model.config, "vision_config", None) is None:
        return None
    origin = getattr(model, "_packwise_projector_origin", None)
    if origin and language_model and os.path.exists(origin[0]):
        base = GgufFile(origin[0], language_model=language_model)
        is_bundled = base.path == language_model.path
        if not is_bundled and any(each.exists() and each.samefile(base.path) for each in (path, projector_path(path))):
            raise ValueError(f"{base.path} is the projector that the model was loaded from; save under another name")
        if base.origin == origin:
            return TowerWriter(model, _native.Export.from_projector(base.path, language_model.path), base, is_bundled)
    try:
        if not hasattr(processor, "image_processor"):
            raise ValueError("its image settings are unknown; pass the model's processor in place of its tokenizer")
        config = json.loads(model.config.to_json_string(use_diff=False))
        config["image_processor"] = json.loads(processor.image_processor.to_json_string())
        return TowerWriter(model, _native.Export.projector_from_config(json.dumps(config), path.stem), None, False)
    except ValueError as error:
        warnings.warn(f"The vision tower is left out, so the saved model cannot see images: {error}", stacklevel=5)
        return None
