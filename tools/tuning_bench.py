#!/usr/bin/env python3
"""Measure a LoRA step on a packed model against the same model dequantized to float32, and print one JSON object.

    tuning_bench.py MODEL.gguf [-p 256] [-r 3] [--rank 16] [--checkpointing] [--trl]

A step is the forward pass, the backward pass and AdamW, with peft's LoRA on every linear module. Each model has its own
process, and they take turns. Times are medians of R steps after a first one, and `time_ratio` is the median over the
pairs. With --trl, a step is `SFTTrainer.train()` for one batch, as TRL sets it up but in float32.

`peak_rss_bytes` is the whole process's during the steps, with the interpreter and the file's pages. Linux only.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import packwise
from transformers_bench import forget_peak_rss, peak_rss, seconds

_process: dict[str, Any] = {}


def load(args: argparse.Namespace, is_dense: bool) -> None:
    packwise.enable(weights="float")
    options = {"gguf_file": args.model.name, "quantization_config": transformers.GgufConfig(dequantize=is_dense)}
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model.parent, dtype=torch.float32, **options)
    if args.checkpointing:
        model.activation_checkpointing_enable()
    torch.manual_seed(0)
    _process["ids"] = torch.randint(model.config.vocab_size, (1, args.p))
    model = _process["model"] = peft.get_peft_model(model, peft.LoraConfig(r=args.rank, target_modules="all-linear"))
    if args.trl:
        _process["trainer"] = sft_trainer(model, args)
    _process["optimizer"] = torch.optim.AdamW([each for each in model.train().parameters() if each.requires_grad], 1e-4)
    # While it loads, the dense model has the file mapped as well. That is not held against it.
    forget_peak_rss()


def sft_trainer(model: Any, args: argparse.Namespace) -> Any:
    import datasets
    import trl

    folder = _process["folder"] = tempfile.TemporaryDirectory()
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    options = {"use_cpu": True, "bf16": False, "activation_checkpointing": args.checkpointing, **quiet}
    settings = trl.SFTConfig(folder.name, max_steps=1, per_device_train_batch_size=1, max_length=args.p, **options)
    rows = datasets.Dataset.from_dict({"input_ids": _process["ids"].tolist()})
    trainer = trl.SFTTrainer(model, settings, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def step() -> dict[str, float]:
    losses = []

    def work() -> None:
        if "trainer" in _process:
            losses.append(_process["trainer"].train().training_loss)
            return
        loss = _process["model"](_process["ids"], labels=_process["ids"], use_cache=False).loss
        loss.backward()
        _process["optimizer"].step()
        _process["optimizer"].zero_grad()
        losses.append(loss.item())

    return {"step_s": seconds(work), "peak_rss_bytes": peak_rss(), "loss": losses[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("-p", type=int, default=256)
    parser.add_argument("-r", type=int, default=3)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--trl", action="store_true")
    args = parser.parse_args()
    if args.r < 1:
        parser.error("-r must be at least 1")

    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in ("packed", "dense")}
        for loading in [pool.submit(load, args, name == "dense") for name, pool in pools.items()]:
            loading.result()
        pairs = [{name: pool.submit(step).result() for name, pool in pools.items()} for _ in range(args.r + 1)]
    timed, last = pairs[1:], pairs[-1]
    result: dict[str, Any] = {
        name: last[name] | {"step_s": statistics.median(pair[name]["step_s"] for pair in timed)} for name in pools
    }
    result["memory_ratio"] = last["packed"]["peak_rss_bytes"] / last["dense"]["peak_rss_bytes"]
    result["time_ratio"] = statistics.median(pair["packed"]["step_s"] / pair["dense"]["step_s"] for pair in timed)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
