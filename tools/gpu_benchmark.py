#!/usr/bin/env python3
"""Compiled `generate` on a GPU with packed weights, against the same model in bfloat16.

    gpu_benchmark.py MODEL.gguf [-n 128] [-r 3] [--device cuda]

Each rate is the median of R greedy runs with a static cache, after the runs that compile. With `--device cpu` this
only shows that the steps work, and prints no speed.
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("-n", type=int, default=128)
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
    print(f"weights: {sizes[0] / 1e9:.3g} GB packed, {sizes[0] / sizes[1]:.2f} of bfloat16 (target 0.33)", flush=True)
    ours, theirs = (decode_rate(model, args.n, args.r) for model in (packed, dense))
    if args.device != "cpu":
        print(f"decode: {ours:.1f} tokens/s packed, {theirs:.1f} in bfloat16: {ours / theirs:.2f} times (target 1.27)")


if __name__ == "__main__":
    main()
