"""Fused, split, scaled and folded tensors, and Ollama's names: each file computes what its plain twin does."""

import copy
import functools
import json
import pickle
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers

import packwise
from support import door, families, gpu, logits, mean_kl, refusal, tuned
from support import packwise as command
from support.awkward_files import F32, u32
from support.layouts import LAYOUTS, Layout, flag, integers, number, text, texts

IDS = list(range(3, 280, 9))
KINDS = ["fused qkv", "fused delta net", "scaled experts", "folded and tied", "folded, grouped and scaled"]
"""Between them: every way of storing a tensor."""


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return functools.cache(lambda name: gpu.converted(families.CASES[name], tmp_path_factory.mktemp("twin")))


@pytest.fixture(scope="module")
def stored(twin, tmp_path_factory):
    @functools.cache
    def write(name):
        (family, change), folder = LAYOUTS[name], tmp_path_factory.mktemp("layout")
        path = change(Layout(twin(family))).write(folder / "model.gguf")
        assert path.read_bytes() != twin(family).read_bytes()
        command("convert", path, "-o", folder / "packed.gguf", "--type", "Q8_0")
        expected = logits(twin(family), IDS, "--exact")
        return SimpleNamespace(path=path, packed=folder / "packed.gguf", twin=twin(family), expected=expected)

    return write


def typical_kl(reference, other):
    """In a mixture, any rounding sends a token or two to another expert."""
    return np.median([mean_kl(*rows) for rows in zip(reference, other, strict=True)])


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_binary_gives_the_twins_logits_also_after_a_conversion(stored, family_gguf, name):
    file = stored(name)
    assert mean_kl(file.expected, logits(file.path, IDS, "--exact")) < 1e-8
    packed = logits(file.packed, IDS)
    assert typical_kl(file.expected, packed) < 2 * typical_kl(file.expected, logits(family_gguf(LAYOUTS[name][0]), IDS))
    np.testing.assert_array_equal(logits(file.packed, IDS, "--step", 1), packed)


@pytest.mark.parametrize("name", LAYOUTS)
def test_transformers_gives_them_fused_hooked_and_dense_and_saves_the_same_file(stored, name, tmp_path):
    file = stored(name)
    for options in ({"weights": "uint8"}, {"weights": "float"}, {"dense": True}):
        model = door.load(file.path, exact=True, **options)
        with door.calls_of(type(model.model.layers[0])) as calls:
            assert mean_kl(file.expected, door.run(model, IDS)) < 1e-8
        assert bool(calls) == ("dense" in options)
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
            assert mean_kl(file.expected, door.run(model, IDS)) < 1e-8
        assert not packwise.save_gguf(model, None, tmp_path / "same.gguf").written
        assert (tmp_path / "same.gguf").read_bytes() == file.path.read_bytes()


@pytest.mark.parametrize("name", KINDS)
def test_the_gpu_gives_them(stored, name):
    assert mean_kl(stored(name).expected, gpu.logits(stored(name).path, IDS, "--exact")) < 1e-8


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("weights", ["uint8", "float"])
def test_copies_pickles_and_checkpoints_keep_scales_and_signs(stored, name, weights, tmp_path):
    model = door.load(stored(name).packed, exact=True, weights=weights)
    expected = door.run(model, IDS)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        assert door.packed_names(other) == door.packed_names(model)
        assert mean_kl(expected, door.run(other, IDS)) < 1e-8
    packwise.unpack(model)
    assert mean_kl(expected, door.run(model, IDS)) < 1e-8
    assert not packwise.save_gguf(model, None, tmp_path / "same.gguf").written


def test_float_weights_read_multiply_and_compile_as_the_twins(stored):
    file = stored("folded, grouped and scaled")
    ours, dense = door.load(file.path, exact=True, weights="float"), door.load(file.twin, dense=True)
    for name in ("model.layers.0.linear_attn.out_proj.weight", "model.layers.0.mlp.experts.gate_up_proj"):
        weights = [model.get_parameter(name).detach() for model in (ours, dense)]
        weights = [weight[2] if weight.ndim == 3 else weight for weight in weights]
        x, y = torch.randn(3, weights[1].shape[1]), torch.randn(3, len(weights[1]))
        for use in (lambda w: w.clone(), lambda w: w[torch.tensor([5, 1])], lambda w: x @ w.T, lambda w: y @ w):  # noqa: B023
            torch.testing.assert_close(*map(use, weights), atol=1e-4, rtol=1e-4)
    modules, x = [model.model.layers[0].linear_attn.out_proj for model in (ours, dense)], torch.randn(3, 192)
    compiled = torch.compile(modules[0], fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), modules[1](x), atol=1e-4, rtol=1e-4)
    torch.compiler.reset()
    assert ours.half()(torch.tensor([IDS])).logits.isfinite().all()


def test_uint8_blocks_with_other_scales_are_refused(stored, family_gguf):
    scaled, plain = (door.load(path).lm_head for path in (stored("scales").packed, family_gguf("llama")))
    with pytest.raises(RuntimeError, match="holds Q8_0 with the scales and signs"):
        plain.load_state_dict(scaled.state_dict())


@pytest.mark.parametrize("name", KINDS)
def test_lora_trains_merges_and_moves_between_layouts(stored, name, tmp_path):
    file = stored(name)
    targets = [each for each in tuned.projections(door.load(file.path)) if not each.endswith(("k_proj", "proj_z"))]
    settings = {"target_modules": targets}
    if name == "folded, grouped and scaled":
        settings["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    bases = door.load(file.path, exact=True, weights="float"), door.load(file.twin, dense=True)
    ours, dense = (tuned.with_lora(base, **settings) for base in bases)
    expected = door.run(dense, IDS)
    assert mean_kl(file.expected, expected) > 1e-3
    gradients = []
    for model, side in ((ours, "ours"), (dense, "twin")):
        model(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
        packwise.save_gguf(model, None, tmp_path / f"{side}.gguf", adapter=True)
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()

    ours.save_pretrained(tmp_path / "peft")
    for base, adapter in [
        (file.path, "ours.gguf"),
        (file.path, "twin.gguf"),
        (file.twin, "ours.gguf"),
        (file.path, "peft"),
    ]:
        assert mean_kl(expected, logits(base, IDS, "--exact", "--lora", tmp_path / adapter)) < 1e-8
    adapted = {tensor.name.rpartition(".")[0] for tensor in gguf.GGUFReader(tmp_path / "ours.gguf").tensors}
    assert adapted <= Layout(file.path).tensors.keys(), "llama.cpp needs the base's own names"
    packwise.save_gguf(ours, None, tmp_path / "merged.gguf")
    assert mean_kl(expected, logits(tmp_path / "merged.gguf", IDS, "--exact")) < 1e-8


@pytest.mark.filterwarnings("ignore:packwise unpacked")
def test_a_folded_table_can_be_resized_and_untied(stored, tmp_path):
    model = door.load(stored("folded and tied").packed, exact=True, weights="float")
    model.resize_token_embeddings(320, mean_resizing=False)
    model.lm_head.weight = torch.nn.Parameter(1.5 * model.lm_head.weight.clone(), requires_grad=False)
    written = packwise.save_gguf(model, None, tmp_path / "untied.gguf").written
    assert written.keys() == {"token_embd.weight", "output.weight"}
    assert mean_kl(door.run(model, [319, *IDS]), logits(tmp_path / "untied.gguf", [319, *IDS], "--exact")) < 1e-3

    del model.model.layers[1]
    model.config.num_hidden_layers, model.config.layer_types = 1, ["full_attention"]
    with pytest.raises(ValueError, match=r"scaled or folded .* changed config"):
        packwise.save_gguf(model, None, tmp_path / "pruned.gguf")


def test_a_changed_config_is_saved_for_a_file_with_ollamas_keys(stored, tmp_path):
    model = door.load(stored("ollama gpt-oss").path, exact=True)
    model.config.num_experts_per_tok = 3
    packwise.save_gguf(model, None, tmp_path / "changed.gguf")
    changed = Layout(stored("ollama gpt-oss").twin).set(expert_used_count=u32(3)).write(tmp_path / "twin.gguf")
    assert mean_kl(logits(changed, IDS, "--exact"), logits(tmp_path / "changed.gguf", IDS, "--exact")) < 1e-8


@pytest.fixture
def text_flags(tmp_path):
    (tmp_path / "text.txt").write_text(families.TEXT)
    return "--file", tmp_path / "text.txt", "--ctx", 32, "--chunks", 2


@pytest.mark.parametrize("name", [*KINDS, "ollama gpt-oss"])
def test_compare_finds_every_tensor_sound_across_layouts(stored, name, text_flags):
    file = stored(name)
    report = json.loads(command("compare", file.twin, file.packed, "--json", *text_flags).stdout)
    assert report["differences"] == []
    assert {tensor["name"] for tensor in report["tensors"]} == Layout(file.twin).tensors.keys()


def test_compare_finds_a_wrong_scale(stored, text_flags, tmp_path):
    layout = Layout(stored("scales").path)
    layout.tensors["blk.1.ffn_up.scale"][0][:] *= 2
    report = command(
        "compare", stored("scales").twin, layout.write(tmp_path / "bad.gguf"), "--json", *text_flags, code=3
    )
    [fault] = [each for each in json.loads(report.stdout)["differences"] if each["kind"] == "tensor"]
    assert fault["name"] == "blk.1.ffn_up.weight"
    assert "scaled by 2.000" in fault["detail"]


def test_an_imatrix_measures_what_the_stored_matrices_multiply(stored, text_flags, tmp_path):
    def measured(model):
        path = tmp_path / f"{model.parent.name}.imatrix"
        command("imatrix", model, "-o", path, "--exact", *text_flags)
        return path, {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}

    file = stored("fused delta net")
    (fused_path, fused), (split_path, split) = measured(file.path), measured(file.twin)
    for whole, part in [
        ("0.attn_qkv_gate", "0.attn_gate"),
        ("0.ssm_beta_alpha", "0.ssm_alpha"),
        ("2.attn_qkv", "2.attn_v"),
    ]:
        for suffix in ("in_sum2", "counts"):
            np.testing.assert_array_equal(fused[f"blk.{whole}.weight.{suffix}"], split[f"blk.{part}.weight.{suffix}"])
    results = []
    for imatrix in (fused_path, split_path):
        command("convert", file.path, "-o", tmp_path / "out.gguf", "--type", "Q4_0", "--imatrix", imatrix)
        results.append({name: data for name, (data, _) in Layout(tmp_path / "out.gguf").tensors.items()})
    np.testing.assert_equal(*results)

    # The transform is orthogonal, so it moves energy only within a block of columns.
    file = stored("folded without signs")
    folded, plain = (measured(model)[1]["blk.0.ffn_down.weight.in_sum2"] for model in (file.path, file.twin))
    np.testing.assert_allclose(*(sums.reshape(-1, 32).sum(1) for sums in (folded, plain)), rtol=1e-4)
    assert folded.std() < 0.7 * plain.std()


NO_ROPE = {
    "rope__freq_base": None,
    "rope__freq_base_swa": None,
    "rope__scaling__type": None,
    "rope__scaling__factor": None,
}
GEMMA3 = NO_ROPE | {"rope__freq_base": number(1e6), "attention__layer_norm_rms_epsilon": number(1e-6)}
TIMES_8 = {"rope__scaling__type": text("linear"), "rope__scaling__factor": number(8)}
LONG = {"context_length": u32(131072)}
GEMMA2 = ("attention__sliding_window", "attn_logit_softcapping", "final_logit_softcapping")
IMPLIED = {
    "gemma 3 1B": ("gemma3", NO_ROPE | {"attention__layer_norm_rms_epsilon": None}, GEMMA3),
    "gemma 3 4B": ("gemma3", NO_ROPE | LONG | {"attention__layer_norm_rms_epsilon": None}, GEMMA3 | LONG | TIMES_8),
    "gemma 3 with an epsilon": ("gemma3", GEMMA3 | NO_ROPE | LONG, GEMMA3 | LONG | TIMES_8),
    "gemma 3 from llama.cpp": ("gemma3", GEMMA3 | LONG, GEMMA3 | LONG | {"rope__scaling__type": text("none")}),
    "early gemma 2": (
        "gemma2",
        dict.fromkeys(GEMMA2),
        dict(zip(GEMMA2, [u32(4096), number(50), number(30)], strict=True)),
    ),
    "harmless": (
        "llama",
        {
            "attention__head_dim": u32(32),
            "embedding_length_out": u32(64),
            "rope__freq_base_swa": number(700),
            "rope__section_order": text("tyxz"),
            "classifier__output_labels": texts(["LABEL_0"]),
            "normalize_embeddings": flag(True),
        },
        {},
    ),
}


@pytest.mark.parametrize("name", IMPLIED)
def test_keys_that_a_file_leaves_out_or_adds(twin, name, tmp_path):
    family, *versions = IMPLIED[name]
    paths = [Layout(twin(family)).set(**keys).write(tmp_path / f"{index}.gguf") for index, keys in enumerate(versions)]
    np.testing.assert_array_equal(*(logits(path, IDS) for path in paths))


def prism(**keys):
    def change(layout):
        layout.fold(table=True).keys |= {f"prism.{key.replace('__', '.')}": value for key, value in keys.items()}

    return change


def with_tensor(name, values, kind=F32):
    return lambda layout: layout.tensors.update({name: (values, kind)})


def short_fused(layout):
    name = "blk.1.attn_qkv.weight"
    layout.fuse()
    layout.tensors[name] = layout.tensors[name][0][:-32], F32


REFUSED = {
    "prism.rotation": prism(rotation=u32(0)),
    "prism.hadamard.bias": prism(hadamard__bias=flag(False)),
    "version is 3": prism(hadamard__version=u32(3)),
    "version is missing": prism(hadamard__version=None),
    "tied_output": prism(hadamard__version=u32(2)),
    "a power of two": prism(hadamard__block_size=u32(24)),
    "not whole blocks of 64": prism(hadamard__block_size=u32(64)),
    "sequency": prism(hadamard__transform=text("sequency")),
    "output-dimension": prism(hadamard__axis=text("output-dimension")),
    "random": prism(hadamard__sign_mode=text("random")),
    "sign_values": prism(hadamard__sign_widths=integers([64, 96])),
    "a 1 or a -1": prism(hadamard__sign_values=integers([2] * 288)),
    "sign_widths lacks": prism(hadamard__sign_widths=integers([288])),
    "no such tensor": prism(hadamard__weight_names=texts(["blk.7.attn_q.weight"])),
    "does not use it in that way": prism(hadamard__weight_names=texts(["output_norm.weight"])),
    "blk.0.ffn_up.scale has the shape [2]": with_tensor("blk.0.ffn_up.scale", np.ones(2, np.float32)),
    "finite F32": with_tensor("blk.0.ffn_up.scale", np.float32([np.nan])),
    "blk.0.attn_norm.scale": with_tensor("blk.0.attn_norm.scale", np.ones(1, np.float32)),
    "blk.0.attn_qkv.weight": with_tensor("blk.0.attn_qkv.weight", np.ones((256, 64), np.float32)),
    "[224, 64], but the model's settings call for [256, 64]": short_fused,
    "embedding_length_out": lambda layout: layout.set(embedding_length_out=u32(32)),
    "freq_base_swa": lambda layout: layout.set(rope__freq_base_swa=number(90)),
    "a layout that packwise does not know": lambda layout: layout.rename("attn_output.weight", "attn_o.weight"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_applied_is_refused_by_name(twin, message, tmp_path):
    REFUSED[message](layout := Layout(twin("llama")))
    assert message in refusal("logits", layout.write(tmp_path / "bad.gguf"), "--ids", "1", "-o", tmp_path / "out.npy")


@pytest.mark.parametrize(("change", "name"), [(Layout.fold, "prism.hadamard"), (Layout.scale, r"\.scale")])
def test_transformers_refuses_them_in_an_architecture_that_is_not_described(twin, change, name, tmp_path):
    path = change(Layout(twin("llama"))).rename_architecture("arcee").write(tmp_path / "arcee.gguf")
    with pytest.raises(ValueError, match=name):
        door.load(path, config=transformers.AutoConfig.from_pretrained(twin("llama").with_name("checkpoint")))


def test_parts_of_different_types_load_dense_with_a_warning(twin, tmp_path):
    layout = Layout(twin("phi3-short")).split_qkv()
    values = layout.tensors["blk.1.attn_v.weight"][0]
    layout.tensors["blk.1.attn_v.weight"] = values.astype(np.float16), gguf.GGMLQuantizationType.F16
    with pytest.warns(UserWarning, match="loaded dense"):
        model = door.load(layout.write(tmp_path / "mixed.gguf"), exact=True)
    assert mean_kl(logits(tmp_path / "mixed.gguf", IDS, "--exact", "--ctx", 64), door.run(model, IDS)) < 1e-8
