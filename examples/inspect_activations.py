"""Look inside a packed model: what each layer would predict, and which tokens the prediction depends on.

python examples/inspect_activations.py MODEL.gguf ["The capital of France is"]
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packwise

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("prompt", nargs="?", default="The capital of France is")
args = parser.parse_args()

# By default activations are rounded to eight bits, which is faster but swamps small effects and gradients.
packwise.enable(weights="float", exact=True)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model)
ids = tokenizer(args.prompt, return_tensors="pt").input_ids

# Ordinary hooks see the residual stream. The names `layers` and `norm` are those of Llama and most of its successors.
body, states = model.base_model, []
hooks = [layer.register_forward_hook(lambda _, __, output: states.append(output[0, -1])) for layer in body.layers]
with torch.no_grad():
    model(ids)
    for index, state in enumerate(states):
        guess = model.get_output_embeddings()(body.norm(state)).argmax()
        print(f"layer {index:2}  norm {state.norm():8.1f}  predicts {tokenizer.decode(guess)!r}")
for hook in hooks:
    hook.remove()

# Gradients flow back through the packed weights to the embeddings.
embeddings = model.get_input_embeddings()(ids).requires_grad_()
model(inputs_embeds=embeddings).logits[0, -1].log_softmax(-1).max().backward()
saliency = embeddings.grad[0].norm(dim=-1)
for token, share in zip(ids[0], saliency / saliency.sum(), strict=True):
    print(f"saliency {share:6.1%}  {tokenizer.decode(token)!r}")
