#!/usr/bin/env python3
"""Measure the KL divergence of packwise's files and of llama-quantize's, at equal sizes and on held-out text.

Both calibrate on one text: a given one, or what packwise samples. Files that the work folder has already are used again.
"""

import argparse
import json
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import results

MIXES = ["Q4_K_M", "Q3_K_M", "IQ2_M"]
METHODS = ["llama-quantize", "nearest", "gptq", "size", "size gptq"]
CHUNK_TOKENS = 512


def run(*command: object) -> str:
    return subprocess.run([str(part) for part in command], stdout=subprocess.PIPE, text=True, check=True).stdout


def measured(*command: object) -> dict[str, float]:
    """A command's seconds, and on Linux its peak resident memory apart from mapped files."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status")
            lines = status.read_text().splitlines() if status.exists() else []
            peak = max([peak, *(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
            time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return {"seconds": round(time.perf_counter() - start), "peak_bytes": peak * 1024}


class Study:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.folder = args, args.work
        self.source, self.imatrix = self.folder / "source.gguf", self.folder / "imatrix.gguf"
        self.text_flags = ["--file", args.calibration] if args.calibration else []
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.source.exists():
            run(args.packwise, "convert", args.model, "-o", self.source, "--type", args.source_type)
        ids = [*map(str, json.loads(run(args.packwise, "tokenize", self.source, "--file", args.text, "--json")))]
        starts = np.linspace(0, len(ids) - CHUNK_TOKENS, args.chunks).astype(int)
        self.chunks = [ids[start : start + CHUNK_TOKENS] for start in starts]

    def logprobs(self, model: Path, keep: bool = False) -> Iterator[np.ndarray]:
        for index, ids in enumerate(self.chunks):
            path = self.folder / (f"{self.args.text.stem}-{index}-of-{len(self.chunks)}.npy" if keep else "logits.npy")
            if not (keep and path.exists()):
                run(self.args.packwise, "logits", model, "--ids", ",".join(ids), "--exact", "-o", path)
            logits = np.load(path)
            logits -= logits.max(-1, keepdims=True)
            yield logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    def divergence(self, model: Path) -> dict[str, float]:
        """The mean over all positions, and its standard error among the chunks."""
        pairs = zip(self.logprobs(self.source, keep=True), self.logprobs(model), strict=True)
        means = [float((np.exp(exact) * (exact - other)).sum(-1).mean()) for exact, other in pairs]
        error = np.std(means, ddof=1) / len(means) ** 0.5
        return {"kl": float(f"{np.mean(means):.4g}"), "kl_error": float(f"{error:.2g}")}

    def write(self, mix: str, method: str) -> tuple[Path, dict[str, float]]:
        """The file, and what it took if it is new."""
        path = self.folder / f"{mix}-{method.replace(' ', '-')}.gguf"
        if path.exists():
            return path, {}
        if method == "llama-quantize":
            command = [self.args.llama_quantize, "--imatrix", self.imatrix, self.source, path, mix, os.cpu_count()]
            subprocess.run([str(part) for part in command], capture_output=True, check=True)
            return path, {}
        if method.startswith("size"):
            flags = ["--size", self.write(mix, "llama-quantize")[0].stat().st_size]
        else:
            flags = ["--type", mix]
        if method == "nearest":
            flags += ["--imatrix", self.imatrix]
        else:
            flags += [*self.text_flags, "--method", "gptq" if method.endswith("gptq") else "nearest"]
        return path, measured(self.args.packwise, "convert", self.source, "-o", path, *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint, as `packwise convert` takes it")
    parser.add_argument("text", type=Path, help="the held-out text")
    parser.add_argument("--calibration", type=Path, help="the text to calibrate on, in place of a sampled one")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's files")
    parser.add_argument("--source-type", default="BF16", help="a type that holds the checkpoint exactly")
    parser.add_argument("--mixes", nargs="+", default=MIXES)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--chunks", type=int, default=8, help=f"of {CHUNK_TOKENS} tokens, spread over the text")
    parser.add_argument("--packwise", default="target/release/packwise")
    parser.add_argument("--llama-quantize", default="llama-quantize")
    parser.add_argument("--record", metavar="PROCESSOR", help="keep the results in docs/benchmarks.jsonl")
    args = parser.parse_args()

    study, model = Study(args), args.model.rpartition("/")[2]
    if not study.imatrix.exists():
        cost = measured(args.packwise, "imatrix", study.source, "-o", study.imatrix, *study.text_flags)
        if not args.calibration:
            # The sampled text is now in the cache, so the conversions below do not count its time.
            results.report({"model": model, "measure": "sampling", "flags": "imatrix"} | cost, args.record)
    measure = "kl" if args.calibration else "kl sampled"
    for mix in args.mixes:
        for method in args.methods:
            path, cost = study.write(mix, method)
            result = {"model": model, "measure": measure, "flags": method, "against": mix, "bytes": path.stat().st_size}
            results.report(result | study.divergence(path) | cost, args.record)


if __name__ == "__main__":
    main()
