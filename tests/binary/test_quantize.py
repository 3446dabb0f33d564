"""Types, mixes and importance matrices, against llama-quantize and llama-imatrix."""

import json
import re

import gguf
import numpy as np
import pytest

from support import families, llama_cpp, logits, mean_kl, packwise, refusal, wide_model

SEARCHED = "Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K_M Q4_K_M Q5_K_M IQ4_NL IQ4_XS"
CODEBOOKS = "IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ3_XXS IQ3_XS IQ3_S IQ3_M"
OTHERS = "F32 BF16 Q8_0 Q3_K_S Q3_K_L Q4_K_S Q5_K_S Q6_K"


@pytest.fixture(scope="module")
def original(wide):
    return {name: values for name, (_, values) in wide_model.read(wide / "f16.gguf").items()}


@pytest.fixture(scope="module")
def imatrix(wide):
    packwise("imatrix", wide / "checkpoint", "--file", wide / "text.txt", "-o", wide / "imatrix.gguf", "--ctx", 64)
    return wide / "imatrix.gguf"


def mean_squares(path):
    tensors = {name: values for name, (_, values) in wide_model.read(path).items()}
    names = [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]
    return {name: np.atleast_2d(tensors[f"{name}.in_sum2"]) / tensors[f"{name}.counts"].clip(1) for name in names}


def convert(source, output, *flags):
    packwise("convert", source, "-o", output, *flags)
    return output


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    ("kind", "calibrated"),
    [(kind, False) for kind in f"{SEARCHED} {OTHERS}".split()]
    + [(kind, True) for kind in f"{SEARCHED} {CODEBOOKS} Q2_K_S".split()],
)
def test_a_mix_has_the_types_of_llama_quantize_and_no_more_error(wide, original, imatrix, tmp_path, kind, calibrated):
    flags, importance = (("--imatrix", imatrix), mean_squares(imatrix)) if calibrated else ((), {})
    ours = convert(wide / "f16.gguf", tmp_path / "ours.gguf", "--type", kind, *flags)
    theirs = llama_cpp.quantize(wide / "f16.gguf", tmp_path / "theirs.gguf", kind, *flags)
    assert types(ours) == types(theirs)
    assert len({gguf.GGUFReader(path).fields["general.file_type"].contents() for path in (ours, theirs)}) == 1

    def errors(path):
        tensors = wide_model.read(path).items()
        return {name: ((values - original[name]) ** 2 * importance.get(name, 1)).sum() for name, (_, values) in tensors}

    our_errors = errors(ours)
    assert [name for name, error in errors(theirs).items() if our_errors[name] > error] == []


def test_rows_too_narrow_for_a_type_fall_back_as_in_llama_quantize(tmp_path):
    families.build(families.CASES["qwen35moe"], tmp_path)
    source = convert(tmp_path, tmp_path / "f32.gguf", "--type", "F32")
    for kind in ("Q2_K", "Q4_K_M", "Q5_K_M", "IQ4_XS"):
        ours = convert(tmp_path, tmp_path / "ours.gguf", "--type", kind)
        assert types(ours) == types(llama_cpp.quantize(source, tmp_path / "theirs.gguf", kind))


@pytest.mark.parametrize("kind", ["Q2_K", "Q4_K_M", "Q5_1", "IQ4_XS"])
def test_llama_cpp_runs_our_file_about_as_well_as_its_own(wide, tmp_path, kind):
    ids, ours = llama_cpp.logits(convert(wide / "checkpoint", tmp_path / "ours.gguf", "--type", kind), families.TEXT)
    _, theirs = llama_cpp.logits(llama_cpp.quantize(wide / "f16.gguf", tmp_path / "theirs.gguf", kind), families.TEXT)
    reference = logits(wide / "f16.gguf", ids, "--exact")
    assert mean_kl(reference, ours) < 1.2 * mean_kl(reference, theirs)


@pytest.mark.parametrize("family", ["wide", "qwen3moe"])
def test_our_importance_matrix_is_llama_cpps(wide, tmp_path, family):
    model = wide / "f16.gguf"
    if family != "wide":
        families.build(families.CASES[family], tmp_path)
        model = convert(tmp_path, tmp_path / "f32.gguf", "--type", "F32")
    packwise("imatrix", model, "-f", wide / "text.txt", "-o", tmp_path / "ours.gguf", "--ctx", 64, "--exact")
    common = ("-m", model, "-f", wide / "text.txt", "-c", 64, "-b", 64, "-t", 2, *llama_cpp.FLOAT32)
    llama_cpp.run("llama-imatrix", *common, "--process-output", "-o", tmp_path / "theirs.gguf")
    ours, theirs = mean_squares(tmp_path / "ours.gguf"), mean_squares(tmp_path / "theirs.gguf")
    assert set(theirs) == set(ours)
    for name, means in theirs.items():
        np.testing.assert_allclose(ours[name], means, rtol=0.01, err_msg=name)


@pytest.mark.parametrize("layout", ["gguf", "dat"])
def test_llama_cpps_importance_matrices_are_read(wide, imatrix, tmp_path, layout):
    theirs = tmp_path / f"theirs.{layout}"
    llama_cpp.run(
        "llama-imatrix", "-m", wide / "f16.gguf", "--in-file", imatrix, "--output-format", layout, "-o", theirs
    )
    plain, ours, rewritten = (
        wide_model.read(convert(wide / "f16.gguf", tmp_path / "out.gguf", "--type", "Q3_K_S", *flags))[
            "blk.3.attn_q.weight"
        ][1]
        for flags in ((), ("--imatrix", imatrix), ("--imatrix", theirs))
    )
    assert np.abs(rewritten - ours).mean() < 0.01 * np.abs(plain - ours).mean()


def test_the_wrong_importance_matrix_is_refused(wide, imatrix, smollm2_checkpoint, tmp_path):
    output = ("-o", tmp_path / "out.gguf", "--type", "Q4_0")
    assert "for another model" in refusal("convert", smollm2_checkpoint, *output, "--imatrix", imatrix)
    assert "not an importance matrix" in refusal("convert", wide / "f16.gguf", *output, "--imatrix", wide / "f16.gguf")


def test_a_measured_mix_beats_q4_k_m_at_its_size(wide, imatrix, tmp_path):
    theirs = llama_cpp.quantize(wide / "f16.gguf", tmp_path / "theirs.gguf", "Q4_K_M", "--imatrix", imatrix)
    size = theirs.stat().st_size
    ours = convert(wide / "checkpoint", tmp_path / "ours.gguf", "--size", size, "--imatrix", imatrix, "--tokens", 1024)
    assert 0.99 * size < ours.stat().st_size <= size
    held_out = "Pack my box with five dozen liquor jugs; how vexingly quick daft zebras jump! " * 3
    ids, our_logits = llama_cpp.logits(ours, held_out)
    reference = logits(wide / "f16.gguf", ids, "--exact")
    assert mean_kl(reference, our_logits) < 0.8 * mean_kl(reference, llama_cpp.logits(theirs, held_out)[1])


def test_bits_per_weight_are_met_or_refused(wide, tmp_path):
    (tmp_path / "short.txt").write_text(families.TEXT)
    path = convert(wide / "f16.gguf", tmp_path / "out.gguf", "--bpw", 3.3, "--file", tmp_path / "short.txt")
    assert 3.27 < json.loads(packwise("inspect", path, "--json").stdout)["bits_per_weight"] <= 3.3
    assert "the smallest is" in refusal("convert", wide / "f16.gguf", "-o", path, "--bpw", 2)
    packwise("convert", wide / "f16.gguf", "-o", path, "--bpw", 4, "--type", "Q4_0", code=2)


def test_a_mix_that_is_larger_than_its_name_says_why(wide, tmp_path):
    families.build(families.CASES["qwen35moe"], tmp_path)
    note = packwise("convert", tmp_path, "-o", tmp_path / "out.gguf", "--type", "Q2_K").stderr
    assert re.search(
        r"Q2_K takes 2.62 bits per weight.* rows of [\d or]+ values, which do not fill blocks of 256", note
    )
    assert "note" not in packwise("convert", wide / "f16.gguf", "-o", tmp_path / "out.gguf", "--type", "Q6_K").stderr
