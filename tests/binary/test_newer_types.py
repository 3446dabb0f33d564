"""Q1_0, Q2_0 and F8_E4M3 in every command, against twins that hold the same values in float32."""

import json
import re
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from support import families, gpu, llama_cpp, logits, mean_kl, newer_types, packwise, refusal, shaped_model, wide_model
from support.awkward_files import F32, rewrite
from support.newer_types import Type, dequantize, known_to_gguf, quantize, read

IDS = list(range(3, 1000, 41))
FILE_TYPES = {"Q1_0": 40, "Q2_0": 41}


def widen(tensors):
    tensors.update({name: (dequantize(data, kind), F32) for name, (data, kind) in tensors.items()})


def values(path):
    return {name: dequantize(data, kind) for name, (kind, data) in read(path).items()}


def convert(source, output, kind, *flags):
    packwise("convert", source, "-o", output, "--type", kind, *flags)
    return output


@pytest.fixture(scope="module", params=newer_types.NAMES)
def case(request, tmp_path_factory):
    """A model whose matrices, experts and embedding are all of one type."""
    folder = tmp_path_factory.mktemp(request.param)
    file, twin = folder / "packed.gguf", folder / "twin.gguf"
    shaped_model.write("tiny-qwen2moe" if request.param == "Q2_0" else "tiny-llama", str(file), request.param, 0)
    with known_to_gguf():
        rewrite(file, twin, edit=widen)
    return SimpleNamespace(kind=request.param, file=file, twin=twin, expected=logits(twin, IDS, "--exact"))


@pytest.fixture(scope="module")
def imatrix(wide, tmp_path_factory):
    path = tmp_path_factory.mktemp("imatrix") / "imatrix.gguf"
    packwise("imatrix", wide / "f16.gguf", "--file", wide / "text.txt", "-o", path, "--ctx", 64, "--chunks", 2)
    return path


def test_exact_logits_are_the_twins(case):
    assert mean_kl(case.expected, logits(case.file, IDS, "--exact")) < 1e-8


def test_the_gpu_gives_the_same_logits(case):
    assert mean_kl(case.expected, gpu.logits(case.file, IDS, "--exact")) < 1e-8


def test_the_default_logits_are_as_close_as_llama_cpps(case, tmp_path):
    """llama.cpp multiplies Q1_0 and Q2_0 by Q8_0 activations and F8_E4M3 by floats. CI's build lacks these types, so it
    runs the same values in a type that it treats alike."""

    def as_q8_0(data, kind):
        scales = data.reshape(-1, 18)[:, :2].repeat(shaped_model.SIZES[kind][0] // 32, axis=0)
        levels = dequantize(data, kind).reshape(-1, 32) / scales.view(np.float16)
        blocks = np.concatenate([scales, levels.astype(np.int8).view(np.uint8)], 1)
        return blocks.reshape(*data.shape[:-1], -1), gguf.GGMLQuantizationType.Q8_0

    def restate(tensors):
        tensors.update({name: as_q8_0(*tensor) for name, tensor in tensors.items() if tensor[1] != F32})

    stand_in = case.twin
    if case.kind != "F8_E4M3":
        with known_to_gguf():
            rewrite(case.file, stand_in := tmp_path / "q8_0.gguf", edit=restate)
    ids, theirs = llama_cpp.logits(stand_in, families.TEXT, *llama_cpp.QUANTIZED_ACTIVATIONS)
    expected = logits(case.twin, ids, "--exact")
    assert mean_kl(expected, logits(case.file, ids)) < 1.25 * mean_kl(expected, theirs)


def test_inspect_imatrix_and_convert_read_it(case, tmp_path):
    report = json.loads(packwise("inspect", case.file, "--json").stdout)
    assert {tensor["type"] for tensor in report["tensors"]} == {"F32", case.kind}

    def importance(model):
        output = tmp_path / "imatrix.gguf"
        packwise("imatrix", model, "--file", tmp_path / "text.txt", "-o", output, "--ctx", 32, "--chunks", 1, "--exact")
        return np.concatenate([each.ravel() for each in values(output).values()])

    (tmp_path / "text.txt").write_text(families.TEXT)
    np.testing.assert_allclose(importance(case.file), importance(case.twin), rtol=1e-3)

    done = packwise("convert", case.file, "-o", tmp_path / "f32.gguf", "--type", "F32")
    assert f"already quantized ({case.kind})" in done.stderr
    assert wide_model.data(tmp_path / "f32.gguf") == wide_model.data(case.twin)


@pytest.mark.parametrize("kind", FILE_TYPES)
def test_a_conversion_has_llama_quantizes_types_and_no_more_error(wide, imatrix, tmp_path, kind):
    original, sums = values(wide / "f16.gguf"), values(imatrix)
    plain = read(convert(wide / "f16.gguf", tmp_path / "plain.gguf", kind))
    calibrated = read(convert(wide / "f16.gguf", tmp_path / "calibrated.gguf", kind, "--imatrix", imatrix))
    with known_to_gguf():
        assert gguf.GGUFReader(tmp_path / "plain.gguf").fields["general.file_type"].contents() == FILE_TYPES[kind]
    matrices = {name: its_type.name for name, (its_type, data) in plain.items() if data.ndim > 1}
    assert matrices.pop("output.weight") == "Q6_K"
    assert matrices.pop("token_embd.weight") == {"Q1_0": "Q1_0", "Q2_0": "Q4_K"}[kind]
    assert set(matrices.values()) == {kind}

    def error(name, data, importance=1):
        return ((dequantize(data, Type[kind]) - original[name]) ** 2 * importance).sum()

    # ggml's Q1_0 has the least error already, and its Q2_0 never uses the fourth level.
    share = {"Q1_0": 1.0001, "Q2_0": 0.4}[kind]
    for name in matrices:
        assert error(name, plain[name][1]) < share * error(name, quantize(original[name], Type[kind]))
        importance = sums[f"{name}.in_sum2"]
        assert error(name, calibrated[name][1], importance) < error(name, plain[name][1], importance)


@pytest.mark.parametrize("kind", FILE_TYPES)
def test_binary_and_ternary_weights_convert_to_ggmls_bytes(wide, tmp_path, kind):
    expected = {}

    def round_to_levels(tensors):
        for name, (data, _) in tensors.items():
            if name.startswith("blk.") and data.ndim > 1:
                expected[name] = quantize(data.astype(np.float32), Type[kind])
                tensors[name] = dequantize(expected[name], Type[kind]), F32

    rewrite(wide / "f16.gguf", tmp_path / "trained.gguf", edit=round_to_levels)
    ours = read(convert(tmp_path / "trained.gguf", tmp_path / "ours.gguf", kind))
    assert {np.array_equal(ours[name][1], data) for name, data in expected.items()} == {True}


def test_rows_that_do_not_fill_a_block_become_q4_0(tmp_path):
    source = gpu.converted(families.CASES["qwen35moe"], tmp_path)
    widths = {name: data.shape[-1] for name, (_, data) in read(source).items() if "ffn_" in name and "_exps" in name}
    for kind, block in [("Q1_0", 128), ("Q2_0", 64)]:
        ours = read(convert(source, tmp_path / "ours.gguf", kind))
        expected = {name: "Q4_0" if width % block else kind for name, width in widths.items()}
        assert {name: ours[name][0].name for name in widths} == expected
        assert "Q4_0" in expected.values()


def test_f8_is_no_target_because_it_needs_scales(wide, tmp_path):
    done = packwise("convert", wide / "f16.gguf", "-o", tmp_path / "out.gguf", "--type", "F8_E4M3", code=2)
    assert re.search("the types are .*Q2_0, Q1_0", done.stderr)


@pytest.mark.parametrize("kind", ["Q8_K", "I8", "I16", "I32", "I64", "F64"])
def test_a_type_that_is_not_for_weights_is_refused_by_name(shaped, tmp_path, kind):
    def retype(tensors):
        count, size = shaped_model.SIZES[Type[kind]]
        tensors["blk.1.ffn_up.weight"] = np.zeros((512, 256 // count * size), np.uint8), Type[kind]

    rewrite(shaped("tiny-llama"), tmp_path / "odd.gguf", edit=retype)
    message = refusal("logits", tmp_path / "odd.gguf", "--ids", "1", "-o", tmp_path / "out.npy")
    assert kind in message
    assert "blk.1.ffn_up.weight" in message


@pytest.mark.parametrize("kind", newer_types.NAMES)
def test_compare_accepts_ggmls_rounding_and_finds_swapped_tensors(wide, tmp_path, kind):
    def round_matrices(tensors):
        names = [name for name, (data, _) in tensors.items() if name.startswith("blk.") and data.ndim > 1]
        tensors.update(
            {name: (quantize(tensors[name][0].astype(np.float32), Type[kind]), Type[kind]) for name in names}
        )
        gate, up = "blk.2.ffn_gate.weight", "blk.2.ffn_up.weight"
        tensors[gate], tensors[up] = tensors[up], tensors[gate]

    with known_to_gguf():
        rewrite(wide / "f16.gguf", tmp_path / "rounded.gguf", edit=round_matrices)
    (tmp_path / "text.txt").write_text(families.TEXT)
    done = packwise(
        "compare", wide / "f16.gguf", tmp_path / "rounded.gguf", "--json", "-f", tmp_path / "text.txt", code=3
    )
    faults = {tensor["name"] for tensor in json.loads(done.stdout)["tensors"] if tensor["fault"]}
    assert faults == {"blk.2.ffn_gate.weight", "blk.2.ffn_up.weight"}


def test_q2_0_in_a_forks_blocks_of_128_is_refused_by_name(shaped, tmp_path):
    def retype(tensors):
        tensors["blk.1.ffn_up.weight"] = np.zeros((512, 2 * 34), np.uint8), Type.Q2_0

    with known_to_gguf():
        gguf.GGML_QUANT_SIZES[Type.Q2_0] = 128, 34
        rewrite(shaped("tiny-llama"), tmp_path / "fork.gguf", edit=retype)
    assert re.search(r"blk\.1\.ffn_up.*blocks of 128.*g64", refusal("inspect", tmp_path / "fork.gguf"))
