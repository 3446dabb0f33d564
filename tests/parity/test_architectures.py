"""Every family: a checkpoint that we converted gives the same logits in transformers, llama.cpp and each door."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from support import devices, families, gpu, llama_cpp, logits, mean_kl, packwise
from support import door as python_door


def binary(path, ids, *, exact, stepwise):
    return logits(path, ids, *["--exact"] * exact, *["--step", 1] * stepwise)


def in_transformers(path, ids, *, exact, stepwise):
    model = python_door.load(path, exact=exact)
    assert all(value.dtype == torch.uint8 for value in model.parameters() if value.ndim > 1 and value.numel() > 12_000)
    # transformers changes to LongRoPE's long factors only once a call passes the original context.
    original = getattr(model.config, "original_max_position_embeddings", len(ids))
    return python_door.run(model, ids, stepwise=stepwise, first=original + 1 if original < len(ids) else 1)


DOORS = {"binary": binary, "transformers": in_transformers}
"""Each takes a file and ids, and gives [tokens, vocabulary] logits: from one prefill, or token by token."""

each_door = pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)
each_pace = pytest.mark.parametrize("stepwise", [False, True], ids=["prefill", "stepwise"])


@pytest.fixture(scope="module", params=families.CASES)
def tiny(request, tmp_path_factory):
    # The folder names the model, and llama.cpp expects certain tokens of a model with certain names.
    case, folder = families.CASES[request.param], tmp_path_factory.mktemp("tiny")
    model = families.build(case, folder)
    ids = families.encode(folder, families.TEXT)
    with torch.no_grad():
        dense = model(torch.tensor([ids])).logits[0].numpy()
    files = {kind: folder.with_name(f"{folder.name}-{kind}.gguf") for kind in ["F32", "Q8_0"]}
    for kind, path in files.items():
        packwise("convert", folder, "-o", path, "--type", kind)
    return SimpleNamespace(case=case, ids=ids, dense=dense, float32=files["F32"], packed=files["Q8_0"])


@pytest.fixture(scope="module")
def packed(tiny):
    """The distance from float32 logits on the packed file's weights, and the most that a door may have."""
    reference = logits(tiny.packed, tiny.ids, "--exact")
    assert mean_kl(tiny.dense, reference) < 0.05

    # In a mixture, any rounding sends a token or two to another expert, and their KL is then nearly all of the mean.
    typical = np.median if any("experts" in setting for setting in tiny.case.settings) else np.mean

    def distance(other):
        return typical([mean_kl(*rows) for rows in zip(reference, other, strict=True)])

    if tiny.case.peer is None:  # Rounding activations to eight bits should cost about what rounding weights did.
        return SimpleNamespace(distance=distance, tolerance=2 * distance(tiny.dense))
    _, peer = llama_cpp.logits(tiny.packed, families.TEXT, *llama_cpp.QUANTIZED_ACTIVATIONS)
    return SimpleNamespace(distance=distance, tolerance=1.25 * distance(peer))


def test_llama_cpp_reads_our_file_as_the_same_model(tiny):
    ids, peer = llama_cpp.logits(tiny.float32, families.TEXT, *llama_cpp.FLOAT32)
    assert ids == tiny.ids
    if tiny.case.peer is None:
        assert mean_kl(tiny.dense, peer) > 1e-6, "llama.cpp now agrees: give the case a tolerance"
    else:
        assert mean_kl(tiny.dense, peer) < tiny.case.peer


@each_door
@each_pace
def test_exact_logits_equal_the_dense_model(tiny, door, stepwise):
    ours = door(tiny.float32, tiny.ids, exact=True, stepwise=stepwise)
    assert mean_kl(tiny.dense, ours) < 1e-8
    np.testing.assert_allclose(ours, tiny.dense, atol=2e-3)


@each_door
@each_pace
def test_packed_logits_are_as_close_as_llama_cpp(tiny, packed, door, stepwise):
    assert packed.distance(door(tiny.packed, tiny.ids, exact=False, stepwise=stepwise)) <= packed.tolerance


def test_transformers_fuses_the_families_that_the_manual_says(tiny):
    model = python_door.load(tiny.packed)
    with python_door.calls_of(type(model.lm_head)) as linear_calls:
        python_door.run(model, tiny.ids[:40], stepwise=True, first=38)
    only_the_head = len(linear_calls) == 3
    assert only_the_head == (tiny.case.model_type not in ("gemma4_text", "gpt_oss", "lfm2", "gpt2"))


SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}


@pytest.mark.parametrize(
    ("name", "model_type", "vision", "original_format"),
    [
        ("qwen35moe", "qwen3_5_moe", QWEN_VISION, False),
        ("gemma3", "gemma3", SIGLIP, True),
        ("gemma4", "gemma4", SIGLIP, True),
    ],
)
def test_a_multimodal_checkpoint_converts_to_its_text_model(name, model_type, vision, original_format, tmp_path):
    text = families.build(families.CASES[name], tmp_path / "text")
    config = transformers.AutoConfig.for_model(model_type, text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path / "whole", save_original_format=original_format)
    families.save_tokenizer(tmp_path / "whole")
    for folder in ["text", "whole"]:
        packwise("convert", tmp_path / folder, "-o", tmp_path / f"{folder}.gguf", "--type", "F32")
    assert np.array_equal(*(logits(tmp_path / f"{folder}.gguf", range(40)) for folder in ["text", "whole"]))


def test_the_gpu_gives_the_dense_model(tiny):
    """One run takes the kernels for many tokens and then those for a few, because a software adapter is slow."""
    ours = gpu.logits(tiny.float32, tiny.ids, "--exact", "--step", len(tiny.ids) - 1)
    assert mean_kl(tiny.dense, ours) < 1e-8
    np.testing.assert_allclose(ours, tiny.dense, atol=2e-3)


def test_a_torch_device_gives_the_float32_logits_of_the_packed_file(tiny):
    """Without a card, this is the code for MPS. It and CUDA's differ only in kernels, which test_devices.py has."""
    with devices.running_as("cuda" if devices.DEVICE == "cuda" else "mps"):
        model = python_door.load(tiny.packed, device_map=devices.DEVICE)
        ours = python_door.run(model, tiny.ids, stepwise=True, first=len(tiny.ids) - 1)
    assert mean_kl(logits(tiny.packed, tiny.ids, "--exact"), ours) < 1e-8
