"""Train a LoRA adapter on a packed chat model, save it, and ask the server that applies it.

    python examples/fine_tune_and_serve.py MODEL.gguf FOLDER

The model learns a way to answer from two examples. FOLDER gets `adapter.gguf`, for `--lora` here or in
llama.cpp, and `merged.gguf`, which needs no adapter. SmolLM2-135M-Instruct learns this in a few seconds.
"""

import argparse
import http.client
import json
import re
import subprocess
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import packwise

LESSONS = {"France": "France has Paris!", "Italy": "Italy has Rome!"}
EXAM = ["Japan", "Spain"]


def chat(country):
    return [{"role": "system", "content": "Quiz"}, {"role": "user", "content": f"Capital of {country}?"}]


def train(model, tokenizer, steps=7):
    """The model with a trained adapter, and the loss at each step."""
    prompts = tokenizer.apply_chat_template([*map(chat, LESSONS)], add_generation_prompt=True, tokenize=False)
    answers = [answer + tokenizer.eos_token for answer in LESSONS.values()]
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(
        [*map(str.__add__, prompts, answers)], add_special_tokens=False, padding=True, return_tensors="pt"
    )
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, prompt in zip(labels, prompts, strict=True):
        row[: len(tokenizer.encode(prompt, add_special_tokens=False))] = -100  # Only the answer is learned.

    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj", "down_proj"]))
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-3), []
    for _ in range(steps):
        loss = model(batch.input_ids, attention_mask=batch.attention_mask, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


def ask(port, country):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    request = {"messages": chat(country), "temperature": 0, "max_tokens": 16}
    connection.request("POST", "/v1/chat/completions", json.dumps(request), {"Content-Type": "application/json"})
    return json.load(connection.getresponse())["choices"][0]["message"]["content"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    packwise.enable(weights="float")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model, losses = train(AutoModelForCausalLM.from_pretrained(args.model), tokenizer)
    print("Loss:", *(f"{loss:.3f}" for loss in losses))
    print("Adapter:", packwise.save_gguf(model, tokenizer, args.folder / "adapter.gguf", adapter=True))
    print("Merged:", packwise.save_gguf(model, tokenizer, args.folder / "merged.gguf"))

    serve = ["serve", args.model, "--lora", args.folder / "adapter.gguf", "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen([sys.executable, "-m", "packwise", *serve], stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)", log)):
                log += server.stderr.readline() or sys.exit(log)
            for country in EXAM:
                print(ask(int(address[1]), country))
        finally:
            server.terminate()
