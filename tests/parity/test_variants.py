"""Other classes and older files of the families that test_architectures.py has, and the rest of what is done with them."""

import copy
import dataclasses
import functools
import json
import re
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import packwise as package
from support import door, families, logits, mean_kl, packers, packwise, refusal
from support.awkward_files import F32, rewrite, u32
from support.layouts import Layout
from support.server import serve


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gives a case's model, its checkpoint's folder, its float32 file, and its logits for some ids."""

    @functools.cache
    def build(name):
        case, folder = (families.CASES | families.VARIANTS)[name], tmp_path_factory.mktemp("tiny")
        model, ids = families.build(case, folder), families.encode(folder, families.TEXT)
        packwise("convert", folder, "-o", path := folder.with_suffix(".gguf"), "--type", "F32")
        return SimpleNamespace(case=case, model=model, folder=folder, path=path, ids=ids, dense=door.run(model, ids))

    return build


def assert_same_in_both_doors(path, tiny):
    assert mean_kl(tiny.dense, logits(path, tiny.ids, "--exact")) < 1e-8
    model = door.load(path, exact=True)
    with door.calls_of(type(model.lm_head)) as linear_calls:
        ours = door.run(model, tiny.ids, stepwise=True, first=len(tiny.ids) - 2)
    assert mean_kl(tiny.dense, ours) < 1e-8
    assert len(linear_calls) == 3, "every layer is fused"


@pytest.mark.parametrize("name", families.VARIANTS)
def test_a_variant_gives_the_dense_models_logits_here_and_in_llama_cpp(built, name):
    tiny = built(name)
    assert_same_in_both_doors(tiny.path, tiny)
    families.check_peer(tiny.case, tiny.path, tiny.ids, tiny.dense)


def replacing(tiny, old_tensors, new_tensor, parameter):
    """An edit that gives each layer one parameter as it is, in place of the tensors that it was split into."""

    def edit(tensors):
        for layer, module in enumerate(tiny.model.model.layers):
            if all([tensors.pop(f"blk.{layer}.{name}.weight", None) for name in old_tensors]):  # noqa: C419 (pops all)
                tensors[f"blk.{layer}.{new_tensor}.weight"] = module.get_parameter(parameter).detach().numpy(), F32

    return edit


def test_an_older_deepseek_file_with_attn_kv_b_is_the_same_model(built, tmp_path):
    tiny, sizes = built("deepseek-v3"), {"head_count_kv": u32(4), "key_length": u32(96), "value_length": u32(48)}
    keys = {
        f"deepseek2.attention.{key}": size
        for key, size in (sizes | dict.fromkeys(["key_length_mla", "value_length_mla"])).items()
    }
    edit = replacing(tiny, ["attn_k_b", "attn_v_b"], "attn_kv_b", "self_attn.kv_b_proj.weight")
    rewrite(tiny.path, path := tmp_path / "old.gguf", keys, edit)
    assert_same_in_both_doors(path, tiny)
    families.check_peer(tiny.case, path, tiny.ids, tiny.dense)

    packwise("convert", path, "-o", packed := tmp_path / "packed.gguf", "--type", "Q8_0")
    assert door.load(packed).model.layers[0].self_attn.kv_b_proj.weight.dtype == torch.uint8
    assert mean_kl(door.run(door.load(packed, dense=True), tiny.ids), logits(packed, tiny.ids, "--exact")) < 1e-8
    assert np.array_equal(logits(packed, tiny.ids), logits(packed, tiny.ids, "--step", 5))


def test_an_older_qwen3next_file_with_ssm_in_is_the_same_model(built, tmp_path):
    tiny = built("qwen3next")
    edit = replacing(tiny, ["attn_qkv", "attn_gate"], "ssm_in", "linear_attn.in_proj_qkvz.weight")
    rewrite(tiny.path, path := tmp_path / "old.gguf", edit=edit)
    assert_same_in_both_doors(path, tiny)
    families.check_peer(tiny.case, path, tiny.ids, tiny.dense)


def test_a_ministral_file_that_names_its_mscale_is_the_same_model(built, tmp_path):
    """llama.cpp's converter stores `mscale_all_dim`, where ours stores the magnitude that follows from it."""
    tiny, one = built("mistral3"), (1.0, gguf.GGUFValueType.FLOAT32, None)
    keys = {"mistral3.rope.scaling.attn_factor": None, "mistral3.rope.scaling.yarn_log_multiplier": one}
    rewrite(tiny.path, path := tmp_path / "theirs.gguf", keys)
    assert_same_in_both_doors(path, tiny)
    families.check_peer(tiny.case, path, tiny.ids, tiny.dense)


def changed_checkpoint(tiny, folder, edit_tensors, edit_config):
    folder.mkdir()
    save_file(edit_tensors(load_file(tiny.folder / "model.safetensors")), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(edit_config(json.loads((tiny.folder / "config.json").read_text()))))
    families.save_tokenizer(folder)
    return folder


def test_a_multimodal_ministral_converts_to_its_text_model(built, tmp_path):
    tiny, tower = built("mistral3"), {"vision_tower.ln_pre.weight": torch.ones(8)}
    folder = changed_checkpoint(
        tiny,
        tmp_path / "whole",
        lambda tensors: {f"language_model.{name}": values for name, values in tensors.items()} | tower,
        lambda config: {"model_type": "mistral3", "text_config": config},
    )
    packwise("convert", folder, "-o", path := tmp_path / "whole.gguf", "--type", "F32")
    assert np.array_equal(logits(path, tiny.ids), logits(tiny.path, tiny.ids))


def test_an_fp8_kv_b_proj_is_split_as_its_values_are(built, tmp_path):
    tiny = built("deepseek-v3")

    def rounded(tensors, *, stored):
        for name in [name for name in tensors if "kv_b_proj" in name]:
            codes, scales = (4 * tensors[name]).to(torch.float8_e4m3fn), torch.tensor([[0.25], [0.5], [1], [0.125]])
            values = codes.float() * scales.repeat_interleave(128, 0)[: len(codes)]
            tensors |= {name: codes, f"{name}_scale_inv": scales} if stored else {name: values}
        return tensors

    fp8, results = {"quant_method": "fp8", "weight_block_size": [128, 128]}, []
    for stored, settings in [(True, {"quantization_config": fp8}), (False, {})]:
        edit = functools.partial(rounded, stored=stored)
        folder = changed_checkpoint(tiny, tmp_path / str(stored), edit, settings.__ror__)
        packwise("convert", folder, "-o", path := folder.with_suffix(".gguf"), "--type", "F32")
        results.append(logits(path, tiny.ids))
    assert np.array_equal(*results)


@pytest.mark.parametrize("name", ["glm4moe", "deepseek-v3"])
def test_an_mtp_block_that_follows_the_layers_is_converted_and_drafts(built, name, tmp_path):
    """The block adds nothing to its input, which is the token's embedding, and neither do the model's layers."""
    tiny, hidden = built(name), families.DECODER["hidden_size"]

    def with_block(tensors):
        tensors = {key: values * ("o_proj" not in key and "down_proj" not in key) for key, values in tensors.items()}
        tensors["lm_head.weight"][258:] = 0  # The ids that pad the vocabulary are never drafted.
        block = {key.split(".", 3)[3]: values.clone() for key, values in tensors.items() if ".layers.1." in key}
        block |= {"enorm.weight": torch.ones(hidden), "hnorm.weight": torch.ones(hidden)}
        block |= {
            "eh_proj.weight": torch.eye(hidden, 2 * hidden),
            "shared_head.norm.weight": tensors["model.norm.weight"].clone(),
        }
        return tensors | {f"model.layers.2.{key}": values for key, values in block.items()}

    folder = changed_checkpoint(tiny, tmp_path / "model", with_block, {"num_nextn_predict_layers": 1}.__ror__)
    packwise("convert", folder, "-o", path := tmp_path / "model.gguf", "--type", "F32")
    flags = ("run", path, "Hello", "--raw", "-n", 12, "--temp", 0, "-v", "--speculate")
    plain, drafted = (packwise(*flags, how, env={"PACKWISE_TUNING": "off"}) for how in ("off", "mtp"))
    accepted, checked = re.search(r"(\d+) of (\d+) draft tokens accepted", drafted.stderr).groups()
    assert drafted.stdout == plain.stdout
    assert int(accepted) >= int(checked) - 1 > 1  # A draft that ends the reply does not count as accepted.
    case = dataclasses.replace(tiny.case, in_old_peer=name == "glm4moe")
    families.check_peer(case, path, tiny.ids, logits(path, tiny.ids, "--exact"))


@pytest.mark.parametrize("name", ["deepseek-v3", "nemotron_h", "deepseek4", "qwen4exp"])
def test_each_kind_of_state_is_restored_from_the_disk_cache(built, name, tmp_path):
    def reply(prompt):
        with serve(built(name).path, "--disk-cache", tmp_path) as server:
            return server.complete(prompt, max_tokens=8, logprobs=0)

    computed, restored = reply(families.TEXT * 2), reply(families.TEXT * 2)
    assert [each.usage.prompt_tokens_details.cached_tokens > 128 for each in (computed, restored)] == [False, True]
    assert restored.choices[0].logprobs == computed.choices[0].logprobs


@pytest.mark.parametrize("name", ["deepseek-v3", "granitehybrid", "deepseek4", "qwen4exp"])
def test_sequences_that_share_a_batch_give_what_they_give_alone(built, name):
    prompts = [families.TEXT[:length] for length in (3, 45, 90)]
    with serve(built(name).path) as server:
        together = server.complete(prompts, max_tokens=8, logprobs=0).choices
    with serve(built(name).path) as server:
        alone = [server.complete(prompt, max_tokens=8, logprobs=0).choices[0] for prompt in prompts]
    assert [choice.logprobs for choice in together] == [choice.logprobs for choice in alone]


@pytest.mark.parametrize("name", ["deepseek-v3", "nemotron_h_moe", "deepseek4", "qwen4exp"])
def test_a_file_is_quantized_with_its_imatrix_and_compared(built, name, tmp_path):
    tiny, text, imatrix = built(name), tmp_path / "text.txt", tmp_path / "imatrix.gguf"
    text.write_text(families.TEXT * 3)
    packwise("imatrix", tiny.path, "--file", text, "--ctx", 64, "-o", imatrix)
    packwise("convert", tiny.path, "-o", packed := tmp_path / "packed.gguf", "--type", "Q5_K_M", "--imatrix", imatrix)
    assert mean_kl(tiny.dense, logits(packed, tiny.ids)) < 0.3
    assert "KL" in packwise("compare", tiny.path, packed, "--file", text, "--ctx", 64).stdout


def test_deepseek_v4_sees_several_heavily_compressed_entries(built):
    tiny = built("deepseek4")
    ids = (tiny.ids * 4)[:400]
    ours = logits(tiny.path, ids, "--exact")
    assert mean_kl(door.run(tiny.model, ids), ours) < 1e-8
    assert np.array_equal(ours, logits(tiny.path, ids, "--exact", "--step", 37))
    families.check_peer(tiny.case, tiny.path, ids, ours)


def test_deepseek_v4_converts_as_it_is_published(built, tmp_path):
    """Its config has older spellings, its experts are MXFP4, and its other matrices FP8 with powers of two as scales."""
    tiny, random = built("deepseek4"), np.random.default_rng(0)
    stored, dense = (load_file(tiny.folder / "model.safetensors") for _ in range(2))
    for name in [name for name in stored if re.search(r"\.(w[123]|wq_a|wo_a)\.weight", name)]:
        is_expert = ".experts." in name
        packer = packers.mxfp4("") if is_expert else packers.fp8([32, 32], exponents=True)
        pieces, values = packer(random, stored[name].shape)
        codes, dense[name] = torch.as_tensor(pieces[""]), torch.tensor(values, dtype=torch.float32)
        stored[name] = codes.view(torch.int8) if is_expert else codes
        stored[name.replace(".weight", ".scale")] = torch.tensor(pieces["_scale"]).view(torch.float8_e8m0fnu)

    def older(config):
        newer = ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor")
        return {name: value for name, value in config.items() if name not in newer} | {
            "compress_ratios": [0, 128, 4, 0],
            "num_hash_layers": 1,
            "qk_rope_head_dim": 24,
            "rope_scaling": {"type": "yarn", "factor": 8, **families.ORIGINAL},
            "expert_dtype": "fp4",
            "quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]},
        }

    stored = {name.removeprefix("model."): values for name, values in stored.items()}
    results = []
    for name, tensors, edit in [("published", stored, older), ("dense", dense, dict)]:
        folder = changed_checkpoint(tiny, tmp_path / name, lambda _, tensors=tensors: tensors, edit)
        packwise("convert", folder, "-o", path := folder.with_suffix(".gguf"), "--type", "F32")
        results.append(logits(path, tiny.ids))
    assert np.array_equal(*results)


def test_a_table_that_names_no_expert_is_refused(built, tmp_path):
    name = "blk.0.ffn_gate_tid2eid.weight"
    rewrite(built("deepseek4").path, path := tmp_path / "bad.gguf", edit=lambda tensors: tensors[name][0].fill(8))
    assert name in refusal("logits", path, "--ids", "1", "-o", tmp_path / "logits.npy")


def test_a_qwen4exp_file_with_fused_tensors_is_the_same_model(built, tmp_path):
    tiny, layout = built("qwen4exp"), Layout(built("qwen4exp").path)
    rules = {f"hc_{block}_down_inject": [f"hc_{block}_down", f"hc_{block}_inject"] for block in ("attn", "ffn")}
    layout.fuse(rules=rules | {"attn_qkv_gate": ["attn_qkv", "attn_gate"]}).write(path := tmp_path / "fused.gguf")
    assert mean_kl(tiny.dense, logits(path, tiny.ids, "--exact")) < 1e-8
    assert mean_kl(tiny.dense, door.run(door.load(path, exact=True), tiny.ids)) < 1e-8
    families.check_peer(tiny.case, path, tiny.ids, tiny.dense)


def test_the_hash_multipliers_of_a_checkpoint_take_the_place_of_those_from_its_seed(built, tmp_path):
    tiny = built("qwen4exp")
    folder = changed_checkpoint(tiny, tmp_path / "model", dict, {"seed": 8}.__ror__)
    packwise("convert", folder, "-o", path := tmp_path / "model.gguf", "--type", "F32")
    assert np.array_equal(logits(path, tiny.ids), logits(tiny.path, tiny.ids))


SPLIT_PARAMETERS = ["deepseek-v3", "qwen3next", "granitehybrid", "nemotron_h_moe", "deepseek4", "qwen4exp"]


@pytest.mark.parametrize("name", SPLIT_PARAMETERS)
def test_a_model_that_is_saved_from_transformers_is_the_converted_one(built, name, tmp_path):
    tiny = built(name)
    package.save_gguf(tiny.model, door.tokenizer(tiny.path), path := tmp_path / "saved.gguf", kind="F32")
    assert mean_kl(tiny.dense, logits(path, tiny.ids, "--exact")) < 1e-8

    packwise("convert", tiny.path, "-o", packed := tmp_path / "packed.gguf", "--type", "Q8_0")
    package.save_gguf(door.load(packed, weights="float"), door.tokenizer(packed), path := tmp_path / "again.gguf")
    assert np.array_equal(logits(path, tiny.ids), logits(packed, tiny.ids))


@pytest.mark.parametrize("name", SPLIT_PARAMETERS)
def test_a_model_that_is_packed_in_memory_runs_fused_as_it_does_unfused(built, name):
    tiny = built(name)
    package.pack(model := copy.deepcopy(tiny.model), "Q8_0", exact=True)
    with model.model.layers[1].register_forward_hook(lambda *_: None):
        fused = door.run(model, tiny.ids)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert mean_kl(fused, door.run(model, tiny.ids)) < 1e-8
    assert not any(value.is_floating_point() for key, value in model.named_parameters() if ".experts." in key)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("smollm3", {"no_rope_layers": [1, 0, 1, 1]}),
        ("qwen3next", {"mlp_only_layers": [0]}),
        ("lfm2moe", {"routed_scaling_factor": 2.0}),
        ("glm4moe", {"n_group": 3}),
        ("glm4moe", {"topk_group": 1}),
        ("laguna", {"mlp_layer_types": ["sparse", "dense", "sparse"]}),
        ("laguna", {"moe_router_logit_softcapping": 5.0}),
        ("deepseek-v3", {"rope_interleave": False}),
        ("deepseek-v2", {"topk_method": "noaux_tc"}),
        ("granitehybrid", {"time_step_limit": [0.0, 0.1]}),
        ("granitehybrid", {"mamba_n_groups": 3}),
        ("nemotron_h_moe", {"layers_block_type": ["mlp", "moe"]}),
        ("deepseek4", {"scoring_func": "sigmoid"}),
        ("deepseek4", {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 128}}),
        ("deepseek4", {"mlp_layer_types": ["moe", "hash_moe", "moe"]}),
        ("qwen4exp", {"output_gate_type": "silu"}),
        ("qwen4exp", {"ple_layer_ids": [1, 2]}),
        ("qwen4exp", {"indexer_budget": 35}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_setting_that_cannot_be_kept_is_refused_by_name(built, name, settings, tmp_path):
    folder = changed_checkpoint(built(name), tmp_path / "model", dict, settings.__ror__)
    assert next(iter(settings)) in refusal("convert", folder, "-o", tmp_path / "model.gguf")
