"""Tiny models with random LoRA adapters, and what transformers and peft compute with them."""

from types import SimpleNamespace

import torch
import transformers

from support import door, families, packwise


def base(name, folder):
    """A family's checkpoint, its conversion to F32, its tokenizer and the ids of the usual text."""
    case, checkpoint, file = families.CASES[name], folder / "checkpoint", folder / "base.gguf"
    families.build(case, checkpoint)
    packwise("convert", checkpoint, "-o", file, "--type", "F32")

    def load(**options):
        """A fresh copy, which knows nothing of the GGUF file."""
        return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, attn_implementation="eager", **options)

    ids = families.encode(checkpoint, families.TEXT)
    return SimpleNamespace(
        case=case, checkpoint=checkpoint, file=file, load=load, ids=ids, tokenizer=door.tokenizer(file)
    )


def projections(model):
    """The names of all linear modules but the head."""
    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    return [name for name, module in model.named_modules() if isinstance(module, kinds) and name != "lm_head"]


def with_lora(model, *more_targets, size=0.05, **settings):
    """The model with an adapter on every projection, as if training had moved all that it could by about `size`."""
    import peft

    torch.manual_seed(0)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": [*projections(model), *more_targets]} | settings
    return nudged(peft.get_peft_model(model, peft.LoraConfig(**settings)), size)


def nudged(model, size=0.05):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += size * torch.randn_like(parameter)
    return model.eval()
