#!/usr/bin/env python3
"""Compiled `generate` and prefill on a GPU with packed weights, against the same model in bfloat16.

    gpu_benchmark.py MODEL.gguf [-n 128] [-p 512] [-r 3] [--device cuda]

Each rate is the median of R runs, after those that compile and tune. Decoding is greedy, for N tokens with a static
cache. Prefill is one forward pass over P tokens, which as in `generate` is not compiled. With `--device cpu` this only
shows that the steps work, and prints no speed.
"""

import argparse
import copy
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import packwise

# Against bfloat16: the most weight memory, and the least speeds.
MEMORY_TARGET, DECODE_TARGET, PREFILL_TARGET = 1 / 3, 1.5, 0.8


def decode_rate(model: Any, tokens: int, runs: int) -> float:
    # Random weights may pick a token that ends the text.
    model.generation_config.eos_token_id = None
    prompt = torch.arange(1, 13, device=model.device)[None]

    def rate() -> float:
        start = time.perf_counter()
        output = model.generate(prompt, max_new_tokens=tokens, do_sample=False, cache_implementation="static").cpu()
        return (output.shape[1] - prompt.shape[1]) / (time.perf_counter() - start)

    # One run compiles, and the next records the CUDA graph.
    return statistics.median([rate() for _ in range(2 + runs)][2:])


@torch.no_grad()
def prefill_rate(model: Any, tokens: int, runs: int) -> float:
    prompt = torch.arange(tokens, device=model.device)[None] % model.config.vocab_size

    def rate() -> float:
        start = time.perf_counter()
        # Reading the logits waits for the device.
        model(prompt, use_cache=True, logits_to_keep=1).logits.cpu()
        return tokens / (time.perf_counter() - start)

    return statistics.median([rate() for _ in range(1 + runs)][1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("-n", type=int, default=128)
    parser.add_argument("-p", type=int, default=512)
    parser.add_argument("-r", type=int, default=3)
    parser.add_argument("--device", default=str(torch.accelerator.current_accelerator(check_available=True) or "cpu"))
    args = parser.parse_args()

    packwise.enable(weights="float")
    auto, options = transformers.AutoModelForCausalLM, {"dtype": torch.bfloat16}
    packed = auto.from_pretrained(args.model.parent, gguf_file=args.model.name, device_map=args.device, **options)
    config = copy.deepcopy(packed.config)
    vars(config).pop("quantization_config", None)
    with torch.device(args.device):
        dense = auto.from_config(config, attn_implementation="sdpa", **options).eval()

    sizes = [model.get_memory_footprint() for model in (packed, dense)]
    share = f"{sizes[0] / sizes[1]:.2f} of bfloat16 (target {MEMORY_TARGET:.2f})"
    print(f"weights: {sizes[0] / 1e9:.3g} GB packed, {share}", flush=True)
    measures = [("prefill", prefill_rate, args.p, PREFILL_TARGET), ("decode", decode_rate, args.n, DECODE_TARGET)]
    for name, rate, tokens, target in measures:
        ours, theirs = (rate(model, tokens, args.r) for model in (packed, dense))
        if args.device != "cpu":
            ratio = f"{ours / theirs:.2f} times (target {target})"
            print(f"{name}: {ours:.1f} tokens/s packed, {theirs:.1f} in bfloat16: {ratio}", flush=True)


if __name__ == "__main__":
    main()
