"""Q1_0, Q2_0 and F8_E4M3 in the Python package, against their NumPy definitions."""

import numpy as np
import pytest
import torch

import packwise
from support import door, logits, mean_kl, newer_types, shaped_model
from support.awkward_files import F32, rewrite
from support.devices import running_as
from support.newer_types import Type

IDS = list(range(3, 1000, 83))


@pytest.fixture(scope="module", params=newer_types.NAMES)
def file(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("newer") / f"{request.param}.gguf"
    shaped_model.write("tiny-qwen35moe" if request.param == "Q1_0" else "tiny-llama", str(path), request.param, 0)
    return path


@pytest.mark.parametrize("kind", newer_types.NAMES)
def test_any_bytes_dequantize_as_defined(kind):
    blocks = np.random.default_rng(0).integers(0, 256, (300, 54), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = newer_types.dequantize(blocks, Type[kind])
    np.testing.assert_array_equal(torch.ops.packwise.dequantize(torch.from_numpy(blocks), kind), expected)
    with running_as("plain"):
        np.testing.assert_array_equal(torch.ops.packwise.dequantize(torch.from_numpy(blocks), kind), expected)


def test_the_numpy_definition_of_f8_is_torchs():
    codes = torch.arange(256, dtype=torch.uint8)
    expected = codes.view(torch.float8_e4m3fn).float()
    np.testing.assert_array_equal(newer_types.dequantize(codes.numpy(), Type.F8_E4M3), expected)


def test_a_file_stays_packed_and_runs_as_its_dense_twin(file):
    packed, dense = door.pair(file)
    assert "lm_head" in door.packed_names(packed)
    assert mean_kl(door.run(dense, IDS), door.run(packed, IDS)) < 1e-8
    assert mean_kl(door.run(dense, IDS), logits(file, IDS, "--exact")) < 1e-8


def test_f8_with_a_scale_beside_each_matrix_and_expert_runs_as_its_twin(tmp_path):
    """Published FP8 files fill the type's range, and their scales bring the values back."""
    source, scaled, twin = (tmp_path / f"{name}.gguf" for name in ("source", "scaled", "twin"))
    shaped_model.write("tiny-qwen35moe", str(source), "F32", 0)
    values = {}

    def to_f8(tensors):
        for name in [name for name in tensors if name.endswith(("attn_qkv.weight", "attn_q.weight", "_exps.weight"))]:
            scale = np.abs(tensors[name][0]).max((-2, -1), keepdims=True) / 448
            codes = newer_types.quantize(tensors[name][0] / scale, Type.F8_E4M3)
            values[name] = newer_types.dequantize(codes, Type.F8_E4M3) * scale, F32
            tensors[name], tensors[name.removesuffix("weight") + "scale"] = (codes, Type.F8_E4M3), (scale.ravel(), F32)

    with newer_types.known_to_gguf():
        rewrite(source, scaled, edit=to_f8)
    rewrite(source, twin, edit=lambda tensors: tensors.update(values))
    expected = logits(twin, IDS, "--exact")
    assert mean_kl(expected, logits(scaled, IDS, "--exact")) < 1e-8
    assert mean_kl(expected, door.run(door.load(scaled, exact=True), IDS)) < 1e-8


def test_on_mps_a_type_that_the_library_lacks_falls_back(file):
    with running_as("mps"):
        assert mean_kl(logits(file, IDS, "--exact"), door.run(door.load(file), IDS)) < 1e-8


def test_saving_keeps_the_blocks_and_any_change(file, tmp_path):
    model, tokenizer, out = door.load(file, exact=True), door.tokenizer(file), tmp_path / "out.gguf"
    packwise.save_gguf(model, tokenizer, out)
    assert out.read_bytes() == file.read_bytes()
    packwise.unpack(model, ["model.layers.3.self_attn.o_proj"])
    model.model.layers[3].self_attn.o_proj.weight.data += 0.03
    packwise.save_gguf(model, tokenizer, out)
    assert mean_kl(door.run(model, IDS), logits(out, IDS, "--exact")) < 1e-5
    assert mean_kl(door.run(model, IDS), logits(file, IDS, "--exact")) > 1e-3


@pytest.mark.parametrize("kind", ["Q1_0", "Q2_0"])
def test_packing_keeps_binary_and_ternary_weights(kind):
    noise = np.random.default_rng(0).standard_normal((96, 384), np.float32)
    weight = torch.from_numpy(newer_types.dequantize(newer_types.quantize(noise, Type[kind]), Type[kind]))
    model = torch.nn.Sequential(torch.nn.Linear(384, 96), torch.nn.Linear(96, 32))
    model[0].weight.data.copy_(weight)
    assert packwise.pack(model, kind).packed == {"0": kind, "1": "Q4_0"}
    assert torch.equal(model[0].dequantize(), weight)


def test_packing_to_f8_is_refused():
    with pytest.raises(ValueError, match="reads F8_E4M3 but cannot write it"):
        packwise.pack(torch.nn.Sequential(torch.nn.Linear(64, 64)), "F8_E4M3")
