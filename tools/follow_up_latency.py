#!/usr/bin/env python3
"""Time the first token of a long first turn through `packwise serve`, of the turn that follows it, and of the first turn
again after a restart with `--disk-cache`."""

import argparse
import contextlib
import json
import random
import tempfile
import time
from dataclasses import dataclass

import local_server
from local_server import LocalServer

WARM_UP = [{"role": "user", "content": "This brings the file into memory."}]


@dataclass
class Turn:
    seconds: float
    """To the first token."""
    new_tokens: int
    logprobs: list[object]

    def __str__(self) -> str:
        return f"{self.new_tokens} new tokens, {self.seconds:.2f} s"


def turn(server: LocalServer, messages: list[dict[str, str]]) -> Turn:
    request = {"messages": messages, "max_tokens": 32, "temperature": 0, "ignore_eos": True, "logprobs": True}
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    start = time.perf_counter()
    with contextlib.closing(server.send("/v1/chat/completions", request)) as connection:
        lines = (line for line in connection.getresponse() if line.startswith(b"data: {"))
        times, chunks = zip(*[(time.perf_counter(), json.loads(line[6:])) for line in lines], strict=True)
    usage = chunks[-1]["usage"]
    new_tokens = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    # The first chunk only names the role, and comes before the prompt is read.
    return Turn(times[1] - start, new_tokens, [chunk["choices"][0]["logprobs"] for chunk in chunks[:-1]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--binary", default="target/release/packwise")
    parser.add_argument("--words", type=int, default=495, help="each is four tokens to a shaped model")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    for seed in range(args.runs):
        rng = random.Random(seed)
        text = " ".join("".join(rng.choices("abcdefgh", k=5)) for _ in range(args.words))
        messages = [{"role": "user", "content": text}]
        # Not the reply as it was generated, just as when a template has dropped its thinking.
        follow_up = [{"role": "assistant", "content": "It is a list."}, {"role": "user", "content": "Of how many?"}]
        with tempfile.TemporaryDirectory() as folder:
            flags = [args.model, "--disk-cache", folder]
            with local_server.start(args.binary, flags) as server:
                turn(server, WARM_UP)
                first, second = turn(server, messages), turn(server, messages + follow_up)
            with local_server.start(args.binary, flags) as server:
                again = turn(server, messages)
        assert again.logprobs == first.logprobs
        print(f"first: {first}; next: {second}; first after a restart: {again}, {again.seconds / first.seconds:.3f}")


if __name__ == "__main__":
    main()
