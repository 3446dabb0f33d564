#!/usr/bin/env python3
"""Run every GPU test, and then the benchmarks, within ten minutes. This is `run` in the bundle of scripts/gpu-bundle.

    run [--out FOLDER] [--no-card]

Each step's whole log goes to FOLDER. With --no-card the same steps run on lavapipe and Triton's interpreter, at tiny
sizes, and no speed is shown.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).absolute().parent
TEST_SECONDS, ALL_SECONDS = 280, 585

Command = list[str | Path]


class Steps:
    def __init__(self, logs: Path, environment: dict[str, str]) -> None:
        self.logs, self.environment, self.start = logs, environment, time.monotonic()
        self.failed: list[str] = []

    def run(self, name: str, command: Command, deadline: float, lines: int) -> None:
        """Stops the command `deadline` seconds after the first step began, and shows the end of its log."""
        path = self.logs / f"{name}.log"
        with path.open("w") as log:
            process = subprocess.Popen(
                command, cwd=ROOT, env=self.environment, stdout=log, stderr=log, start_new_session=True
            )
        try:
            outcome = "FAILED" if process.wait(max(self.start + deadline - time.monotonic(), 0)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if outcome != "passed":
            self.failed.append(name)
            lines = 20
        end = path.read_text(errors="replace").strip().splitlines()[::-1][:lines][::-1]
        print("\n".join([f"== {name}: {outcome} at {time.monotonic() - self.start:.0f} s", *end]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-logs"))
    parser.add_argument("--no-card", action="store_true")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    libraries = filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(ROOT / "loader")])
    settings = {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "python"), str(ROOT / "site")]),
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        "PACKWISE_TEST_CARD": "" if args.no_card else "1",
        "CARGO_TARGET_DIR": "target",
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
    }
    steps, python = Steps(args.out, os.environ | settings), sys.executable
    with tempfile.TemporaryDirectory() as folder:
        model, pytest = Path(folder) / "model.gguf", [python, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        formats = "test_every_format"
        tests: dict[str, Command] = {
            "shaders": [ROOT / "bin/shaders"],
            "engine": [ROOT / "bin/engine", "gpu::"],
            "binary": [*pytest, "tests/binary/test_gpu.py", "tests/parity/test_architectures.py", "-k", "gpu"],
            "torch-formats": [*pytest, "tests/python/test_devices.py", "-k", formats],
            "torch-models": [*pytest, "tests/python/test_devices.py", "-k", f"not {formats}"],
            "torch-layers": [*pytest, "tests/python/test_cuda_layers.py"],
            "torch-families": [*pytest, "tests/parity/test_architectures.py", "-k", "torch_device"],
            "model": [python, "tools/shaped_model.py", "tiny-llama" if args.no_card else "llama-3.2-3b", model],
        }
        with ThreadPoolExecutor(len(tests)) as pool:
            list(pool.map(lambda name: steps.run(name, tests[name], TEST_SECONDS, 1), tests))

        sizes = ["-n", "2", "-r", "1"] if args.no_card else ["-r", "3"]
        bench: Command = [ROOT / "target/release/packwise", "bench", model, "--device", "gpu", "--report", *sizes]
        steps.run("bench", bench + ["-p", "8"] * args.no_card, TEST_SECONDS + 160, 0 if args.no_card else 40)
        generate: Command = [python, "tools/gpu_benchmark.py", model, *sizes]
        steps.run("generate", generate + ["-p", "8"] * args.no_card, ALL_SECONDS, 3)
    sys.exit(f"failed: {', '.join(steps.failed)}; see {args.out}" if steps.failed else 0)


if __name__ == "__main__":
    main()
