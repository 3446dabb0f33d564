"""Run the packwise binary as a user would."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from support.paths import ROOT

BINARY = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "packwise"


def packwise(*arguments, code=0, stdin="", env=None, cwd=None, timeout=600):
    """Run the command, require the exit code, and return the finished process. `env` adds to the environment."""
    done = subprocess.run(
        [BINARY, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        cwd=cwd,
        timeout=timeout,
        check=False,
    )
    assert done.returncode == code, f"packwise {arguments} exited with {done.returncode}:\n{done.stderr}"
    return done


def refusal(*arguments, **options):
    """The message with which the command refuses."""
    return packwise(*arguments, code=1, **options).stderr


def logits(model, ids, *flags, env=None):
    """Our logits, [tokens, vocabulary]."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "logits.npy"
        packwise("logits", model, "--ids", ",".join(map(str, ids)), "-o", output, *flags, env=env)
        return np.load(output)
