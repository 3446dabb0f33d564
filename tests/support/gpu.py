"""Where the GPU tests run: on stand-ins, unless PACKWISE_TEST_CARD is set as the bundle's `run` sets it.

The stand-ins are Mesa's lavapipe for the binary, and Triton's interpreter on CPU tensors for torch.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from support import families, tools
from support.binary import packwise
from support.paths import TOOLS

ON_CARD = bool(os.environ.get("PACKWISE_TEST_CARD"))


def environment(**settings):
    folder = TOOLS / "lavapipe"
    drivers = list(folder.glob("share/vulkan/icd.d/*.json"))
    if ON_CARD or sys.platform != "linux":
        # A trial for each tiny model would take most of the time.
        return {"PACKWISE_GPU_TUNING": "basic"} | settings
    if not drivers and "VK_DRIVER_FILES" in os.environ:
        # The bundle brings no lavapipe.
        return settings
    tools.require(drivers, "lavapipe")
    paths = {"LD_LIBRARY_PATH": folder / "loader", "MESA_SHADER_CACHE_DIR": folder / "cache"}
    # lavapipe's time goes into compiling, and narrow vectors compile sooner.
    return {"VK_DRIVER_FILES": drivers[0], "LP_NATIVE_VECTOR_WIDTH": 128} | paths | settings


def faulty_driver(folder):
    """Builds faulty_driver.c, and returns the variables that put it in lavapipe's place."""
    manifest = Path(environment()["VK_DRIVER_FILES"])
    description, library = json.loads(manifest.read_text()), folder / "faulty.so"
    source = Path(__file__).with_name("faulty_driver.c")
    # It counts devices, and so must stay loaded between them.
    subprocess.run(
        [tools.program("cc"), "-shared", "-fPIC", "-Wl,-z,nodelete", "-o", library, source, "-ldl"], check=True
    )
    real = manifest.parent / description["ICD"]["library_path"]
    description["ICD"]["library_path"] = str(library)
    (folder / "faulty.json").write_text(json.dumps(description))
    return {"VK_DRIVER_FILES": folder / "faulty.json", "FAULTY_LIBRARY": real}


def converted(case, folder, kind="F32"):
    families.build(case, folder / "checkpoint")
    packwise("convert", folder / "checkpoint", "-o", folder / "model.gguf", "--type", kind)
    return folder / "model.gguf"


def run(command, *arguments, code=0, device="gpu", **settings):
    """The finished process. `settings` are environment variables."""
    return packwise(command, *arguments, "--device", device, code=code, env=environment(**settings))


def logits_and_log(model, ids, *flags, **settings):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "logits.npy"
        done = run("logits", model, "--ids", ",".join(map(str, ids)), "-o", output, *flags, **settings)
        return np.load(output), done.stderr


def logits(model, ids, *flags):
    """The logits of a model that is wholly on the GPU."""
    values, log = logits_and_log(model, ids, *flags)
    assert "running on" in log
    assert "CPU" not in log
    return values
