"""Configs, tokenizers and models from GGUF files, through transformers' own calls."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from packwise._integrations import hf
from packwise._modules import PackedEmbedding, PackedLinear
from support import ROOT, awkward_files, door, families, logits, mean_kl, packwise
from support.hub import MockHub

IDS = list(range(3, 1000, 23))
TEXT = "<|im_start|>user\nIn  1871,   Lord Rayleigh's café cost $12.50 🙂<|im_end|>\n"


def is_packed(model):
    return any(parameter.dtype == torch.uint8 for parameter in model.parameters())


def test_the_ordinary_class_holds_the_files_own_bytes(shaped):
    path = shaped("tiny-llama")
    model, file = door.load(path), gguf.GGUFReader(path)
    assert type(model) is transformers.LlamaForCausalLM
    assert model.dtype == torch.float32
    assert type(model.model.embed_tokens) is PackedEmbedding
    assert {type(module) for module in model.modules() if isinstance(module, torch.nn.Linear)} == {PackedLinear}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert sum(parameter.nbytes for parameter in model.parameters()) == sum(t.n_bytes for t in file.tensors)
    # Only views of one mapping lie as far apart as the tensors do in the file.
    offsets, layer = {tensor.name: tensor.data_offset for tensor in file.tensors}, model.model.layers[3]
    distance = layer.self_attn.q_proj.weight.data_ptr() - model.lm_head.weight.data_ptr()
    assert distance == offsets["blk.3.attn_q.weight"] - offsets["token_embd.weight"]


def test_writing_to_a_weight_changes_only_that_model(shaped, tmp_path):
    path = shutil.copy(shaped("tiny-llama"), tmp_path)
    model, other = door.load(path), door.load(path)
    expected = door.run(model, IDS)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert not door.run(model, IDS).any()
    np.testing.assert_array_equal(door.run(other, IDS), expected)
    assert (tmp_path / "tiny-llama.gguf").read_bytes() == shaped("tiny-llama").read_bytes()


def test_a_trained_model_runs_from_the_file_alone(smollm2_q4_1):
    options = {"model": str(smollm2_q4_1.parent), "model_kwargs": {"gguf_file": smollm2_q4_1.name}}
    with door.enabled(exact=True):
        chat = transformers.pipeline("text-generation", **options, device="cpu")
    assert is_packed(chat.model)
    reply = chat([{"role": "user", "content": "Hello"}], max_new_tokens=8, do_sample=False)[0]["generated_text"][-1]
    assert reply["content"] == packwise("run", smollm2_q4_1, "Hello", "--temp", 0, "-n", 8, "--exact").stdout.strip()
    assert chat.tokenizer.eos_token_id in np.ravel(chat.model.generation_config.eos_token_id)

    ids = chat.tokenizer(TEXT).input_ids
    assert ids == json.loads(packwise("tokenize", smollm2_q4_1, "--file", "-", "--json", stdin=TEXT).stdout)
    assert chat.tokenizer.decode(ids) == TEXT
    float32 = logits(smollm2_q4_1, ids, "--exact")
    assert mean_kl(float32, door.run(chat.model, ids)) < 1e-8
    assert mean_kl(float32, door.run(door.load(smollm2_q4_1), ids)) < 2 * mean_kl(float32, logits(smollm2_q4_1, ids))


def test_options_reach_the_config_and_the_tokenizer(shaped):
    config = door.load(shaped("tiny-llama"), auto="AutoConfig", use_cache=False)
    assert (config.model_type, config.num_key_value_heads, config.use_cache) == ("llama", 2, False)
    assert door.tokenizer(shaped("tiny-llama"), padding_side="left").padding_side == "left"
    assert door.load(shaped("tiny-llama"), attn_implementation="eager").config._attn_implementation == "eager"


def test_the_files_sampling_settings_are_the_generation_config(shaped, tmp_path):
    number = gguf.GGUFValueType.FLOAT32
    keys = {"general.sampling.temp": (0.5, number, None), "general.sampling.top_k": awkward_files.u32(20)}
    awkward_files.rewrite(shaped("tiny-llama"), tmp_path / "model.gguf", keys)
    settings = door.load(tmp_path / "model.gguf").generation_config
    assert (settings.do_sample, settings.temperature, settings.top_k) == (True, 0.5, 20)
    assert sorted(settings.eos_token_id) == [1021, 1023]
    assert not door.load(shaped("tiny-llama")).generation_config.do_sample


def test_awkward_files_behave_as_in_the_binary(awkward):
    folder, cases = awkward
    clean = {name: door.run(door.load(folder / name), IDS) for name in {case.get("same_as") for case in cases} if name}
    for case in cases:
        path = folder / case["file"]
        if "same_as" in case:
            assert np.array_equal(door.run(door.load(path), IDS), clean[case["same_as"]]), case
        elif "error" in case:
            with pytest.raises(ValueError, match=re.compile(case["error"], re.IGNORECASE)):
                door.load(path)
        else:
            assert mean_kl(logits(path, IDS, "--exact"), door.run(door.load(path, exact=True), IDS)) < 1e-8, case


def test_every_shard_is_downloaded(awkward, tmp_path, monkeypatch):
    folder, hub = awkward[0], MockHub()
    hub.repositories["someone/Split-GGUF"] = {f"Q4/{p.name}": p.read_bytes() for p in folder.glob("split-*")}
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.endpoint)
    template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    options = {"gguf_file": "Q4/split-00002-of-00003.gguf", "cache_dir": tmp_path, "token": False}
    try:
        with door.enabled(weights="float"):
            commit = hub.commit("someone/Split-GGUF")
            model = AutoModelForCausalLM.from_pretrained("someone/Split-GGUF", revision=commit, **options)
            assert model.name_or_path == "someone/Split-GGUF/Q4/split-00002-of-00003.gguf"
            del options["gguf_file"]
            again = AutoModelForCausalLM.from_pretrained(model.name_or_path, revision=commit, **options)
            assert door.packed_names(again) == door.packed_names(model) != set()
    finally:
        hub.close()
    np.testing.assert_array_equal(door.run(model, IDS), door.run(door.load(folder / "clean-llama.gguf"), IDS))


def test_a_dequantized_model_trains_and_saves(awkward, tmp_path):
    path = awkward[0] / "rope-factors.gguf"
    model, ids = door.load(path, dense=True), torch.tensor([IDS])
    assert not is_packed(model)
    assert mean_kl(logits(path, IDS, "--exact"), door.run(model, IDS)) < 1e-8
    projection = door.load(path).model.layers[0].self_attn.q_proj
    assert torch.equal(projection.dequantize(), model.model.layers[0].self_attn.q_proj.weight)

    loss = model(ids, labels=ids).loss
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert model(ids, labels=ids).loss < loss
    model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(door.run(AutoModelForCausalLM.from_pretrained(tmp_path), IDS), door.run(model, IDS))


def test_other_heads_share_the_packed_body(shaped):
    path, ids = shaped("tiny-llama"), torch.tensor([IDS])
    states = door.load(path).model(ids).last_hidden_state
    assert torch.equal(door.load(path, auto="AutoModel")(ids).last_hidden_state, states)
    classifier = door.load(path, auto="AutoModelForSequenceClassification")
    assert [name for name, value in classifier.named_parameters() if value.requires_grad] == ["score.weight"]
    torch.testing.assert_close(classifier(ids).logits, classifier.score(states[:, -1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 5}, "no tensors for.*layers.4"),
        ({"num_hidden_layers": 3}, "no place for.*blk.3"),
        ({"intermediate_size": 256}, "ffn_gate.*shape"),
    ],
)
def test_a_config_that_does_not_fit_the_file_is_refused(shaped, change, message):
    with pytest.raises(ValueError, match=message):
        door.load(shaped("tiny-llama"), **change)


def test_disable_gives_back_the_stock_loader(shaped):
    path = shaped("tiny-llama")
    with door.enabled(), door.enabled(exact=True):
        packed = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)
    stock = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)
    assert is_packed(packed)
    assert not is_packed(stock)
    assert mean_kl(door.run(stock, IDS), door.run(packed, IDS)) < 1e-8


def test_mapped_weights_are_never_offloaded(shaped):
    assert is_packed(door.load(shaped("tiny-llama"), device_map={"model": "disk", "lm_head": "disk"}))
    assert is_packed(door.load(shaped("tiny-llama"), device_map="auto", max_memory={"cpu": "1MB"}))


def foreign(case, architecture, folder, pair_rows=False, extra=()):
    """A Q8_0 file of an architecture that we do not describe, written and named by gguf-py, and its dense model."""
    model, path = families.build(case, folder), folder / "model.gguf"
    config, kinds = model.config, gguf.GGMLQuantizationType
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name("foreign")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_vocab_size(config.vocab_size)
    for parameter, tensor in model.state_dict().items():
        name, values = names.get_name(parameter, try_suffixes=(".weight", ".bias")), tensor.numpy()
        if values.ndim == 1:
            writer.add_tensor(name, values)
            continue
        blocks = gguf.quantize(values, kinds.Q8_0)
        values[:] = gguf.dequantize(blocks, kinds.Q8_0)
        if stack := re.search(r"(\d+)\.mlp\.experts\.(\w+)_proj", parameter):
            parts = stack[2].split("_")
            for part, rows in zip(parts, np.split(blocks, len(parts), axis=1), strict=True):
                writer.add_tensor(f"blk.{stack[1]}.ffn_{part}_exps.weight", rows.copy(), raw_dtype=kinds.Q8_0)
            continue
        if pair_rows and re.search("attn_[qk]", name):
            blocks = blocks.reshape(-1, 2, config.head_dim // 2, blocks.shape[1]).swapaxes(1, 2).reshape(blocks.shape)
        writer.add_tensor(name, blocks, raw_dtype=kinds.Q8_0)
    for name in extra:
        writer.add_tensor(name, np.ones(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path, model


STABLELM = families.Case("stablelm", {"head_dim": 16}), gguf.MODEL_ARCH.STABLELM
ARCEE = families.Case("arcee"), gguf.MODEL_ARCH.ARCEE
OLMOE = families.Case("olmoe", {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2}), gguf.MODEL_ARCH.OLMOE


@pytest.mark.parametrize("case", [STABLELM, ARCEE, OLMOE], ids=lambda case: case[0].model_type)
def test_the_original_config_loads_an_undescribed_architecture_packed(case, tmp_path):
    path, dense = foreign(*case, tmp_path, pair_rows=case is ARCEE)
    model, ids = door.load(path, exact=True, config=transformers.AutoConfig.from_pretrained(tmp_path)), IDS[:12]
    assert all(value.dtype == torch.uint8 for value in model.parameters() if value.numel() > 1000)
    assert mean_kl(door.run(dense, ids), door.run(model, ids, stepwise=True)) < 1e-8


def test_tensors_left_unmatched_are_listed(tmp_path):
    path, dense = foreign(*ARCEE, tmp_path, extra=["blk.0.mystery.weight", "blk.1.riddle.bias"])
    with pytest.raises(ValueError, match=r"blk\.0\.mystery\.weight, blk\.1\.riddle\.bias"):
        door.load(path, config=dense.config)
    with pytest.raises(ValueError, match="original model's config="):
        door.load(path)


def test_an_undescribed_architecture_goes_to_the_stock_loader(tmp_path):
    path, dense = foreign(*STABLELM, tmp_path)
    with pytest.warns(UserWarning, match=r"does not know 'stablelm'.*expand to [\d.]+ GB.*config="):
        model = door.load(path)
    assert torch.equal(model.lm_head.weight, dense.lm_head.weight)
    assert "_from_gguf" not in model.config.to_json_string()


def test_an_encoder_gives_the_dense_models_states(tmp_path):
    dense = families.build(families.ENCODER, tmp_path)
    packwise("convert", tmp_path, "-o", tmp_path / "bert.gguf", "--type", "F32")
    model = door.load(tmp_path / "bert.gguf", auto="AutoModel")
    ids = torch.tensor([[5, 6, 7, 8, 9], [10, 11, 12, 0, 0]])
    assert is_packed(model)
    for mask in (None, ids != 0):
        ours, theirs = (each(ids, attention_mask=mask).last_hidden_state for each in (model, dense))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("version", ["4.57.0", "5.26.0", "5.28.0.dev0"])
def test_other_versions_of_transformers_are_refused(version, monkeypatch):
    monkeypatch.setattr("transformers.__version__", version)
    specification = importlib.util.spec_from_file_location("adapter_again", hf.__file__)
    with pytest.raises(ImportError, match=f"{version} is installed.*pip install"):
        specification.loader.exec_module(importlib.util.module_from_spec(specification))


def test_a_files_path_is_a_models_name(family_gguf, tmp_path, monkeypatch):
    import peft

    path = shutil.copy(family_gguf("qwen3"), tmp_path)
    expected, ids = door.run(door.load(path), IDS[:9]), IDS[:9]
    # An adapter in the same folder is not part of the file.
    peft.get_peft_model(door.load(path), peft.LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path.parent)
    with door.enabled():
        for name in (path, Path(path), f"{tmp_path.name}/model.gguf"):
            for cls in (AutoModelForCausalLM, transformers.Qwen3ForCausalLM):
                np.testing.assert_array_equal(door.run(cls.from_pretrained(name), ids), expected)
        assert transformers.AutoConfig.from_pretrained(path).model_type == "qwen3"
        for auto in (transformers.AutoTokenizer, transformers.AutoProcessor):
            assert auto.from_pretrained(path).encode("he") == [257]
        assert is_packed(transformers.pipeline("text-generation", path, device="cpu").model)
        assert mean_kl(expected, door.run(AutoModelForCausalLM.from_pretrained(tmp_path), ids)) > 1e-3
        with pytest.raises(FileNotFoundError, match=r"there is no file .*other\.gguf"):
            AutoModelForCausalLM.from_pretrained(tmp_path / "other.gguf")


@pytest.mark.parametrize("call", ["enable()", "PackConfig()"])
def test_the_refusal_comes_before_any_import_that_another_version_lacks(call, tmp_path):
    (tmp_path / "transformers.py").write_text("__version__ = '4.57.0'")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT / "python")])}
    command = [sys.executable, "-c", f"import packwise; packwise.{call}"]
    assert b"4.57.0 is installed" in subprocess.run(command, env=environment, capture_output=True, check=False).stderr
