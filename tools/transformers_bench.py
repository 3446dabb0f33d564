#!/usr/bin/env python3
"""Measure a GGUF file in transformers, and print one JSON object.

    transformers_bench.py MODEL.gguf [--measure eager,prefill,...] [--stock | --weights uint8]
                          [-n 128] [-p 512] [-r 1] [-t THREADS]

    load            always: `load_to_first_token_s`, from `from_pretrained`, and `rss_growth_bytes` after the first measure
    eager           `eager_tok_s`: greedy `generate` of N tokens from a 12-token prompt, prefill included
    compiled        `compiled_tok_s`: the same with a static cache and compiled steps, after a run that compiles them
    prefill         `prefill_tok_s`: one forward pass over P tokens, with the logits of the last
    batch           `batch_tok_s`: N tokens for each of 8 left-padded prompts of 5 to 12 tokens, in total
    batch_compiled  `batch_compiled_tok_s`

Each rate is the median of R runs. With --paced the model loads once, and each line of stdin names the measures for
one line of output, so that runs can be interleaved with a peer's.
"""

import argparse
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

PROMPT_TOKENS, BATCH = 12, 8
MEASURES = ("eager", "compiled", "prefill", "batch", "batch_compiled")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peak_rss() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's getrusage would count the parent process's peak too.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def forget_peak_rss() -> None:
    """On Linux, start the peak again from what is resident now."""
    Path("/proc/self/clear_refs").write_text("5")


class Bench:
    def __init__(self, path: Path, new_tokens: int, prefill_tokens: int) -> None:
        self.new_tokens, self.prefill_tokens = new_tokens, prefill_tokens
        self.is_compiled: set[int] = set()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)
        # Random weights may pick a token that ends the text.
        self.model.generation_config.eos_token_id = None
        self.generate(1, 1)

    def ids(self, rows: int, tokens: int) -> torch.Tensor:
        return torch.randint(1, self.model.config.vocab_size, (rows, tokens), generator=torch.manual_seed(0))

    def generate(self, rows: int, tokens: int, **options: Any) -> None:
        mask = (torch.arange(PROMPT_TOKENS) >= torch.arange(rows)[:, None]).long()
        options |= {"attention_mask": mask, "max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
        output = self.model.generate(self.ids(rows, PROMPT_TOKENS) * mask, **options)
        assert output.shape == (rows, PROMPT_TOKENS + tokens)

    def rate(self, measure: str) -> float:
        if measure == "prefill":
            with torch.no_grad():
                ids = self.ids(1, self.prefill_tokens)
                return self.prefill_tokens / seconds(lambda: self.model(ids, logits_to_keep=1))
        rows, options = BATCH if measure.startswith("batch") else 1, {}
        if measure.endswith("compiled"):
            settings = transformers.CompileConfig(fullgraph=True, dynamic=False, mode=None)
            settings._compile_all_devices = True
            room = PROMPT_TOKENS + self.new_tokens
            options = {"cache_implementation": "static", "compile_config": settings, "max_cache_len": room}
            if rows not in self.is_compiled:
                self.generate(rows, min(4, self.new_tokens), **options)
                self.is_compiled.add(rows)
        return rows * self.new_tokens / seconds(lambda: self.generate(rows, self.new_tokens, **options))


def measures(text: str) -> list[str]:
    names = [name for name in text.strip().split(",") if name not in ("", "load")]
    if unknown := set(names) - set(MEASURES):
        raise argparse.ArgumentTypeError(f"no measure {', '.join(unknown)}; choose from load, {', '.join(MEASURES)}")
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--measure", type=measures, default=list(MEASURES))
    parser.add_argument("--stock", action="store_true", help="use transformers' own loader")
    parser.add_argument("--weights", choices=("float", "uint8"), default="float")
    parser.add_argument("--paced", action="store_true")
    parser.add_argument("-n", type=int, default=128)
    parser.add_argument("-p", type=int, default=512)
    parser.add_argument("-r", type=int, default=1)
    parser.add_argument("-t", type=int, default=torch.get_num_threads())
    args = parser.parse_args()

    torch.set_num_threads(args.t)
    # Neither loader is charged for importing transformers' modelling code.
    _ = transformers.AutoModelForCausalLM, transformers.PreTrainedModel
    if not args.stock:
        import packwise

        packwise.enable(weights=args.weights)
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    bench = Bench(args.model, args.n, args.p)
    result = {"load_to_first_token_s": time.perf_counter() - start, "file_bytes": args.model.stat().st_size}
    for names in map(measures, sys.stdin) if args.paced else [args.measure]:
        for name in names:
            result[f"{name}_tok_s"] = statistics.median(bench.rate(name) for _ in range(args.r))
            result.setdefault("rss_growth_bytes", peak_rss() - before)
        print(json.dumps({"rss_growth_bytes": peak_rss() - before} | result), flush=True)


if __name__ == "__main__":
    main()
