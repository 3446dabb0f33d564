#!/usr/bin/env python3
"""Time embeddings of 256-token texts beside another engine, in turns, and print the median ratio of their rates.

    embedding_bench.py CHECKPOINT --against llama.cpp|sentence-transformers [--type Q8_0] [--record PROCESSOR]

CHECKPOINT is a folder or a repository. packwise is timed through `serve`, with tokenizing and HTTP. llama.cpp (see
llama_peer.py) gets the same file and token ids, and sentence-transformers the checkpoint in float32. Each peer runs in
the fastest of its settings. The output is a JSON object, which --record also writes to docs/benchmarks.jsonl.
"""

import argparse
import array
import base64
import functools
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import local_server
import results

TOKENS = 256
SENTENCE = "the river town and its old bridge were built by people who came over from a cold north in spring"
# Long enough for the last engine's threads to stop spinning.
PAUSE_SECONDS = 0.1

Embed = Callable[[list[str]], Any]


def request_embeddings(server: local_server.LocalServer, texts: list[str]) -> Any:
    body = {"input": texts, "truncate_prompt_tokens": TOKENS, "encoding_format": "base64"}
    answer = json.loads(server.fetch("/v1/embeddings", body).text)
    assert answer.get("usage", {}).get("prompt_tokens") == TOKENS * len(texts), f"the model must take {TOKENS} tokens"
    return [array.array("f", base64.b64decode(item["embedding"])) for item in answer["data"]]


def llama_cpp(path: Path, args: argparse.Namespace) -> dict[str, Embed]:
    import llama_peer

    model = llama_peer.Model(str(path))
    return {
        f"flash attention {'on' if flash else 'off'}, batch {batch}": llama_peer.Embedder(
            model, args.threads, flash, batch, TOKENS
        ).embed
        for flash in (True, False)
        for batch in (1, 2, 4)
    }


def sentence_transformers(_: Path, args: argparse.Namespace) -> dict[str, Embed]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(args.threads)
    model = SentenceTransformer(args.checkpoint, device="cpu").float()
    model.max_seq_length = TOKENS
    return {f"float32, batch {batch}": functools.partial(model.encode, batch_size=batch) for batch in (1, 4, 32)}


PEERS = {"llama.cpp": llama_cpp, "sentence-transformers": sentence_transformers}


def rate(embed: Embed, texts: list[str]) -> float:
    """Tokens a second."""
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    embed(texts)
    return TOKENS * len(texts) / (time.perf_counter() - start)


def lowest_cosine(ours: Any, theirs: Any) -> float:
    a, b = np.asarray(ours), np.asarray(theirs)
    return float(((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min())


def measure(ours: Embed, settings: dict[str, Embed], args: argparse.Namespace) -> results.Result:
    rng = random.Random(0)
    texts = [" ".join(rng.choices(SENTENCE.split(), k=TOKENS)) for _ in range(args.texts)]
    # This also warms every engine up.
    vectors = ours(texts)
    cosine = min(lowest_cosine(vectors[:4], embed(texts[:4])) for embed in settings.values())
    assert cosine > 0.99, f"the engines disagree: a cosine of {cosine}"
    best = max(settings, key=lambda name: rate(settings[name], texts))
    pairs = [(rate(ours, texts), rate(settings[best], texts)) for _ in range(args.pairs)]
    summary = results.compare([pair[0] for pair in pairs], [pair[1] for pair in pairs])
    return summary | {"peer_settings": best, "cosine": round(cosine, 5)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", metavar="CHECKPOINT")
    parser.add_argument("--against", choices=PEERS, required=True)
    parser.add_argument("--type", default="Q8_0")
    parser.add_argument("--texts", type=int, default=32, help="in one request")
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--binary", default=Path(__file__).resolve().parents[1] / "target" / "release" / "packwise")
    parser.add_argument("--record", metavar="PROCESSOR")
    arguments = parser.parse_args()
    case = {"model": Path(arguments.checkpoint).name, "flags": f"--type {arguments.type}", "measure": "embedding"}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.gguf"
        convert = [arguments.binary, "convert", arguments.checkpoint, "-o", file, "--type", arguments.type]
        subprocess.run(convert, check=True, stdout=subprocess.DEVNULL)
        flags = [file, "--threads", arguments.threads, "--quiet", "--device=cpu"]
        with local_server.start(arguments.binary, flags) as server:
            packwise = functools.partial(request_embeddings, server)
            result = measure(packwise, PEERS[arguments.against](file, arguments), arguments)
    results.report(case | {"against": arguments.against} | result, arguments.record)
