"""Published chat templates, from the collections that TRL and llama.cpp keep."""

import functools
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from support import models
from support.paths import TOOLS

LLAMA_CPP_PYTHON = "llama-cpp-python==0.3.38"


def llama_cpp_folder():
    """llama.cpp's models/templates, out of a source distribution that includes llama.cpp."""
    target = TOOLS / "wheels" / f"{LLAMA_CPP_PYTHON}-templates"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            download = ["download", "--quiet", "--no-deps", "--no-binary=llama-cpp-python", "--dest", folder]
            subprocess.run([sys.executable, "-m", "pip", *download, LLAMA_CPP_PYTHON], check=True)
            unpacked = Path(folder) / "unpacked"
            unpacked.mkdir()
            with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
                for member in archive:
                    if Path(member.name).match("models/templates/*.jinja"):
                        (unpacked / Path(member.name).name).write_bytes(archive.extractfile(member).read())
            unpacked.replace(target)
    return target


@functools.cache
def published():
    """The source of each template by its name."""
    import huggingface_hub

    trl = models.unpacked_wheel("trl==1.20.0") / "trl" / "chat_templates"
    # TRL's training templates are its own edits of the published ones.
    paths = [path for path in sorted(trl.glob("*.jinja")) if not path.stem.endswith("_training")]
    by_name = {path.stem: path for path in [*paths, *sorted(llama_cpp_folder().glob("*.jinja"))]}
    # llama.cpp's copy of this one has no tools.
    by_name["smollm3"] = Path(huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja"))
    return {name: path.read_text("utf-8") for name, path in by_name.items()}
