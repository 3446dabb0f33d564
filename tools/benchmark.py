#!/usr/bin/env python3
"""Time packwise and llama.cpp in alternation, and print the median ratio of their rates.

    benchmark.py MODEL... [-p 512] [-n 64] [-d DEPTH] [--batch B] [-t 2] [--pairs 5]

Run it with a Python that has llama-cpp-python built for this processor (see llama_peer.py). A shared machine's speed
drifts by more than the differences of interest, so both engines stay loaded and take turns. llama.cpp runs with flash
attention on and off, and the setting with the better median counts. Each line of output is a JSON object.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import llama_peer

BINARY = Path(__file__).resolve().parent.parent / "target" / "release" / "packwise"
# Long enough for either engine's idle threads to stop spinning.
REST_SECONDS = 0.05


class Packwise:
    """A `packwise bench` that waits for its turn before each run."""

    def __init__(self, binary: str, model: str, flags: dict[str, int]) -> None:
        command = [binary, "bench", model, "--json", "--paced", *(str(part) for pair in flags.items() for part in pair)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        self.read()

    def read(self) -> str:
        assert self.process.stdout
        return self.process.stdout.readline() or sys.exit("packwise bench failed")

    def rate(self) -> float:
        print(file=self.process.stdin)
        return float(self.read())


def measure(path: str, args: argparse.Namespace) -> dict[str, object]:
    flags = {"-p": args.p, "-n": args.n, "-d": args.d, "-t": args.t, "-r": args.pairs, "--batch": args.batch}
    ours, model, room = Packwise(args.binary, path, flags), llama_peer.Model(path), max(args.p, args.n, 16)
    peers = [llama_peer.Context(model, args.t, flash, room, args.d, args.batch) for flash in (True, False)]
    for peer in peers:
        peer.rate(1, 16)
        peer.rate(1, 1)
    result: dict[str, object] = {"model": Path(path).stem}
    for phase, steps, width in [("prefill", 1, args.p), ("decode", args.n, 1)]:
        if not steps * width:
            continue
        flash, plain, rates = [], [], []
        for _ in range(args.pairs):
            flash.append(peers[0].rate(steps, width))
            time.sleep(REST_SECONDS)
            rates.append(ours.rate())
            time.sleep(REST_SECONDS)
            plain.append(peers[1].rate(steps, width))
        best = max(flash, plain, key=statistics.median)
        ratios = sorted(round(mine / theirs, 2) for mine, theirs in zip(rates, best, strict=True))
        result[phase] = {
            "ratio": round(statistics.median(ratios), 2),
            "range": [ratios[0], ratios[-1]],
            "packwise_tok_s": round(statistics.median(rates), 1),
            "llama_cpp_tok_s": round(statistics.median(best), 1),
            "flash_attention": best is flash,
        }
    result["packwise"] = json.loads(ours.process.communicate("\n")[0])
    for peer in peers:
        llama_peer.lib.llama_free(peer.handle)
    llama_peer.lib.llama_model_free(model.handle)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    for flag, default in {"-p": 512, "-n": 64, "-d": 0, "-t": 2, "--batch": 1, "--pairs": 5}.items():
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--binary", default=str(BINARY))
    arguments = parser.parse_args()
    for each in arguments.models:
        print(json.dumps(measure(each, arguments)), flush=True)
