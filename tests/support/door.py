"""Load and run models through the transformers door."""

import contextlib
from pathlib import Path


@contextlib.contextmanager
def enabled(**options):
    import packwise

    packwise.enable(**options)
    try:
        yield
    finally:
        packwise.disable()


def load(path, *, exact=False, weights="uint8", dense=False, auto="AutoModelForCausalLM", **options):
    """The model in a GGUF file, through the stock call."""
    import transformers

    if dense:
        options["quantization_config"] = transformers.GgufConfig(dequantize=True)
    with enabled(exact=exact, weights=weights):
        return getattr(transformers, auto).from_pretrained(Path(path).parent, gguf_file=Path(path).name, **options)


def tokenizer(path, **options):
    return load(path, auto="AutoTokenizer", **options)


def run(model, ids, *, stepwise=False, first=1):
    """[tokens, vocabulary] logits, from one prefill or token by token after the `first` few."""
    import torch

    with torch.no_grad():
        rows, cache, sizes = [], None, [first] + [1] * (len(ids) - first) if stepwise else len(ids)
        for chunk in torch.tensor([ids], device=model.device).split(sizes, dim=1):
            output = model(chunk, cache=cache, use_cache=True)
            rows.append(output.logits[0])
            cache = output.cache
    return torch.cat(rows).float().cpu().numpy()


@contextlib.contextmanager
def calls_of(cls):
    """A list that gains an item whenever `forward` of this class runs. Unlike a hook, the model cannot notice it."""
    import sys

    calls, code = [], cls.forward.__code__
    sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code is code and calls.append(cls))
    try:
        yield calls
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def never_dequantizing():
    """Fails if a float weight is read as dense values, and not by a packed kernel."""
    from unittest import mock

    from packwise._modules.matrix import PackedMatrix

    with mock.patch.object(PackedMatrix, "dequantize", side_effect=AssertionError("a weight was dequantized")):
        yield


def pair(path, **options):
    """A packed model with float weights that computes in float32, and its dense twin, which runs none of our code."""
    return load(path, exact=True, weights="float", **options), load(path, dense=True, **options).requires_grad_(False)


def packed_names(model):
    """The names of the modules that still have packed weights."""
    from packwise._modules.replace import packed_modules

    return {name for name, module in packed_modules(model) if module.matrices()}
