#!/usr/bin/env python3
"""Quantize one F16 GGUF file with packwise and with llama-quantize, and print a table of time, memory and error."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gguf
import numpy as np

TYPES = "Q8_0 Q6_K Q5_K_M Q5_1 Q5_0 Q4_K_M Q4_1 Q4_0 IQ4_NL IQ4_XS Q3_K_M Q2_K"
SAMPLED_ROWS = 256


def timed(*command: object) -> tuple[float, float]:
    """The seconds that a command takes, and its peak resident memory in MB."""
    start = time.perf_counter()
    with subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        _, status, usage = os.wait4(run.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def sample(path: Path) -> dict[str, np.ndarray]:
    """Evenly spaced rows of each matrix, unpacked by gguf-py."""
    matrices = (tensor for tensor in gguf.GGUFReader(path).tensors if tensor.data.ndim == 2)
    return {t.name: gguf.dequantize(t.data[:: len(t.data) // SAMPLED_ROWS + 1], t.tensor_type) for t in matrices}


def error_ratios(model: Path, ours: Path, theirs: Path) -> tuple[float, float]:
    """Our squared error over theirs: in all, and in the tensor where it is greatest."""
    original = sample(model)
    mine, peer = (
        np.array([np.square(rows[name] - original[name]).sum() for name in original])
        for rows in (sample(ours), sample(theirs))
    )
    return mine.sum() / peer.sum(), (mine[peer > 0] / peer[peer > 0]).max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--packwise", default="target/release/packwise")
    parser.add_argument("--llama-quantize", default="llama-quantize")
    parser.add_argument("--types", nargs="+", default=TYPES.split())
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--no-error", action="store_true", help="measure only time and memory")
    args = parser.parse_args()

    print(
        "| Type | Seconds | llama-quantize | Ratio | Peak MB | Squared error, ratio | Worst tensor |\n"
        + "|---" * 7
        + "|"
    )
    # A child's peak memory starts at its parent's, so the large arrays are kept in another process.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as worker:
        ours, theirs = Path(folder, "ours.gguf"), Path(folder, "theirs.gguf")
        for kind in args.types:
            our_runs, their_runs = [], []
            for _ in range(args.runs):
                our_runs.append(
                    timed(args.packwise, "convert", args.model, "-o", ours, "--type", kind, "-t", args.threads)
                )
                their_runs.append(timed(args.llama_quantize, args.model, theirs, kind, args.threads))
            our_time, their_time = (statistics.median(run[0] for run in runs) for runs in (our_runs, their_runs))
            row = f"| {kind} | {our_time:.2f} | {their_time:.2f} | {our_time / their_time:.2f} | {our_runs[0][1]:.0f} |"
            if not args.no_error:
                total, worst = worker.submit(error_ratios, args.model, ours, theirs).result()
                row += f" {total:.3f} | {worst:.3f} |"
            print(row, flush=True)


if __name__ == "__main__":
    main()
