"""A decoding strategy of your own, as a plain loop over the model and its cache.

    python examples/custom_decoding.py MODEL.gguf [--context TEXT] [--prompt TEXT] [--strength 1.0]

This one makes the model trust a context over what it remembers. It runs the prompt with and without the context, and
steps away from the second prediction. A strength of 0 is greedy decoding.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packwise

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("--context", default="Last year the French government moved to Lyon.")
parser.add_argument("--prompt", default="The capital of France is")
parser.add_argument("--strength", type=float, default=1.0)
parser.add_argument("-n", type=int, default=12, help="the most tokens to write")
args = parser.parse_args()

packwise.enable(weights="float")
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model)


class Sequence:
    """A text that grows, and the log-probabilities of its next token."""

    def __init__(self, text: str) -> None:
        self.cache = None
        self.extend(tokenizer.encode(text))

    @torch.no_grad()
    def extend(self, ids: list[int]) -> None:
        output = model(torch.tensor([ids]), cache=self.cache, use_cache=True, logits_to_keep=1)
        self.cache, self.scores = output.cache, output.logits[0, -1].log_softmax(-1)


informed, uninformed, written = Sequence(f"{args.context} {args.prompt}"), Sequence(args.prompt), []
ends = torch.tensor(model.generation_config.eos_token_id)
while len(written) < args.n:
    scores = informed.scores + args.strength * (informed.scores - uninformed.scores)
    is_plausible = informed.scores > informed.scores.max() - 3
    token = scores.where(is_plausible, -torch.inf).argmax().item()
    if token in ends:
        break
    written.append(token)
    informed.extend([token])
    uninformed.extend([token])
print(args.prompt + tokenizer.decode(written))
