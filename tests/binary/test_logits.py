"""Packed logits against llama.cpp's on files that we did not convert, and the `logits` command itself."""

import json
import re

import gguf
import numpy as np
import pytest

from support import ROOT, awkward_files, families, llama_cpp, logits, mean_kl, packwise, refusal, shaped_model

PROSE = (
    "The sky looks blue because air scatters short wavelengths of sunlight far more strongly than long ones. "
    "At sunset the light crosses much more air, so that most of the blue is lost and red remains. "
    "In 1871 Lord Rayleigh showed that the effect varies with the fourth power of the frequency."
)
IDS = list(range(3, 1000, 23))


def dequantized(source, target):
    """A float32 copy, unpacked by gguf-py."""

    def unpack(tensors):
        tensors.update({name: (gguf.dequantize(*tensor), awkward_files.F32) for name, tensor in tensors.items()})

    awkward_files.rewrite(source, target, edit=unpack)
    return target


@pytest.mark.parametrize("name", [name for name in shaped_model.SHAPES if name.startswith("tiny-")])
def test_k_quants_are_as_close_to_float32_as_llama_cpp(name, shaped, tmp_path):
    path = shaped(name)
    ids, reference = llama_cpp.logits(dequantized(path, tmp_path / "f32.gguf"), PROSE, *llama_cpp.FLOAT32)
    _, peer = llama_cpp.logits(path, PROSE, *llama_cpp.QUANTIZED_ACTIVATIONS)
    assert mean_kl(reference, logits(path, ids, "--exact")) < 1e-8
    assert mean_kl(reference, logits(path, ids)) <= 1.25 * mean_kl(reference, peer)


def test_a_trained_model_is_as_close_to_float32_as_llama_cpp(smollm2_q4_1, tmp_path):
    float32 = llama_cpp.quantize(smollm2_q4_1, tmp_path / "f32.gguf", "F32", "--allow-requantize")
    ids, reference = llama_cpp.logits(float32, PROSE, *llama_cpp.FLOAT32)
    float32.unlink()
    _, peer = llama_cpp.logits(smollm2_q4_1, PROSE, *llama_cpp.QUANTIZED_ACTIVATIONS)
    assert mean_kl(reference, logits(smollm2_q4_1, ids, "--exact")) < 1e-8
    assert mean_kl(reference, logits(smollm2_q4_1, ids)) <= 1.25 * mean_kl(reference, peer)


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_a_quantized_cache_is_as_close_as_llama_cpp(kind, smollm2_q4_1):
    # Any change of rounding draws the cache's errors anew, and over a short text one token can double their mean.
    text = PROSE + (ROOT / "crates/measure/src/sample.txt").read_text()[:1500]
    ids, peer = llama_cpp.logits(smollm2_q4_1, text, "-fa", "on", "-ctk", kind, "-ctv", kind)
    reference = logits(smollm2_q4_1, ids, "--exact")
    ours = logits(smollm2_q4_1, ids, "--exact", "--kv-type", kind)
    assert mean_kl(reference, ours) <= 1.25 * mean_kl(reference, peer)


def test_each_cache_type_costs_more_accuracy_than_the_last(shaped):
    path = shaped("tiny-llama")
    reference = logits(path, IDS, "--exact")
    f16, q8, q4 = (mean_kl(reference, logits(path, IDS, "--exact", "--kv-type", t)) for t in ["f16", "q8_0", "q4_0"])
    assert 0 < f16 < 1e-6 < q8 < 2e-4 < q4 < 3e-2


@pytest.mark.parametrize(("name", "cache"), [("tiny-llama", "f16"), ("tiny-llama", "q4_0"), ("tiny-qwen35moe", "f16")])
def test_logits_do_not_depend_on_threads_or_chunks(name, cache, shaped):
    ids = np.random.default_rng(0).integers(0, 1024, 600).tolist()
    whole = logits(shaped(name), ids, "--kv-type", cache, "-t", 2)
    for flags in [("-t", 1, "--step", 1), ("-t", 3, "--step", 77)]:
        assert np.array_equal(logits(shaped(name), ids, "--kv-type", cache, *flags), whole)


def test_awkward_files_give_the_clean_logits(awkward):
    folder, cases = awkward
    clean = {name: logits(folder / name, IDS) for name in {case["same_as"] for case in cases if "same_as" in case}}
    assert len(clean) >= 2
    for case in cases:
        if "same_as" in case:
            assert np.array_equal(logits(folder / case["file"], IDS), clean[case["same_as"]]), case


def test_rope_scalings_change_the_logits_as_in_llama_cpp(awkward, tmp_path):
    folder, cases = awkward
    files = [folder / case["file"] for case in cases if case.get("like_peer")]
    assert len(files) == 3
    for path in files:
        ids, peer = llama_cpp.logits(dequantized(path, tmp_path / path.name), families.TEXT, *llama_cpp.FLOAT32)
        assert mean_kl(peer, logits(path, ids, "--exact")) < 1e-8, path.name
        assert mean_kl(peer, logits(folder / "clean-llama.gguf", ids, "--exact")) > 1e-4, path.name


def test_damaged_files_are_refused_with_their_cause(awkward, tmp_path):
    folder, cases = awkward
    damaged = [case for case in cases if "error" in case]
    assert len(damaged) >= 13
    for case in damaged:
        message = refusal("logits", folder / case["file"], "--ids", "1", "-o", tmp_path / "out.npy")
        assert re.search(case["error"], message.replace(str(folder), ""), re.IGNORECASE), (case, message)
    assert not list(tmp_path.iterdir())


def test_bad_ids_are_refused_and_nothing_is_overwritten(shaped, tmp_path):
    path, output = shaped("tiny-llama"), tmp_path / "out.npy"
    output.write_text("precious")
    assert "1024 is outside" in refusal("logits", path, "--ids", "1,1024", "-o", output)
    message = refusal("logits", path, "--ids", "1,2,3,4,5", "--ctx", 4, "-o", output)
    assert "5 tokens" in message
    assert "holds 4" in message
    packwise("logits", path, "--ids", "1,x", "-o", output, code=2)
    assert output.read_text() == "precious"
    assert "one of the inputs" in refusal("logits", path, "--ids", "1", "-o", path)
    packwise("logits", path, "--ids", json.dumps([1, 2, 3]), "-o", output)
    assert np.array_equal(np.load(output), logits(path, [1, 2, 3]))
