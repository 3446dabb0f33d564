"""`save_pretrained` and `from_pretrained` for packed models, and their state dicts."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM

import packwise
from support import ROOT, door, families, mean_kl

IDS = list(range(3, 280, 23))
TEXT = {"vocab_size": 9000, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 4}
WHISPER = {"vocab_size": 9000, "d_model": 64, "num_mel_bins": 8, "max_source_positions": 6, "pad_token_id": 0}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 96}

MODELS = {
    "smolvlm": (
        "AutoModelForImageTextToText",
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": VISION,
            "image_token_id": 1,
            "pad_token_id": 0,
        },
        {"input_ids": torch.tensor([[5, 1, 1, 1, 1, 7]]), "pixel_values": torch.ones(1, 1, 3, 16, 16)},
    ),
    "granitemoe": (
        "AutoModelForCausalLM",
        TEXT | {"num_local_experts": 3, "tie_word_embeddings": True},
        {"input_ids": torch.tensor([IDS])},
    ),
    "whisper": (
        "AutoModelForSpeechSeq2Seq",
        WHISPER,
        {"input_features": torch.ones(1, 8, 12), "decoder_input_ids": torch.tensor([IDS])},
    ),
    # Its pooling head is an nn.MultiheadAttention.
    "siglip_vision_model": ("AutoModel", VISION, {"pixel_values": torch.ones(1, 3, 16, 16)}),
}


def stored_config(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


@pytest.mark.parametrize("weights", ["uint8", "float"])
@pytest.mark.parametrize("name", MODELS)
def test_any_packed_model_saves_and_loads_with_the_same_bits(name, weights, tmp_path):
    auto, settings, inputs = getattr(transformers, MODELS[name][0]), *MODELS[name][1:]
    torch.manual_seed(0)
    auto.from_config(transformers.AutoConfig.for_model(name, **settings)).save_pretrained(tmp_path / "dense")
    model = auto.from_pretrained(tmp_path / "dense")
    report = packwise.pack(model, "Q4_0", weights=weights)
    model.save_pretrained(tmp_path / "packed", max_shard_size="200KB")
    assert set(stored_config(tmp_path / "packed")["tensors"].values()) == {"Q4_0"}
    assert sum(file.stat().st_size for file in tmp_path.glob("packed/*.safetensors")) < 1.2 * report.bytes_after

    loaded, problems = auto.from_pretrained(tmp_path / "packed", output_loading_info=True)
    assert not any(problems.values())
    assert (loaded.packing_report.packed, loaded.get_memory_footprint()) == (
        report.packed,
        model.get_memory_footprint(),
    )
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded(**inputs)[0], model(**inputs)[0], rtol=0, atol=0)


@pytest.mark.parametrize("weights", ["uint8", "float"])
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen35moe", "gpt2", "gpt-oss"])
def test_a_model_from_a_gguf_file_saves_with_a_layer_unpacked(family_gguf, name, weights, tmp_path):
    model = door.load(family_gguf(name), exact=True, weights=weights)
    packwise.unpack(model, "*.1")
    model.save_pretrained(tmp_path)
    assert isinstance(model.config.quantization_config, transformers.GgufConfig)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert door.packed_names(loaded) == door.packed_names(model)
    assert loaded.lm_head.weight.dtype == model.lm_head.weight.dtype
    assert mean_kl(door.run(model, IDS), door.run(loaded, IDS)) < 1e-8
    assert door.packed_names(transformers.AutoModel.from_pretrained(tmp_path))


def test_how_a_checkpoint_computes_and_reads_can_be_chosen_as_it_loads(family_gguf, tmp_path):
    door.load(family_gguf("llama")).save_pretrained(tmp_path)
    with door.enabled(exact=True, weights="float"):
        enabled = AutoModelForCausalLM.from_pretrained(tmp_path)
    settings = packwise.PackConfig(exact=True, weights="float")
    with pytest.warns(UserWarning, match="loading attributes"):
        configured = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=settings)
    heads = [model.lm_head for model in (enabled, configured, AutoModelForCausalLM.from_pretrained(tmp_path))]
    assert [(head.exact, head.weight.dtype) for head in heads] == [(True, torch.float32)] * 2 + [(False, torch.uint8)]


@pytest.mark.parametrize("weights", ["uint8", "float"])
def test_trainer_trains_a_new_head_and_resumes_from_its_packed_checkpoint(family_gguf, weights, tmp_path):
    def trained(resume=None):
        torch.manual_seed(0)
        model = door.load(family_gguf("llama"), auto="AutoModelForSequenceClassification", weights=weights)
        settings = transformers.TrainingArguments(
            tmp_path, max_steps=3, save_steps=2, learning_rate=0.1, use_cpu=True, disable_tqdm=True
        )
        transformers.Trainer(model, settings, train_dataset=[{"input_ids": IDS, "labels": 1}]).train(resume)
        assert len(door.packed_names(model)) == 15
        return model.eval()(torch.tensor([IDS])).logits

    logits = trained()
    assert logits[0, 1] > logits[0, 0] + 1
    torch.testing.assert_close(trained(str(tmp_path / "checkpoint-2")), logits)


def test_a_model_with_nothing_left_packed_saves_as_a_dense_checkpoint(family_gguf, tmp_path):
    model = door.load(family_gguf("qwen35moe"))
    packwise.unpack(model)
    model.save_pretrained(tmp_path)
    assert stored_config(tmp_path) is None
    assert mean_kl(door.run(model, IDS), door.run(AutoModelForCausalLM.from_pretrained(tmp_path), IDS)) < 1e-8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config["tensors"].update({"lm_head.weight": "Q4_0"}), "lm_head.weight as Q4_0 blocks"),
        (lambda config: config["input_orders"].update({"lm_head.weight": [[1, 65]]}), "does not permute"),
        (lambda config: config["tensors"].pop("lm_head.weight"), "ignore_mismatched_sizes"),
        (lambda config: config.pop("tensors"), "delete that entry"),
    ],
)
def test_a_config_that_does_not_fit_the_blocks_is_refused(family_gguf, tmp_path, change, message):
    door.load(family_gguf("llama")).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    change(config["quantization_config"])
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises((ValueError, RuntimeError), match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_uint8_blocks_of_another_type_or_order_are_refused(family_gguf, tmp_path):
    def packed(kind, seed):
        torch.manual_seed(seed)
        packwise.pack(model := nn.Sequential(nn.Linear(256, 64)), kind)
        return model

    state, x = packed("Q4_K", 0).state_dict(), torch.ones(256)
    unlabelled = safetensors.torch.load(safetensors.torch.save(state))
    for each, message in ((state, "holds Q4_K, but this model's weight holds Q4_0"), (unlabelled, "not hold Q4_0")):
        with pytest.raises(RuntimeError, match=message):
            packed("Q4_0", 1).load_state_dict(each)
        (same := packed("Q4_K", 1)).load_state_dict(each)
        assert torch.equal(same(x), packed("Q4_K", 0)(x))

    # GGUF permutes the rows of Llama's queries and keys.
    from_file = door.load(family_gguf("llama")).model.layers[0].self_attn
    model = families.build(families.CASES["llama"], tmp_path)
    packwise.pack(model, "Q8_0")
    with pytest.raises(RuntimeError, match=r"q_proj.weight. holds Q8_0 with its rows in order"):
        model.model.layers[0].self_attn.load_state_dict(from_file.state_dict())
    unlabelled = safetensors.torch.load(safetensors.torch.save(from_file.q_proj.state_dict()))
    with pytest.raises(RuntimeError, match="does not say whether its rows"):
        door.load(family_gguf("llama")).model.layers[1].self_attn.q_proj.load_state_dict(unlabelled)
    np.testing.assert_array_equal(from_file.v_proj.weight, model.model.layers[0].self_attn.v_proj.weight)


def test_importing_packwise_is_enough_to_load_one(family_gguf, tmp_path):
    door.load(family_gguf("llama")).save_pretrained(tmp_path)
    script = "import packwise, transformers; print(transformers.AutoModelForCausalLM.from_pretrained('.').lm_head.kind)"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment).strip() == b"Q8_0"
