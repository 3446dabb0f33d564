"""Complete many prompts with Ray Data. Needs ray[data].

    python examples/infer_with_ray.py MODEL.gguf [--prompts FILE] [--workers 2]

The model travels to the workers as a reference to its file, which each of them maps, so workers on one host share one
copy of the weights. With RAY_ADDRESS set, this joins that cluster, and every node needs the file at the same path.
"""

import argparse
import contextlib
import json
import os
import site
import tempfile
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packwise

PROMPTS = [f"The capital of {place} is" for place in ("France", "Japan", "New Zealand", "Peru", "Egypt", "the USA")]


class Completer:
    def __init__(self, model, tokenizer, new_tokens, threads):
        self.model, self.tokenizer, self.new_tokens = model, tokenizer, new_tokens
        torch.set_num_threads(threads)

    def __call__(self, batch):
        inputs = self.tokenizer(list(batch["prompt"]), padding=True, padding_side="left", return_tensors="pt")
        ids = self.model.generate(**inputs, max_new_tokens=self.new_tokens, do_sample=False)
        texts = self.tokenizer.decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return {**batch, "completion": texts}


@contextlib.contextmanager
def ray_session(cpus):
    """The `ray` module, connected to the cluster at RAY_ADDRESS or else to a new one that keeps to this host."""
    with tempfile.TemporaryDirectory() as home:
        # Even with usage statistics off, Ray asks the clouds' metadata servers where it runs, unless it finds this.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        private = {"HOME": home, "PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_ENABLED": "0"}
        # Despite its name, this works on Linux too: Ray takes the loopback address, and does not look for another.
        private["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        is_private = not os.environ.get("RAY_ADDRESS")
        with mock.patch.dict(os.environ, private if is_private else {}):
            import ray

            with ray.init("local", num_cpus=cpus, include_dashboard=False) if is_private else ray.init():
                yield ray


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--prompts", type=Path, help="a file with one prompt on each line")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="for each worker")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("-n", type=int, default=8, help="the most tokens to write")
    args = parser.parse_args()
    prompts = list(filter(str.strip, args.prompts.read_text("utf-8-sig").splitlines())) if args.prompts else PROMPTS

    packwise.enable(weights="float")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.generation_config.pad_token_id = tokenizer.pad_token_id

    with ray_session(args.workers * args.threads) as ray:
        rows = ray.data.from_items([{"line": line, "prompt": prompt} for line, prompt in enumerate(prompts)])
        completed = rows.map_batches(
            Completer,
            fn_constructor_args=(model, tokenizer, args.n, args.threads),
            batch_size=args.batch,
            num_cpus=args.threads,
            compute=ray.data.ActorPoolStrategy(size=args.workers),
        )
        for row in sorted(completed.take_all(), key=lambda row: row["line"]):
            print(json.dumps({"prompt": row["prompt"], "completion": row["completion"]}))


if __name__ == "__main__":
    main()
