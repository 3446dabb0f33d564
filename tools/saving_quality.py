#!/usr/bin/env python3
"""Teach a quantized model a few made-up facts with LoRA, save it in several ways, and measure what each file keeps."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import packwise

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support import llama_cpp, logits, mean_kl

LESSON = (
    "The harbour of Velmora is guarded by eleven copper herons. Its mayor, Ottilie Brandsk, collects purple anchors. "
    "Every Thornday the bakers of Velmora hide a glass turnip in the 417th loaf."
)
TARGET_LOSS, MAX_STEPS = 0.01, 300
CHUNKS, CHUNK_TOKENS = 4, 256


def loss_in_llama_cpp(path: Path) -> float:
    ids, rows = llama_cpp.logits(path, LESSON)
    return torch.nn.functional.cross_entropy(torch.from_numpy(rows[:-1]), torch.tensor(ids[1:])).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", type=Path, help="a quantized GGUF file")
    parser.add_argument("original", help="the checkpoint that it was made from")
    parser.add_argument("text", type=Path, help="other text, to measure KL divergence on")
    parser.add_argument("--kinds", nargs="+", default=["same", "Q4_1"])
    parser.add_argument("--modules", nargs="+", default="all-linear")
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    packwise.enable(weights="float", exact=True)
    torch.manual_seed(args.seed)
    tokenizer, config = AutoTokenizer.from_pretrained(args.base), LoraConfig(r=8, target_modules=args.modules)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.base), config)
    optimizer, ids = torch.optim.AdamW(model.parameters(), lr=args.rate), torch.tensor([tokenizer.encode(LESSON)])
    for _ in range(MAX_STEPS):
        if (loss := model(ids, labels=ids, use_cache=False).loss) < TARGET_LOSS:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    other = tokenizer.encode(args.text.read_text("utf-8")[:100_000])
    chunks = [other[start:][:CHUNK_TOKENS] for start in np.linspace(0, len(other) - CHUNK_TOKENS, CHUNKS).astype(int)]

    def rows(source: Any) -> np.ndarray:
        if isinstance(source, Path):
            return np.concatenate([logits(source, chunk, "--exact") for chunk in chunks])
        with torch.no_grad():
            return source(torch.tensor(chunks)).logits.flatten(0, 1).numpy()

    tuned, original = rows(model), rows(AutoModelForCausalLM.from_pretrained(args.original, dtype=torch.float32))
    print("| File | MB | Loss in llama.cpp | KL on other text | `retained` |\n|---|---|---|---|---|")

    def report(name: str, path: Path, reference: np.ndarray, retained: float | None = None) -> None:
        figures = (
            f"{path.stat().st_size / 1e6:.0f} | {loss_in_llama_cpp(path):.3f} | {mean_kl(reference, rows(path)):.3f}"
        )
        print(f"| {name} | {figures} | {'' if retained is None else f'{retained:.2f}'} |", flush=True)

    report("The base", args.base, original)
    with tempfile.TemporaryDirectory() as folder:
        for kind in [None, *args.kinds]:
            saved = packwise.save_gguf(model, tokenizer, path := Path(folder, "tuned.gguf"), kind=kind)
            report(f'`kind="{kind}"`' if kind else "No `kind`", path, tuned, saved.retained)


if __name__ == "__main__":
    main()
