#!/usr/bin/env python3
"""Time the first token of a long first turn, and of the turn that follows it, through `packwise serve`."""

import argparse
import json
import random
import re
import subprocess
import time
import urllib.request

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def turn(url: str, messages: list[dict[str, str]]) -> tuple[float, dict]:
    """The seconds to the first token, and the usage."""
    request = {"messages": messages, "max_tokens": 32, "ignore_eos": True, "logprobs": True}
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    start = time.perf_counter()
    with OPENER.open(f"{url}/chat/completions", json.dumps(request).encode()) as response:
        chunks = [(time.perf_counter(), json.loads(line[6:])) for line in response if line.startswith(b"data: {")]
    # The first chunk only names the role, and comes before the prompt is read.
    return chunks[1][0] - start, chunks[-1][1]["usage"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--binary", default="target/release/packwise")
    parser.add_argument("--words", type=int, default=495, help="each is four tokens to a shaped model")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    command = [args.binary, "serve", args.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr or [] if (found := re.search(r"http://\S+/v1", line)))
            turn(url, [{"role": "user", "content": "This brings the file into memory."}])
            for seed in range(args.runs):
                rng = random.Random(seed)
                text = " ".join("".join(rng.choices("abcdefgh", k=5)) for _ in range(args.words))
                messages = [{"role": "user", "content": text}]
                first, usage = turn(url, messages)
                # Not the reply as it was generated, just as when a template has dropped its thinking.
                messages += [{"role": "assistant", "content": "It is a list of words."}]
                second, later = turn(url, [*messages, {"role": "user", "content": "How many are there?"}])
                new = later["prompt_tokens"] - later["prompt_tokens_details"]["cached_tokens"]
                print(
                    f"{usage['prompt_tokens']} tokens: {first:.2f} s; {new} more: {second:.2f} s; {second / first:.3f}"
                )
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
