"""A quantized checkpoint converts to exactly the values of its dense twin."""

import dataclasses
import functools
import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file

from support import families, logits, mean_kl, packers, packwise, refusal, wide_model

CASES = families.CASES | {
    # It has every rearrangement of rows and columns, experts, and matrices with a handful of outputs.
    "hybrid": dataclasses.replace(
        families.CASES["qwen35moe"], settings=families.CASES["qwen35moe"].settings | {"moe_intermediate_size": 64}
    ),
    "gemma4-experts": dataclasses.replace(
        families.CASES["gemma4-experts"],
        settings=families.CASES["gemma4-experts"].settings | {"moe_intermediate_size": 64},
    ),
    "odd-vocabulary": dataclasses.replace(families.CASES["mixtral"], base=families.DECODER | {"vocab_size": 280}),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Gives a case's folder, and its tensors as they are saved or as the model has them."""

    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp("original")
        loaded = {name: values.numpy() for name, values in families.build(CASES[name], folder).state_dict().items()}
        return SimpleNamespace(folder=folder, tensors=load_file(folder / "model.safetensors"), loaded=loaded)

    return build


def save(model, folder, tensors, config=None, file="model.safetensors"):
    shutil.copytree(model.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    save_file({name: torch.as_tensor(values).clone().contiguous() for name, values in tensors.items()}, folder / file)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | ({"quantization_config": config} if config else {})))
    return folder


def convert(folder, kind="F32"):
    path = folder.with_name(f"{folder.name}-{kind}.gguf")
    packwise("convert", folder, "-o", path, "--type", kind)
    return path


def read(path):
    """Each tensor's type and values, with any scale beside it applied."""
    tensors = wide_model.read(path)
    for name in [name for name in tensors if name.endswith(".scale")]:
        kind, values = tensors[weight := name.replace(".scale", ".weight")]
        tensors[weight] = kind, values * tensors.pop(name)[1].reshape(*values.shape[:-2], 1, 1)
    return tensors


def assert_same_values(path, twin):
    ours, expected = read(path), read(twin)
    assert ours.keys() == expected.keys()
    for name, (_, values) in expected.items():
        assert np.array_equal(ours[name][1], values), name


def is_projection(name):
    return "proj" in name and "bias" not in name


def is_wide(name):
    """AWQ packs eight outputs together."""
    return is_projection(name) and not re.search(r"in_proj_[ab]\.", name)


def gptq(bits, **settings):
    return {"quant_method": "gptq", "bits": bits, "group_size": 32} | settings


def compressed(format, *groups):
    groups = {f"group_{number}": {"weights": weights} for number, weights in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "sparsity_config": {}}


def integers(bits, **settings):
    return {"type": "int", "num_bits": bits, "group_size": 32} | settings


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | settings


def by_turns(*choices):
    return lambda random, shape: choices[shape[-1] // 64 % len(choices)](random, shape)


PACKED, FLOAT8, FLOAT4 = "pack-quantized", {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
PER_TENSOR = packers.fp8([None, None], stored_as=lambda scales: scales.reshape(scales.shape[:-2]))
LINEAR_FORMATS = {
    "gptq": (packers.gptq(4, 32, bias=True), gptq(4, sym=True), "Q4_0"),
    "gptq-2": (packers.gptq(2, 32, symmetric=False), gptq(2), "Q4_0"),
    "gptq-3": (packers.gptq(3, 32, symmetric=False), gptq(3), "Q4_0"),
    "gptq-8": (packers.gptq(8, -1, g_idx=False), gptq(8, group_size=-1, desc_act=True), "Q8_0"),
    "gptq-desc-act": (packers.gptq(4, 32, symmetric=False, reordered=True), gptq(4, desc_act=True), None),
    "gptq-v2": (packers.gptq(4, 32, symmetric=False, v2=True), gptq(4, checkpoint_format="gptq_v2"), "Q5_0"),
    "gptq-partial-group": (packers.gptq(4, 128, g_idx=False), gptq(4, group_size=128), "Q4_0"),
    "gptq-dynamic": (
        by_turns(packers.gptq(8, 16, symmetric=False), packers.gptq(4, 16)),
        gptq(4, dynamic={"+:.*": {"bits": 8}}),
        None,
    ),
    "awq": (packers.awq(32), {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, "Q5_0"),
}
STACKABLE_FORMATS = {
    "fp8-tensor": (PER_TENSOR, {"quant_method": "fp8", "activation_scheme": "static"}, None),
    "fp8-block": (packers.fp8([48, 40], "_scale_inv"), {"quant_method": "fp8", "weight_block_size": [48, 40]}, None),
    "fbgemm": (packers.fp8([1, None]), {"quant_method": "fbgemm_fp8"}, None),
    "mxfp8": (packers.fp8([1, 32], "_scale_inv", exponents=True), {"quant_method": "mxfp8"}, None),
    "packed": (packers.compressed(4, 32), compressed(PACKED, integers(4)), "Q4_0"),
    "packed-zeros": (packers.compressed(4, 32, zero_points="packed"), compressed(PACKED, integers(4)), "Q5_0"),
    "packed-mixed": (
        by_turns(packers.compressed(8, -1, zero_points="plain"), packers.compressed(3, 16, zero_points="packed")),
        compressed("mixed-precision", integers(3, group_size=16), integers(8, group_size=None)),
        None,
    ),
    "int8": (packers.compressed(8, -1, packed=False), compressed("int-quantized", integers(8)), "Q8_0"),
    "naive": (
        packers.compressed(4, 32, zero_points="plain", packed=False),
        compressed("naive-quantized", integers(4, symmetric=False)),
        None,
    ),
    "float-block": (
        packers.fp8([48, 40], dtype="float8_e5m2"),
        compressed("float-quantized", FLOAT8 | {"block_structure": [48, 40]}),
        None,
    ),
    "compressed-nvfp4": (packers.nvfp4("compressed"), compressed("nvfp4-pack-quantized", FLOAT4), "NVFP4"),
    "compressed-mxfp4": (packers.mxfp4("_packed"), compressed("mxfp4-pack-quantized", FLOAT4), "MXFP4"),
    "modelopt-nvfp4": (packers.nvfp4("modelopt"), modelopt("NVFP4", group_size=16), "NVFP4"),
    "modelopt-mixed": (by_turns(PER_TENSOR, packers.mxfp4("")), modelopt("MIXED_PRECISION"), None),
    "modelopt-block": (
        packers.fp8([48, 48], stored_as=lambda scales: scales[..., :, None, :, None]),
        modelopt("FP8_PB_WO", group_size=48),
        None,
    ),
}
LINEAR_FORMATS["packed-actorder"] = (
    packers.compressed(4, 32, reordered=True),
    compressed(PACKED, integers(4, actorder="group")),
    None,
)
FORMATS = LINEAR_FORMATS | STACKABLE_FORMATS


@pytest.mark.parametrize(
    ("format", "stacked"), [(name, False) for name in FORMATS] + [(name, True) for name in STACKABLE_FORMATS]
)
def test_values_are_decoded_exactly(original, tmp_path, format, stacked):
    (packer, config, exact_kind), model = FORMATS[format], original("hybrid")
    tensors = model.loaded if stacked else model.tensors
    assert any(name.endswith("experts.down_proj") for name in tensors) == stacked
    stored, dense = packers.pack(tensors, packer, is_wide if format == "awq" else is_projection)
    folder, twin = save(model, tmp_path / "packed", stored, config), convert(save(model, tmp_path / "dense", dense))
    assert_same_values(convert(folder), twin)
    if exact_kind:
        ours, expected = read(convert(folder, "Q8_0")), read(twin)
        for name in ["blk.0.attn_qkv.weight", "blk.1.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight"]:
            assert ours[name][0] == exact_kind
            assert np.array_equal(ours[name][1], expected[name][1]), name


def test_a_smaller_type_than_the_checkpoints_is_obeyed(original, tmp_path):
    (packer, config, _), model = FORMATS["awq"], original("qwen3")
    folder = save(model, tmp_path / "packed", packers.pack(model.tensors, packer, is_projection)[0], config)
    assert read(convert(folder, "Q4_0"))["blk.0.attn_q.weight"][0] == "Q4_0"


@pytest.mark.parametrize("case", ["hybrid", "gemma4-experts"])
def test_nvfp4_blocks_and_their_scales_give_the_twins_logits(original, tmp_path, case):
    (packer, config, _), model = FORMATS["modelopt-nvfp4"], original(case)
    stored, dense = packers.pack(model.loaded, packer, lambda name: is_projection(name) or "embed_tokens" in name)
    ours = convert(save(model, tmp_path / "packed", stored, config))
    assert {"blk.0.ffn_up_exps.scale", "blk.0.ffn_down_exps.scale"} <= wide_model.read(ours).keys()
    ids, twin = families.encode(model.folder, families.TEXT), convert(save(model, tmp_path / "dense", dense))
    assert mean_kl(logits(twin, ids, "--exact"), logits(ours, ids, "--exact")) < 1e-8


def test_fp8_as_transformers_quantizes_and_dequantizes_it(original, tmp_path):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model, config = original("hybrid"), FineGrainedFP8Config(weight_block_size=(32, 16))
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    chosen = {name: torch.tensor(values) for name, values in model.loaded.items() if is_wide(name)}
    stored = quantizer.convert(chosen)
    dense = {name: quantizer.reverse_op._dequantize_one(stored[name], stored[f"{name}_scale_inv"]) for name in chosen}
    folder = save(model, tmp_path / "packed", model.loaded | stored, json.loads(config.to_json_string()))
    assert_same_values(convert(folder), convert(save(model, tmp_path / "dense", model.loaded | dense)))


@pytest.mark.parametrize(
    ("format", "file", "settings"),
    [
        ("gptq-v2", "quantize_config.json", {"bits": 4, "checkpoint_format": "gptq_v2"}),
        ("modelopt-nvfp4", "hf_quant_config.json", {"producer": {}, "quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_the_settings_may_be_in_the_quantizers_own_file(original, tmp_path, format, file, settings):
    model = original("llama")
    stored, dense = packers.pack(model.tensors, FORMATS[format][0], is_projection)
    folder = save(model, tmp_path / "packed", stored)
    assert "quantization_config" in refusal("convert", folder, "-o", tmp_path / "out.gguf")
    (folder / file).write_text(json.dumps(settings))
    assert_same_values(convert(folder), convert(save(model, tmp_path / "dense", dense)))


def test_gpt2s_transposed_matrices_are_read_only_from_formats_that_fix_their_axes(original, tmp_path):
    model, chosen = original("gpt2"), lambda name: ".c_" in name
    linear = {name: values.T if chosen(name) else values for name, values in model.tensors.items()}
    stored, dense = packers.pack(linear, packers.gptq(4, 32), chosen)
    twin = save(model, tmp_path / "dense", {name: v.T if chosen(name) else v for name, v in dense.items()})
    assert_same_values(convert(save(model, tmp_path / "gptq", stored, gptq(4))), convert(twin))

    stored, _ = packers.pack(linear, PER_TENSOR, lambda name: "attn.c_proj" in name)
    folder = save(model, tmp_path / "fp8", model.tensors | stored, modelopt("FP8"))
    assert "is transposed" in refusal("convert", folder, "-o", tmp_path / "out.gguf")


MODULE = "model.layers.1.self_attn.o_proj"


@pytest.mark.parametrize(
    ("format", "piece", "change", "cause"),
    [
        ("gptq", "g_idx", lambda order: order + 1, "g_idx"),
        ("gptq", "qzeros", lambda zeros: zeros + 0x11111111, "checkpoint_format"),
        ("gptq-desc-act", "g_idx", None, "g_idx is missing"),
        ("naive", "weight_zero_point", None, "weight_zero_point is missing"),
        ("packed", "weight_shape", lambda shape: shape << 40, "weight_packed"),
        ("fp8-block", "weight_scale_inv", None, "F8_E4M3"),
        ("fp8-block", "weight_scale_inv", lambda scales: scales[:, :3], "weight_scale_inv"),
        ("modelopt-nvfp4", "weight_scale_2", None, "weight_scale_2 is missing"),
    ],
)
def test_a_damaged_layer_is_refused_by_name(original, tmp_path, format, piece, change, cause):
    (packer, config, _), model = FORMATS[format], original("qwen3")
    stored, _ = packers.pack(model.tensors, packer, lambda name: MODULE in name)
    old = stored.pop(f"{MODULE}.{piece}")
    folder = save(model, tmp_path / "packed", stored | ({f"{MODULE}.{piece}": change(old)} if change else {}), config)
    message = refusal("convert", folder, "-o", tmp_path / "out.gguf")
    assert MODULE in message
    assert cause in message


@pytest.mark.parametrize("format", FORMATS)
def test_no_shape_or_type_of_a_piece_causes_a_panic(original, tmp_path, format):
    (packer, config, _), model, random = FORMATS[format], original("qwen3"), np.random.default_rng(0)
    stored, _ = packers.pack(model.tensors, packer, lambda name: MODULE in name)
    changes = [
        lambda t: t[..., :0],
        lambda t: torch.cat([t] * 7),
        lambda t: t[None].expand(3, *t.shape),
        torch.Tensor.double,
    ]
    for name in [
        name for name in stored if MODULE in name and not name.endswith(("input_scale", "input_global_scale", "bias"))
    ]:
        damaged = changes[random.integers(len(changes))](torch.atleast_1d(torch.as_tensor(stored[name])))
        folder = save(model, tmp_path / "packed", stored | {name: damaged}, config)
        assert MODULE in refusal("convert", folder, "-o", tmp_path / "out.gguf"), name


GPT2_NAMES = {"wte": "embed_tokens", "ln_f": "norm", ".h.": ".layers.", "attn.c_proj": "attn.o_proj"}
GPT2_NAMES |= {".attn.": ".self_attn.", "transformer.": "model."}


def as_exllamav2_saves(model):
    """The tensors that its compile step writes, and those of the dense twin."""
    config, random = json.loads((model.folder / "config.json").read_text()), np.random.default_rng(1)
    stored, dense = {}, {}
    heads = {"q": config.get("num_attention_heads", 1), "k": config.get("num_key_value_heads", 1)}
    splits = {"gate_up_proj": {"gate_proj": 1, "up_proj": 1}}
    splits["qkv_proj"] = splits["c_attn"] = {"q_proj": heads["q"], "k_proj": heads["k"], "v_proj": heads["k"]}
    for name, values in model.tensors.items():
        theirs = functools.reduce(lambda name, pair: name.replace(*pair), GPT2_NAMES.items(), name)
        values = values.T if ".c_" in name else values
        module = theirs.split(".")[-2]
        shares = splits.get(module, {module: 1})
        cuts = np.cumsum(list(shares.values()))[:-1] * len(values) // sum(shares.values())
        parts = {theirs.replace(module, part): rows for part, rows in zip(shares, np.split(values, cuts), strict=True)}
        pieces, parts = packers.pack(
            parts, packers.exl2, lambda name: re.search(r"proj|c_fc|\.w\d|lm_head", name), random
        )
        joined = np.concatenate(list(parts.values()))
        dense[name] = joined.T if ".c_" in name else joined
        stored |= {name: np.tile(values, (heads[module[0]], 1))} if module in ("q_norm", "k_norm") else pieces
    if "lm_head.weight" not in dense:
        head = {"lm_head.weight": stored["model.embed_tokens.weight"]}
        stored |= packers.pack(head, packers.exl2, lambda _: True)[0]
    return stored, dense


@pytest.mark.parametrize(
    "case", ["llama", "odd-vocabulary", "qwen3", "qwen3moe", "gemma2", "gemma3", "phi3-short", "gpt2"]
)
def test_exl2_as_exllamav2_saves_it(original, tmp_path, case):
    model = original(case)
    stored, dense = as_exllamav2_saves(model)
    folder = save(model, tmp_path / "exl2", stored, {"quant_method": "exl2"}, "output.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "left-over.safetensors"}}')
    assert_same_values(convert(folder), convert(save(model, tmp_path / "dense", dense)))


def test_exl2_runs_as_q8_0_and_its_faults_are_named(original, tmp_path):
    model = original("qwen3moe")
    stored, _ = as_exllamav2_saves(model)
    folder = save(model, tmp_path / "exl2", stored)
    assert "from EXL2 to Q8_0" in packwise("pull", folder, env={"HF_ASSETS_CACHE": tmp_path}).stderr
    for name in ["lm_head.q_groups", "lm_head.q_invperm", "model.layers.0.self_attn.k_norm.weight"]:
        damaged = stored[name].copy()
        damaged.flat[3] += 1
        assert name in refusal("convert", save(model, folder, stored | {name: damaged}), "-o", tmp_path / "out.gguf")


def test_gpt_oss_experts_are_carried_over_without_loss(original, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def packer(random, shape):
        experts, inputs, outputs = shape
        blocks = random.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = random.integers(120, 124, blocks.shape[:3], np.uint8)
        values = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
        return {"_blocks": blocks, "_scales": scales}, values.float().numpy()

    model = original("gpt-oss")
    stored, dense = packers.pack(model.tensors, packer, lambda name: name.endswith("_proj"))
    folder = save(model, tmp_path / "packed", stored, {"quant_method": "mxfp4"})
    expected, ours = wide_model.read(convert(save(model, tmp_path / "dense", dense))), convert(folder, "Q8_0")
    stacks = {name: tensor for name, tensor in wide_model.read(ours).items() if name.endswith("_exps.weight")}
    assert len(stacks) == 6
    for name, (kind, values) in stacks.items():
        assert kind == "MXFP4"
        assert np.array_equal(values, expected[name][1])
    assert np.isfinite(logits(ours, [1, 2, 3])).all()
