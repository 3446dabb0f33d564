#!/usr/bin/env python3
"""Time the way from an image to the first token, in turns with llama.cpp, and print the median ratio of their rates.

    image_bench.py MODEL PROJECTOR [--size 1024x768] [--pairs 5] [--threads 2] [--record PROCESSOR]

Run it with a Python that has Pillow and llama-cpp-python (see llama_peer.py). Each turn gets a new JPEG file, so no
cache helps. packwise is timed through `serve`, with HTTP and the chat template. llama.cpp gets the file's bytes and the
bare question, with flash attention on or off, whichever is faster. Both must make the same number of image tokens.
The output is a JSON object, which --record also writes to docs/benchmarks.jsonl.
"""

import argparse
import base64
import collections
import functools
import io
import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import llama_peer
import llama_vision
import local_server
import results

QUESTION = "What is in this picture?"
# Long enough for the last engine's threads to stop spinning.
PAUSE_SECONDS = 0.1


def picture(size: tuple[int, int], seed: int) -> bytes:
    """A JPEG file of smooth random colours."""
    colours, file = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8), io.BytesIO()
    Image.fromarray(colours).resize(size).save(file, "JPEG", quality=90)
    return file.getvalue()


def ask(server: local_server.LocalServer, route: str, image: bytes, **options: Any) -> Any:
    url = f"data:image/jpeg;base64,{base64.b64encode(image).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    response = server.fetch(route, {"messages": [{"role": "user", "content": content}], **options})
    assert response.status == 200, response.text
    return json.loads(response.text)


def seconds(see: Callable[[bytes], object], image: bytes) -> float:
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    see(image)
    return time.perf_counter() - start


def cache_bytes(tokens: int, args: argparse.Namespace) -> int:
    command = [args.binary, "bench", args.model, "--json", "-p", str(tokens), "-n", "0", "-r", "1", "--device=cpu"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["kv_bytes"]


def measure(server: local_server.LocalServer, args: argparse.Namespace) -> results.Result:
    first, second, *pictures = (picture(args.size, seed) for seed in range(args.pairs + 2))
    ours = functools.partial(ask, server, "/v1/chat/completions", max_tokens=1)
    ids = ask(server, "/tokenize", first)["tokens"]
    [(_, image_tokens)] = collections.Counter(ids).most_common(1)
    ours(first)
    # Later turns add the prompts and embeddings that the server saves.
    memory = {"file": os.path.getsize(args.model) + os.path.getsize(args.projector), "peak_rss": server.memory("VmHWM")}
    memory["cache"] = cache_bytes(len(ids), args)

    model, peers = llama_peer.Model(args.model), {}
    for flash in (True, False):
        context = llama_vision.SeeingContext(model, args.projector, args.threads, flash)
        peer_tokens, _ = context.read(first, QUESTION)
        assert peer_tokens == image_tokens, f"llama.cpp makes {peer_tokens} image tokens, and packwise {image_tokens}"
        peers[f"flash attention {'on' if flash else 'off'}"] = functools.partial(context.read, text=QUESTION)
    best = min(peers, key=lambda name: seconds(peers[name], second))
    pairs = [(seconds(ours, image), seconds(peers[best], image)) for image in pictures]
    summary = results.compare(*([image_tokens / pair[side] for pair in pairs] for side in (0, 1)))
    return summary | {"setting": best, "tokens": image_tokens, "bytes": memory}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("projector", metavar="PROJECTOR")
    parser.add_argument("--size", type=lambda text: tuple(map(int, text.split("x"))), default=(1024, 768))
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--binary", default=Path(__file__).resolve().parents[1] / "target" / "release" / "packwise")
    parser.add_argument("--record", metavar="PROCESSOR")
    arguments = parser.parse_args()
    flags = [arguments.model, "--mmproj", arguments.projector, "--threads", arguments.threads, "--quiet"]
    with local_server.start(arguments.binary, [*flags, "--device=cpu"]) as local:
        result = measure(local, arguments)
    case = {"model": Path(arguments.projector).stem, "flags": "--size {}x{}".format(*arguments.size)}
    results.report(case | {"measure": "image", "against": "llama.cpp"} | result, arguments.record)
