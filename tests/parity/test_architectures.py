"""Every family: a checkpoint that we converted gives the same logits in transformers, llama.cpp and each door."""

import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from support import BINARY, devices, families, gpu, logits, mean_kl, packwise, refusal
from support import door as python_door
from support.server import serve


def binary(path, ids, *, exact, stepwise):
    return logits(path, ids, *["--exact"] * exact, *["--step", 1] * stepwise)


def in_transformers(path, ids, *, exact, stepwise):
    model = python_door.load(path, exact=exact)
    large = {name: value for name, value in model.named_parameters() if value.ndim > 1 and value.numel() > 12_000}
    dense = [name for name, value in large.items() if value.dtype != torch.uint8]
    assert all(name.endswith(("kv_b_proj.weight", "position_bias")) for name in dense)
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

    peer = tiny.case.peer and families.peer_logits(tiny.case, tiny.packed, tiny.ids, float32=False)
    if peer is None:  # Rounding activations to eight bits should cost about what rounding weights did.
        return SimpleNamespace(distance=distance, tolerance=2 * distance(tiny.dense))
    return SimpleNamespace(distance=distance, tolerance=1.25 * distance(peer))


def test_llama_cpp_reads_our_file_as_the_same_model(tiny):
    families.check_peer(tiny.case, tiny.float32, tiny.ids, tiny.dense)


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


def test_a_quantized_kv_cache_stays_close_whatever_the_steps(tiny):
    flags = ("--exact", "--kv-type", "q8_0")
    if tiny.case.settings.get("head_dim") == 16:
        assert "16" in refusal("logits", tiny.float32, "--ids", "1", "-o", tiny.float32.with_suffix(".npy"), *flags)
        return
    ours = logits(tiny.float32, tiny.ids, *flags)
    assert 0 < np.median([mean_kl(*rows) for rows in zip(tiny.dense, ours, strict=True)]) < 1e-3
    assert np.array_equal(ours, logits(tiny.float32, tiny.ids, *flags, "--step", 7))


def test_speculation_and_prompt_reuse_change_no_token(tiny, monkeypatch):
    """The packed file drafts for the float32 one, so that some draft tokens are right and some are not."""
    monkeypatch.setenv("PACKWISE_TUNING", "off")

    def conversation(*flags):
        with serve(tiny.float32, *flags) as server:
            if "off" not in flags:
                server.complete(tiny.ids[:70], max_tokens=1)
            reply = server.complete(tiny.ids, max_tokens=24, logprobs=0, extra_body={"ignore_eos": True})
            return reply, server.metric("accepted_guesses_total")

    (plain, _), (reply, accepted) = conversation("--speculate", "off"), conversation("--speculate", tiny.packed)
    assert reply.choices[0].logprobs == plain.choices[0].logprobs
    assert accepted > 0
    assert reply.usage.prompt_tokens_details.cached_tokens > 0


def test_transformers_fuses_every_layer(tiny):
    model = python_door.load(tiny.packed)
    with python_door.calls_of(type(model.lm_head)) as linear_calls:
        python_door.run(model, tiny.ids[:40], stepwise=True, first=38)
    if not tiny.case.fuses_layers:
        mlp = next(module for module in model.modules() if type(module).__name__.endswith("MLP"))
        with python_door.calls_of(type(mlp)) as unfused_calls:
            python_door.run(model, tiny.ids[:3])
        assert not unfused_calls
        return
    outside_layers = 2 if tiny.case.settings.get("hidden_size_per_layer_input") else 1
    assert len(linear_calls) == 3 * outside_layers


def test_a_hook_on_any_module_of_a_layer_leaves_the_dense_models_logits(tiny):
    """Each hook unfuses the modules around it, so every smaller part that can be fused runs by itself."""
    model, ids = python_door.load(tiny.float32, exact=True), tiny.ids[:6]
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for name, module in [*layers[0].named_modules(), *layers[-1].named_modules()]:
        with module.register_forward_hook(lambda *_: None):
            ours = python_door.run(model, ids, stepwise=True, first=5)
        # transformers chooses LongRoPE's factors by the length, so short and long inputs differ.
        expected = python_door.run(model, ids) if "long" in str(tiny.case.settings) else tiny.dense[:6]
        np.testing.assert_allclose(ours, expected, atol=2e-3, err_msg=name)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_for_a_batch_gives_the_dense_models_logits(tiny, cache):
    ours = python_door.load(tiny.float32, exact=True)
    dense = python_door.load(tiny.float32, dense=True, attn_implementation="eager")
    for padding in (0, 3):
        ids = torch.tensor([tiny.ids[:30], tiny.ids[30:60]])
        mask = torch.ones_like(ids)
        mask[1, :padding] = 0
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        logits_of = [
            model.generate(ids, attention_mask=mask, cache_implementation=cache, **options).logits
            for model in (ours, dense)
        ]
        torch.testing.assert_close(*logits_of, atol=2e-3, rtol=0)


def test_keeping_a_few_logits_gives_the_last_ones(tiny):
    with torch.no_grad():
        kept = python_door.load(tiny.float32, exact=True)(torch.tensor([tiny.ids]), logits_to_keep=3).logits[0]
    np.testing.assert_allclose(kept, tiny.dense[-3:], atol=2e-3)


@pytest.mark.parametrize("name", ["qwen35", "gemma3", "gpt2"])
def test_the_engine_takes_embeddings_and_positions_as_transformers_does(name, tmp_path):
    dense, path = families.build(families.CASES[name], tmp_path / "model"), tmp_path / "model.gguf"
    packwise("convert", tmp_path / "model", "-o", path, "--type", "F32")
    # An image of 4 by 5 patches, and then text. Only Qwen3.5 has M-RoPE; the others read the first axis.
    image = torch.tensor([[2 + row % 2, 2 + row, 2 + 9 * column] for row in range(4) for column in range(5)])
    embeddings = torch.randn(20, dense.config.hidden_size, generator=torch.Generator().manual_seed(0))
    ids, after_image = torch.tensor([7, 8, 9]), image.max() + 1 + torch.arange(3)
    positions = torch.cat([image, after_image[:, None].expand(3, 3)]).T
    with torch.no_grad():
        expected = dense(
            inputs_embeds=torch.cat([embeddings, dense.get_input_embeddings()(ids)])[None],
            position_ids=positions[:, None] if name == "qwen35" else positions[:1],
            attention_mask=torch.ones(1, 23),
        ).logits[0]

    embeddings.numpy().tofile(tmp_path / "embeddings")
    image.numpy().astype(np.uint32).tofile(tmp_path / "positions")
    command = [
        BINARY.with_name("embeddings-input"),
        path,
        tmp_path / "embeddings",
        tmp_path / "positions",
        "7",
        "8",
        "9",
    ]
    ours = np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, np.float32)
    np.testing.assert_allclose(ours.reshape(expected.shape), expected, atol=2e-3)


def test_bert_runs_fused_and_gives_the_dense_models_states(tmp_path):
    dense = families.build(families.ENCODER, tmp_path)
    packwise("convert", tmp_path, "-o", tmp_path / "bert.gguf", "--type", "F32")
    ours = python_door.load(tmp_path / "bert.gguf", auto="AutoModel", exact=True)
    ids = torch.arange(24).view(2, 12)
    for mask in (torch.ones_like(ids), (ids < 20).long()):
        with torch.no_grad(), python_door.calls_of(type(ours.encoder.layer[0].output.dense)) as linear_calls:
            states = [model(ids, attention_mask=mask).last_hidden_state for model in (ours, dense)]
        assert not linear_calls
        torch.testing.assert_close(*states, atol=1e-4, rtol=0)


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
        model = python_door.load(tiny.packed, device_map=devices.DEVICE, exact=devices.DEVICE == "cuda")
        ours = python_door.run(model, tiny.ids, stepwise=True, first=len(tiny.ids) - 1)
    assert mean_kl(logits(tiny.packed, tiny.ids, "--exact"), ours) < 1e-8
