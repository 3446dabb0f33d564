#!/usr/bin/env python3
"""Time packwise and its peers in alternation, and print the median ratio of their rates.

    benchmark.py MODEL... [-p 512] [-n 64] [-d DEPTH] [--batch B] [-t 2] [--pairs 5] [--flash on|off|both|none]
                 [--width W] [--peer-batch B] [--small-pages] [--exact] [--ik LLAMA_BENCH [--ik-repack]] [--isa NAME]...
                 [--transformers PYTHON --measure eager,compiled,prefill,batch,batch_compiled] [--record PROCESSOR]

Run it with a Python that has llama-cpp-python built for this processor (see llama_peer.py). A shared machine's speed
drifts by more than the differences of interest, so the engines stay loaded and take turns. llama.cpp runs with flash
attention on and off, and the setting with the better median counts. `--flash none` leaves llama.cpp out. Each line
of output is a JSON object.

--ik adds ik_llama.cpp, by the path of its llama-bench, with its default settings, and --ik-repack adds it with
-rtr too, which copies the weights. Each --isa adds packwise itself with that PACKWISE_ISA. Of an engine's settings, the
one with the best median counts. --record also writes the results to docs/benchmarks.jsonl, under that name for the
processor.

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
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import llama_peer
import results

TOOLS = Path(__file__).resolve().parent
FLASH_SETTINGS = {"on": [True], "off": [False], "both": [True, False], "none": []}
# Long enough for any engine's idle threads to stop spinning.
REST_SECONDS = 0.05


class Paced:
    """A program that answers each line of input with a line of JSON."""

    def __init__(self, *command: object, isa: str | None = None) -> None:
        self.command = [str(part) for part in command]
        environment = os.environ | ({"PACKWISE_ISA": isa} if isa else {})
        self.process = subprocess.Popen(
            self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )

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


def ik_rate(path: str, phase: str, repack: bool, args: argparse.Namespace) -> float:
    """Its llama-bench cannot be paced, so it starts anew for each turn. Decoding is short, and gets a first run free."""
    sizes = ["-p", args.p, "-n", 0, "-r", 1] if phase == "prefill" else ["-p", 0, "-n", args.n, "-r", 2]
    command = [str(part) for part in [args.ik, "-m", path, "-t", args.t, "-o", "json", "-rtr", int(repack), *sizes]]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(output[output.index("[") :])[0]["samples_ts"][-1]


def ik_opens(path: str, args: argparse.Namespace) -> bool:
    command = [args.ik, "-m", path, "-p", "1", "-n", "0", "-r", "1"]
    if failed := subprocess.run(command, capture_output=True, check=False).returncode:
        print(f"ik_llama.cpp cannot run {path}, and is left out", file=sys.stderr)
    return not failed


def start_packwise(path: str, args: argparse.Namespace, isa: str | None = None) -> Paced:
    flags = ["-p", args.p, "-n", args.n, "-d", args.d, "-t", args.t, "-r", args.pairs, "--batch", args.batch]
    binary = Paced(
        args.binary,
        "bench",
        path,
        "--json",
        "--paced",
        "--device=cpu",
        "--width",
        args.width,
        *flags,
        *["--exact"] * args.exact,
        isa=isa,
    )
    binary.read()
    return binary


def unusual_flags(args: argparse.Namespace) -> str:
    """Those that make a result another case."""
    flags = {"-d": (args.d, 0), "-t": (args.t, 2), "--batch": (args.batch, 1), "--width": (args.width, 1)}
    flags["--peer-batch"] = (args.peer_batch or args.batch, args.batch)
    switches = {"--exact": args.exact, "--small-pages": args.small_pages}
    valued = [f"{flag} {value}" for flag, (value, usual) in flags.items() if value != usual]
    return " ".join([*valued, *(flag for flag, is_set in switches.items() if is_set)])


def measure(path: str, peers: dict[bool, llama_peer.Context], args: argparse.Namespace) -> Iterator[results.Result]:
    binary, forced = start_packwise(path, args), {isa: start_packwise(path, args, isa) for isa in args.isa}
    measures = args.measure.split(",") if args.transformers else []
    if measures:
        python = Paced(args.transformers, TOOLS / "transformers_bench.py", path, "--paced", "-p", args.p, "-t", args.t)
        python.ask("load")

    def in_transformers(name: str) -> float:
        return python.ask(name)[f"{name}_tok_s"]

    has_ik = args.ik and ik_opens(path, args)
    case = {"model": Path(path).stem, "flags": unusual_flags(args)}
    for phase, steps, width in [("prefill", 1, args.p), ("decode", args.n, 1)]:
        if not steps * width:
            continue
        # Who takes turns: by engine and setting, or for packwise's default settings by measure.
        runners: dict[tuple[str, str], Callable[[], float]] = {("packwise", phase): binary.ask}
        runners |= {("PACKWISE_ISA", isa): each.ask for isa, each in forced.items()}
        for flash, peer in peers.items():
            runners["llama.cpp", f"flash attention {'on' if flash else 'off'}"] = partial(peer.rate, steps, width)
        if has_ik:
            runners["ik_llama.cpp", "default"] = partial(ik_rate, path, phase, False, args)
        if has_ik and args.ik_repack:
            runners["ik_llama.cpp", "-rtr 1"] = partial(ik_rate, path, phase, True, args)
        for name in measures:
            if (name == "prefill") == (phase == "prefill"):
                runners["packwise", f"transformers {name}"] = partial(in_transformers, name)
        rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for pair in range(args.pairs):
            # Every other round goes backwards, so that no engine always follows the same one.
            for engine, setting in reversed(runners) if pair % 2 else runners:
                rates[engine][setting].append(runners[engine, setting]())
        ours = rates.pop("packwise")
        for engine, settings in rates.items():
            setting, theirs = max(settings.items(), key=lambda item: statistics.median(item[1]))
            for name, mine in ours.items():
                peer_case = {"measure": name, "against": engine, "setting": setting, "tokens": steps * width}
                yield case | peer_case | results.compare(mine, theirs)

    report = [each.ask() for each in [*forced.values(), binary]][-1]
    if args.p >= 512:
        sizes = {"file": os.path.getsize(path), "cache": report["kv_bytes"], "peak_rss": report["peak_rss_bytes"]}
        yield case | {"measure": "memory", "bytes": sizes}
    print(*report["tuning"], file=sys.stderr)
    if measures:
        python.process.communicate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    for flag, default in {"-p": 512, "-n": 64, "-d": 0, "-t": 2, "--batch": 1, "--width": 1, "--pairs": 5}.items():
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--peer-batch", type=int)
    parser.add_argument("--small-pages", action="store_true")
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--ik", metavar="LLAMA_BENCH")
    parser.add_argument("--ik-repack", action="store_true")
    parser.add_argument("--isa", action="append", default=[])
    parser.add_argument("--record", metavar="PROCESSOR")
    parser.add_argument("--flash", choices=FLASH_SETTINGS, default="both")
    parser.add_argument("--binary", default=TOOLS.parent / "target" / "release" / "packwise")
    parser.add_argument("--transformers", metavar="PYTHON")
    parser.add_argument("--measure", default="eager")
    arguments = parser.parse_args()
    for each in arguments.models:
        read_anew(each, not arguments.small_pages)
        with open_peers(each, arguments) as its_peers:
            for result in measure(each, its_peers, arguments):
                results.report(result, arguments.record)
