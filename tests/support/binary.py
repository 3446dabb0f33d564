"""Run the packwise binary as a user would."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from local_server import PATIENCE
from support.paths import ROOT

BINARY = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "packwise"


def packwise(*arguments, code=0, stdin="", env=None, cwd=None, timeout=600):
    """Run the command, require the exit code or one of several, and return the process. `env` adds variables."""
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
    assert done.returncode in np.atleast_1d(code), f"packwise {arguments} exited with {done.returncode}:\n{done.stderr}"
    return done


def refusal(*arguments, **options):
    """The message with which the command refuses."""
    return packwise(*arguments, code=1, **options).stderr


def terminal(*arguments, command="run", **env):
    """A command on a terminal of its own. A chat keeps no input history unless `env` turns that on."""
    import pexpect

    env = {"TERM": "xterm", "NO_COLOR": "1", "PACKWISE_NO_HISTORY": "1"} | {name: str(env[name]) for name in env}
    process = pexpect.spawn(str(BINARY), [command, *map(str, arguments)], encoding="utf-8", timeout=PATIENCE, env=env)
    process.delaybeforesend = process.ptyproc.delayafterclose = 0.01
    return process


def logits(model, ids, *flags, env=None):
    """Our logits, [tokens, vocabulary]."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "logits.npy"
        packwise("logits", model, "--ids", ",".join(map(str, ids)), "-o", output, *flags, env=env)
        return np.load(output)
