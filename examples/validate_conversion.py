"""Check a GGUF file against the checkpoint that it was made from, with transformers itself as the judge.

    python examples/validate_conversion.py CHECKPOINT MODEL.gguf [--text TEXT] [--limit 0.5]

`packwise compare` reads a checkpoint through packwise's converter. Here stock transformers runs it, so a mistake shows
whoever made it. The exit code is 1 if the tokens differ, or the mean KL divergence is over the limit.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import packwise

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", help="a folder or owner/repo")
parser.add_argument("model", type=Path)
parser.add_argument("--text", default="In 1969, after 8 days in space, the crew of Apollo 11 came home to a parade.")
parser.add_argument("--limit", type=float, default=0.5, help="the most mean KL that quantization may cost")
args = parser.parse_args()

packwise.enable(weights="float", exact=True)
ids = PreTrainedTokenizerFast.from_pretrained(args.checkpoint).encode(args.text)
if ids != AutoTokenizer.from_pretrained(args.model).encode(args.text):
    sys.exit("The two tokenizers disagree on this text.")

models = [
    AutoModelForCausalLM.from_pretrained(args.checkpoint, dtype=torch.float32),
    AutoModelForCausalLM.from_pretrained(args.model),
]
with torch.no_grad():
    original, converted = (model(torch.tensor([ids]), output_hidden_states=True) for model in models)

# Quantization adds a little error in every layer. A wrong tensor makes it jump in one.
for depth, (expected, found) in enumerate(zip(original.hidden_states, converted.hidden_states, strict=True)):
    error = ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).mean()
    print(f"after {depth:2} layers: {error:6.1%} error")

expected, found = (output.logits[0].log_softmax(-1) for output in (original, converted))
divergence = (expected.exp() * (expected - found)).sum(-1).mean()
agreement = (expected.argmax(-1) == found.argmax(-1)).float().mean()
print(f"mean KL {divergence:.5f}; the same likeliest token at {agreement:.0%} of positions")
if not divergence <= args.limit:
    sys.exit("That is over the limit.")
