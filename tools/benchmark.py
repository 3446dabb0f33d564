#!/usr/bin/env python3
"""Time packwise and llama.cpp in alternation, and print the median ratio of their rates.

    benchmark.py MODEL... [-p 512] [-n 64] [-d DEPTH] [--batch B] [-t 2] [--pairs 5] [--flash on|off|both]
                 [--width W] [--peer-batch B] [--small-pages]
                 [--transformers PYTHON --measure eager,compiled,prefill,batch,batch_compiled]

Run it with a Python that has llama-cpp-python built for this processor (see llama_peer.py). A shared machine's speed
drifts by more than the differences of interest, so the engines stay loaded and take turns. llama.cpp runs with flash
attention on and off, and the setting with the better median counts. Each line of output is a JSON object.

--width makes each of packwise's steps check W tokens, while llama.cpp still decodes one. --peer-batch gives llama.cpp
another number of sequences than packwise. Each file is first read from disk again, into huge pages unless
--small-pages is given.

With --transformers, a Python that has packwise installed takes turns too, through transformers_bench.py. Its
`prefill` is compared with llama.cpp's prefill, and its other measures with llama.cpp's decoding.
"""

import argparse
import contextlib
import json
import mmap
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_peer

TOOLS = Path(__file__).resolve().parent
FLASH_SETTINGS = {"on": [True], "off": [False], "both": [True, False]}
# Long enough for any engine's idle threads to stop spinning.
REST_SECONDS = 0.05


class Paced:
    """A program that answers each line of input with a line of JSON."""

    def __init__(self, *command: object) -> None:
        self.command = [str(part) for part in command]
        self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def read(self) -> str:
        assert self.process.stdout
        return self.process.stdout.readline() or sys.exit(f"{' '.join(self.command)} failed")

    def ask(self, line: str = "") -> Any:
        time.sleep(REST_SECONDS)
        print(line, file=self.process.stdin, flush=True)
        answer = json.loads(self.read())
        time.sleep(REST_SECONDS)
        return answer


def read_anew(path: str, huge_pages: bool) -> None:
    """Put the file in the system's cache as packwise's first run does, or as a plain read does. Both engines map it."""
    if sys.platform != "linux":
        return
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
            if huge_pages:
                mapping.madvise(mmap.MADV_HUGEPAGE)
            mapping[:: mmap.PAGESIZE]


@contextlib.contextmanager
def open_peers(path: str, args: argparse.Namespace) -> Iterator[dict[bool, llama_peer.Context]]:
    """One for each setting of flash attention."""
    model, room, batch = llama_peer.Model(path), max(args.p, args.n, 16), args.peer_batch or args.batch
    peers = {on: llama_peer.Context(model, args.t, on, room, args.d, batch) for on in FLASH_SETTINGS[args.flash]}
    for peer in peers.values():
        peer.rate(1, 16)
        peer.rate(1, 1)
    yield peers
    for peer in peers.values():
        llama_peer.lib.llama_free(peer.handle)
    llama_peer.lib.llama_model_free(model.handle)


def compare(ours: list[float], theirs: list[float]) -> dict[str, object]:
    ratios = sorted(round(mine / other, 2) for mine, other in zip(ours, theirs, strict=True))
    return {
        "ratio": round(statistics.median(ratios), 2),
        "range": [ratios[0], ratios[-1]],
        "packwise_tok_s": round(statistics.median(ours), 1),
        "llama_cpp_tok_s": round(statistics.median(theirs), 1),
    }


def measure(path: str, peers: dict[bool, llama_peer.Context], args: argparse.Namespace) -> dict[str, object]:
    flags = ["-p", args.p, "-n", args.n, "-d", args.d, "-t", args.t, "-r", args.pairs, "--batch", args.batch]
    binary = Paced(args.binary, "bench", path, "--json", "--paced", "--width", args.width, *flags)
    binary.read()
    measures = args.measure.split(",") if args.transformers else []
    if measures:
        python = Paced(args.transformers, TOOLS / "transformers_bench.py", path, "--paced", "-p", args.p, "-t", args.t)
        python.ask("load")

    result: dict[str, object] = {"model": Path(path).stem}
    for phase, steps, width in [("prefill", 1, args.p), ("decode", args.n, 1)]:
        if not steps * width:
            continue
        ours, theirs = defaultdict(list), defaultdict(list)
        for _ in range(args.pairs):
            ours[phase].append(binary.ask())
            for flash, peer in peers.items():
                theirs[flash].append(peer.rate(steps, width))
            for name in measures:
                if (name == "prefill") == (phase == "prefill"):
                    ours[f"transformers_{name}"].append(python.ask(name)[f"{name}_tok_s"])
        best = max(theirs, key=lambda flash: statistics.median(theirs[flash]))
        result |= {name: compare(rates, theirs[best]) | {"flash_attention": best} for name, rates in ours.items()}
    result["packwise"] = binary.ask()
    if measures:
        python.process.communicate()
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    for flag, default in {"-p": 512, "-n": 64, "-d": 0, "-t": 2, "--batch": 1, "--width": 1, "--pairs": 5}.items():
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--peer-batch", type=int)
    parser.add_argument("--small-pages", action="store_true")
    parser.add_argument("--flash", choices=FLASH_SETTINGS, default="both")
    parser.add_argument("--binary", default=TOOLS.parent / "target" / "release" / "packwise")
    parser.add_argument("--transformers", metavar="PYTHON")
    parser.add_argument("--measure", default="eager")
    arguments = parser.parse_args()
    for each in arguments.models:
        read_anew(each, not arguments.small_pages)
        with open_peers(each, arguments) as its_peers:
            print(json.dumps(measure(each, its_peers, arguments)), flush=True)
