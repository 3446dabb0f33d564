"""`compare` on sound and on spoiled files, and `perplexity` against llama.cpp's."""

import json
import re
from html.parser import HTMLParser
from unittest.mock import ANY

import numpy as np
import pytest
from gguf import GGUFValueType

from support import awkward_files, families, llama_cpp, logits, mean_kl, packwise, refusal, wide_model


@pytest.fixture(scope="module")
def sound(wide):
    """Quantized by llama.cpp, so that the expected errors are not checked against their own source."""
    return llama_cpp.quantize(wide / "f16.gguf", wide / "sound.gguf", "Q4_K_M")


def compare(wide, *models, code=0):
    done = packwise("compare", wide / "checkpoint", *models, "--file", wide / "text.txt", "--json", code=code)
    return json.loads(done.stdout)


def text(value):
    return value, GGUFValueType.STRING, None


def swap(tensors):
    first, second = "blk.2.ffn_gate.weight", "blk.2.ffn_up.weight"
    tensors[first], tensors[second] = tensors[second], tensors[first]


def changing(name, change):
    return lambda tensors: tensors.update({name: (change(tensors[name][0]), tensors[name][1])})


def unpermute(rows):
    return rows.reshape(4, 32, 2, -1).swapaxes(1, 2).reshape(rows.shape)


# The keys to replace, the edit of the tensors, the words that must name the fault, and the layer where it shows.
FAULTS = {
    "swap": ({}, swap, "blk.2.ffn_gate.weight.*blk.2.ffn_up.weight.*swapped", 2),
    "permutation": ({}, changing("blk.0.attn_q.weight", unpermute), "blk.0.attn_q.weight.*Q/K RoPE permutation", 0),
    "norm": ({}, changing("blk.3.ffn_norm.weight", lambda norm: norm + 1), "blk.3.ffn_norm.weight.*off by one", 3),
    "scale": ({}, changing("output_norm.weight", lambda norm: norm * 2), "output_norm.weight.*scaled by 2", None),
    "nan": ({}, changing("blk.5.attn_norm.weight", lambda norm: norm * np.nan), "blk.5.attn_norm.weight.*NaN", 5),
    "missing": ({}, lambda tensors: tensors.pop("blk.1.ffn_up.weight"), "blk.1.ffn_up.weight is missing", None),
    "rope": ({"llama.rope.scaling.type": text("none")}, None, "rope scaling.*linear", 0),
    "epsilon": ({"llama.attention.layer_norm_rms_epsilon": (1e-6, GGUFValueType.FLOAT32, None)}, None, "eps", 0),
    "end": ({"tokenizer.ggml.eos_token_id": awkward_files.u32(257)}, None, "end-of-turn.*256.*257", None),
    "template": (
        {"tokenizer.chat_template": text(wide_model.TEMPLATE.replace(": ", ":"))},
        None,
        "chat template",
        None,
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_planted_fault_is_named_and_nothing_else_is_blamed(wide, sound, tmp_path, fault):
    keys, edit, words, layer = FAULTS[fault]
    awkward_files.rewrite(sound, tmp_path / "spoiled.gguf", keys, edit)
    report = compare(wide, tmp_path / "spoiled.gguf", code=3)
    faults = [difference for difference in report["differences"] if difference["fault"]]
    assert re.search(words, f"{faults[0]['name']}: {faults[0]['detail']}")
    assert len(faults) <= (2 if fault in ("swap", "end", "nan") else 1)
    assert report["first_parting_layer"] == layer


def test_sound_files_pass_and_the_figures_are_those_of_the_logits(wide, sound, tmp_path):
    coarse = llama_cpp.quantize(wide / "f16.gguf", tmp_path / "coarse.gguf", "IQ3_S")
    (tmp_path / "text.txt").write_text(families.TEXT)
    done = packwise(
        "compare", wide / "checkpoint", wide / "f16.gguf", sound, coarse, "-f", tmp_path / "text.txt", "--json"
    )
    reports = json.loads(done.stdout)["candidates"]
    assert [(report["differences"], report["first_parting_layer"]) for report in reports] == [([], None)] * 3
    assert reports[0]["mean_kl"] == 0 < reports[1]["mean_kl"] < reports[2]["mean_kl"]

    ids = families.encode(wide / "checkpoint", families.TEXT)
    reference, other = logits(wide / "f16.gguf", ids), logits(sound, ids)
    assert reports[1]["mean_kl"] == pytest.approx(mean_kl(reference, other), rel=1e-3)
    assert reports[1]["top1_agreement"] == pytest.approx((reference.argmax(-1) == other.argmax(-1)).mean())
    name = "blk.4.ffn_up.weight"
    before, after = (wide_model.read(path)[name][1] for path in (wide / "f16.gguf", sound))
    (entry,) = (tensor for tensor in reports[1]["tensors"] if tensor["name"] == name)
    assert entry["error"] == pytest.approx(np.linalg.norm(after - before) / np.linalg.norm(before), rel=1e-3)


def test_a_real_conversion_by_others_passes(smollm2_checkpoint, smollm2_q4_1):
    report = packwise("compare", smollm2_checkpoint, smollm2_q4_1, "--ctx", 64, "--chunks", 1).stdout
    assert "272 of 272" in report
    assert report.splitlines()[-1].startswith("Sound")


def test_the_page_stands_alone_and_keeps_names_as_text(wide, sound, tmp_path):
    spoiled = tmp_path / "<img src=x>.gguf"
    awkward_files.rewrite(sound, spoiled, {"tokenizer.chat_template": text("<script>alert(1)</script>")})
    compare(wide, sound, spoiled, "--html", tmp_path / "report.html", code=3)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed((tmp_path / "report.html").read_text())
    assert [tag for tag, attributes in tags if tag == "script" or {"src", "href"} & set(attributes)] == []
    assert sum(tag == "svg" for tag, _ in tags) == 6
    assert {str(spoiled), "Mean KL against size", "Mean KL against speed"} <= set(texts)
    # Each point of the first two plots has its name and error bars.
    assert texts.count("<img src=x>") == texts.count("sound") == 2
    assert tags.count(("path", {"class": "error", "d": ANY})) == 4


def test_the_report_rates_each_file_and_recommends_one_for_a_budget(wide, sound, tmp_path):
    files = [llama_cpp.quantize(wide / "f16.gguf", tmp_path / f"{kind}.gguf", kind) for kind in ("TQ2_0", "Q8_0")]
    coarse, fine = reports = compare(wide, *files)["candidates"]
    assert (coarse["rating"], fine["rating"]) == ("severe loss", "almost no loss")
    assert coarse["sound"]
    assert coarse["verdict"].startswith("Degraded")
    for report in reports:
        slow, fast = report["decode_tok_s_range"]
        assert slow <= report["decode_tok_s"] <= fast
        # 8 layers of one KV head of 64 values, in F16, for 256 tokens.
        assert report["memory_bytes"] == report["file_bytes"] + 8 * 2 * 64 * 2 * 256

    budget = fine["memory_bytes"]
    assert compare(wide, *files, sound, "--memory", budget)["recommended"] == str(files[1])
    assert compare(wide, *files, sound, "--memory", budget - 1)["recommended"] == str(sound)
    assert "None fits" in packwise("compare", wide / "f16.gguf", sound, "--memory", "1MB", "--chunks", 1).stdout
    table = packwise("compare", wide / "f16.gguf", *files, "--chunks", 1).stdout
    assert re.search(r"TQ2_0.gguf .* ± .* severe loss\n", table)
    assert re.search(r"From [\d.]+ MB of memory, use \S+Q8_0.gguf \(almost no loss", table)


def test_the_error_bar_is_the_standard_error_of_runs_of_tokens(wide, sound):
    ids = families.encode(wide / "checkpoint", wide_model.TEXT)[:256]
    reference, other = logits(wide / "f16.gguf", ids), logits(sound, ids)
    means = [mean_kl(reference[start : start + 64], other[start : start + 64]) for start in range(0, 256, 64)]
    assert compare(wide, sound, "--chunks", 1)["mean_kl_error"] == pytest.approx(np.std(means, ddof=1) / 2, rel=1e-2)


def test_the_text_that_a_file_was_calibrated_on_is_pointed_out(wide, tmp_path):
    packwise(
        "convert", wide / "f16.gguf", "-o", path := tmp_path / "out.gguf", "--type", "Q4_0", "-f", wide / "text.txt"
    )
    assert [note["name"] for note in compare(wide, path)["differences"]] == ["text"]
    assert "calibrated" not in packwise("compare", wide / "f16.gguf", path, "--chunks", 1).stdout


@pytest.mark.parametrize("add_bos", [False, True])
def test_perplexity_is_llama_cpps(wide, tmp_path, add_bos):
    model, flag = tmp_path / "model.gguf", (add_bos, GGUFValueType.BOOL, None)
    awkward_files.rewrite(wide / "f16.gguf", model, {"tokenizer.ggml.add_bos_token": flag})
    (tmp_path / "text.txt").write_text(wide_model.TEXT.replace("lazy", "<|endoftext|>") + "\n")
    ours = json.loads(packwise("perplexity", model, "--file", tmp_path / "text.txt", "--ctx", 64, "--json").stdout)
    expected = llama_cpp.perplexity(model, tmp_path / "text.txt", 64)
    assert (ours["perplexity"], ours["standard_error"]) == pytest.approx(expected, rel=1e-3)


def test_text_reads_the_same_however_it_was_saved(wide, tmp_path):
    def measure(data, run=packwise):
        (tmp_path / "text.txt").write_bytes(data)
        return run("perplexity", wide / "f16.gguf", "--file", tmp_path / "text.txt")

    assert (
        measure(wide_model.TEXT.encode()).stdout
        == measure(wide_model.TEXT.replace("\n", "\r\n").encode("utf-8-sig")).stdout
    )
    assert "UTF-8" in measure(wide_model.TEXT.encode("utf-16-le"), refusal)
    assert "has 5 tokens, but a chunk needs 256" in measure(b"short", refusal)
