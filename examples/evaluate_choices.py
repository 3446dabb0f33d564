"""Score a packed model on multiple-choice questions, by the likelihood that it gives to each choice.

    python examples/evaluate_choices.py MODEL.gguf [QUESTIONS.jsonl]

Each line of the file is like {"prompt": "Bees make", "choices": ["milk", "honey"], "answer": "honey"}.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packwise

QUESTIONS = [
    {"prompt": "The capital of France is", "choices": ["Rome", "Paris", "Buenos Aires"], "answer": "Paris"},
    {"prompt": "The day after Monday is", "choices": ["Tuesday", "October", "Saturday"], "answer": "Tuesday"},
    {"prompt": "Bees collect nectar to make", "choices": ["cheese", "paper", "honey"], "answer": "honey"},
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("questions", type=Path, nargs="?")
args = parser.parse_args()
questions = QUESTIONS
if args.questions:
    questions = [json.loads(line) for line in args.questions.read_bytes().splitlines() if line.strip()]
if not questions:
    parser.error(f"{args.questions} has no questions")

packwise.enable(weights="float", exact=True)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model)


@torch.no_grad()
def log_likelihood(prompt: str, choice: str) -> float:
    ending = tokenizer.encode(f" {choice}", add_special_tokens=False)
    ids = torch.tensor([tokenizer.encode(prompt) + ending[:-1]])
    logits = model(ids, logits_to_keep=len(ending)).logits[0]
    return logits.log_softmax(-1)[range(len(ending)), ending].sum().item()


right = 0
for question in questions:
    scores = {choice: log_likelihood(question["prompt"], choice) for choice in question["choices"]}
    best = max(scores, key=scores.get)
    right += best == question["answer"]
    print(f"{question['prompt']} {best} ({scores[best]:.2f})")
print(f"accuracy {right}/{len(questions)}")
