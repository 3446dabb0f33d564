"""Run a Python script, module or command with packwise enabled, in it and in every Python process that it starts.

python -m packwise.launch lm_eval --model hf --model_args pretrained=model.gguf --tasks hellaswag
python -m packwise.launch trl sft --model_name_or_path model.gguf --use_peft ...
python -m packwise.launch --exact accelerate launch train.py
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path


def _python_arguments(target: str) -> list[str] | None:
    """What to give Python to run a script, an installed command or a module."""
    if os.path.isfile(target):
        return [os.path.abspath(target)]
    for command in importlib.metadata.entry_points(group="console_scripts", name=target):
        call = f"import sys, pkgutil; sys.argv[0] = {target!r}; "
        return ["-c", f"{call}sys.exit(pkgutil.resolve_name({f'{command.module}:{command.attr}'!r})())"]
    # Looking for a submodule would import its package, in a process that is about to be replaced.
    is_name = all(part.isidentifier() for part in target.split(".")) and not target.endswith(".py")
    return ["-m", target] if is_name and importlib.util.find_spec(target.partition(".")[0]) else None


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m packwise.launch", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--exact", action="store_true", help="compute with the precision of float32")
    parser.add_argument("--weights", choices=("float", "uint8"), default="float", help="what a packed .weight reads as")
    parser.add_argument("target", metavar="MODULE_OR_SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="passed on as they are")
    args = parser.parse_args()
    target = _python_arguments(args.target)
    if target is None:
        parser.exit(1, f"error: {args.target!r} is not a script, nor a module or command of {sys.executable}\n")

    # Python runs the sitecustomize.py in this folder at the start of every process that inherits these variables.
    paths = [str(Path(__file__).parent / "_launch"), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    settings = json.dumps({"exact": args.exact, "weights": args.weights})
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PACKWISE_LAUNCH": settings}
    command = [sys.executable, *target, *args.arguments]
    if sys.platform == "win32":
        sys.exit(subprocess.run(command, env=environment, check=False).returncode)
    os.execve(sys.executable, command, environment)


if __name__ == "__main__":
    main()
