"""Published chat templates: TRL's collection, three from the Hub, and any in the folder that PACKWISE_TEMPLATES names."""

import functools
import json
import os
from pathlib import Path

from support import models


@functools.cache
def published():
    """The source of each template by its name."""
    from huggingface_hub import hf_hub_download

    trl = models.unpacked_wheel("trl==1.20.0") / "trl" / "chat_templates"
    # TRL's training templates are its own edits of the published ones.
    paths = {path.stem: path for path in sorted(trl.glob("*.jinja")) if not path.stem.endswith("_training")}
    for name, repository in ("smollm3", "HuggingFaceTB/SmolLM3-3B"), ("granite4", "ibm-granite/granite-4.0-350m"):
        paths[name] = Path(hf_hub_download(repository, "chat_template.jinja"))
    if folder := os.environ.get("PACKWISE_TEMPLATES"):
        paths |= {path.stem: path for path in sorted(Path(folder).iterdir()) if path.suffix == ".jinja"}
    granite3 = Path(hf_hub_download("ibm-granite/granite-3.1-1b-a400m-instruct", "tokenizer_config.json"))
    sources = {name: path.read_text("utf-8") for name, path in paths.items()}
    return sources | {"granite3": json.loads(granite3.read_bytes())["chat_template"]}
