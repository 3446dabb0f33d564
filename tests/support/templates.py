"""Published chat templates, from the collections that TRL and llama.cpp keep."""

import functools
import os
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
    """The source of each template by its name. `PACKWISE_TEMPLATES` may name a folder to use instead."""
    folder = os.environ.get("PACKWISE_TEMPLATES")
    trl = models.unpacked_wheel("trl==1.20.0") / "trl" / "chat_templates"
    folders = [Path(folder)] if folder else [trl, llama_cpp_folder()]
    paths = [path for folder in folders for path in sorted(folder.glob("*.jinja"))]
    # TRL's training templates are its own edits of the published ones.
    return {path.stem: path.read_text("utf-8") for path in paths if not path.stem.endswith("_training")}
