"""Conversions that run the model: sampled text, `--method gptq`, `--size`, and resuming."""

import json
import signal
import subprocess
import time

import gguf
import numpy as np
import pytest

from support import BINARY, ROOT, families, llama_cpp, logits, mean_kl, models, packwise, refusal, wide_model

HELD_OUT = (
    "The committee met on Thursday to discuss the harbour, which has silted up since the ferry stopped running. "
    "Several fishermen argued that dredging would cost less than a new pier, but the engineer's report was doubtful. "
    "After two hours the chair proposed a survey of the channel, to be paid for by the county, and nobody objected."
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Sampled text is kept here."""
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))


def convert(source, output, *flags):
    packwise("convert", source, "-o", output, *flags)
    return output


def divergence(source, path, ids):
    return mean_kl(logits(source, ids, "--exact"), logits(path, ids, "--exact"))


@pytest.mark.parametrize("name", families.CASES)
def test_a_stage_at_a_time_gives_the_logits_of_a_whole_pass(family_gguf, name):
    path, ids = family_gguf(name), list(range(3, 250, 4))
    staged = subprocess.check_output([BINARY.with_name("stages"), path, *map(str, ids)])
    # LongRoPE depends on the context, which for `logits` is otherwise the number of ids.
    context = next(
        field.contents() for name, field in gguf.GGUFReader(path).fields.items() if name.endswith(".context_length")
    )
    assert staged == logits(path, ids, "--ctx", context).tobytes()


def test_gptq_on_trained_weights_beats_llama_quantize_and_runs_in_llama_cpp(tmp_path):
    source = convert(models.checkpoint("openai-community/gpt2"), tmp_path / "source.gguf", "--type", "F16")
    text = ROOT / "crates" / "measure" / "src" / "sample.txt"
    packwise("imatrix", source, "-f", text, "-o", imatrix := tmp_path / "imatrix.gguf")
    theirs = llama_cpp.quantize(source, tmp_path / "theirs.gguf", "Q3_K_M", "--imatrix", imatrix)
    flags = ("--type", "Q3_K_M", "--method", "gptq", "--file", text, "--imatrix", imatrix)
    ours = convert(source, tmp_path / "ours.gguf", *flags)
    assert ours.stat().st_size <= theirs.stat().st_size
    ids, in_llama_cpp = llama_cpp.logits(ours, HELD_OUT)
    exact = logits(source, ids, "--exact")
    assert mean_kl(exact, logits(ours, ids, "--exact")) < 0.7 * mean_kl(exact, logits(theirs, ids, "--exact"))
    assert mean_kl(exact, in_llama_cpp) < 1.5 * mean_kl(exact, logits(ours, ids))


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4", "gpt-oss", "deepseek-v3"])
def test_gptq_helps_experts_and_shared_caches(tmp_path, name):
    families.build(families.CASES[name], tmp_path)
    source = convert(tmp_path, tmp_path / "source.gguf", "--type", "F32")
    nearest, fed = (
        convert(source, tmp_path / f"{method}.gguf", "--type", "Q4_0", "--method", method, "--tokens", 2048)
        for method in ("nearest", "gptq")
    )
    before, after = wide_model.data(nearest), wide_model.data(fed)
    assert all(before[name] != after[name] for name in before if name.endswith(("_exps.weight", "ffn_down.weight")))
    ids = families.encode(tmp_path, HELD_OUT)[:200]
    assert divergence(source, fed, ids) < divergence(source, nearest, ids)


def test_sampled_text_reaches_every_expert_and_is_the_same_on_any_threads(family_gguf, tmp_path):
    model = family_gguf("qwen3moe")
    # One chunk would leave some expert short of tokens.
    first = convert(model, tmp_path / "first.gguf", "--type", "Q4_0", "--tokens", 64, "--method", "gptq")
    chunks = gguf.GGUFReader(first).fields["quantize.imatrix.chunks_count"].contents()
    assert chunks > 1
    flags = ("--type", "Q4_0", "--tokens", 64, "--method", "gptq", "-t", 1)
    elsewhere = {"HF_ASSETS_CACHE": tmp_path / "empty", "PACKWISE_ISA": "portable"}
    packwise("convert", model, "-o", tmp_path / "second.gguf", *flags, env=elsewhere)
    assert first.read_bytes() == (tmp_path / "second.gguf").read_bytes()

    packwise("imatrix", model, "-o", tmp_path / "imatrix.gguf")
    counts = [
        t.data for t in gguf.GGUFReader(tmp_path / "imatrix.gguf").tensors if t.name.endswith("exps.weight.counts")
    ]
    assert np.min(counts) >= 16


def test_sampled_text_has_chat_turns_and_documents(wide, tmp_path):
    convert(wide / "f16.gguf", tmp_path / "out.gguf", "--type", "IQ2_XXS", "--tokens", 1024)
    [entry] = (tmp_path / "assets").rglob("*.step")
    tokens = gguf.GGUFReader(entry).fields["tokens"].contents()
    assert len(tokens) == 1024
    for opening in ("The river rises", "user: Write a Python function"):
        assert json.dumps(families.encode(wide / "checkpoint", opening))[1:-1] in json.dumps(tokens)


@pytest.mark.parametrize("entry", ["probe.step", "gptq-3.step"])
def test_a_killed_conversion_resumes_and_writes_the_same_file(wide, tmp_path, entry):
    flags = ["--bpw", "4.4", "--method", "gptq", "--tokens", "64", "-f", wide / "text.txt"]
    output, folder = tmp_path / "out.gguf", tmp_path / "out.gguf.resume"
    with subprocess.Popen([BINARY, "convert", wide / "f16.gguf", "-o", output, *flags]) as process:
        while not (folder / entry).exists():
            assert process.poll() is None
            time.sleep(0.001)
        process.send_signal(signal.SIGKILL)
    assert not output.exists()
    if entry.startswith("gptq"):
        # An entry that is used again shows in the result.
        kept = (folder / "gptq-1.step").read_bytes()
        (folder / "gptq-1.step").write_bytes(kept[:-40] + bytes(40))
    assert "resuming" in packwise("convert", wide / "f16.gguf", "-o", output, *flags).stderr
    assert not folder.exists()
    resumed, whole = output.read_bytes(), convert(wide / "f16.gguf", tmp_path / "whole.gguf", *flags).read_bytes()
    changed = (np.frombuffer(resumed, np.uint8) != np.frombuffer(whole, np.uint8)).sum()
    assert 0 < changed <= 40 if entry.startswith("gptq") else changed == 0


def test_what_other_options_left_behind_is_not_used(wide, tmp_path):
    output, common = tmp_path / "out.gguf", ("--method", "gptq", "-f", wide / "text.txt")
    command = [BINARY, "convert", wide / "f16.gguf", "-o", output, "--type", "Q2_K", *common]
    with subprocess.Popen(command) as process:
        while not (tmp_path / "out.gguf.resume" / "gptq-2.step").exists():
            assert process.poll() is None
            time.sleep(0.001)
        process.kill()
    (tmp_path / "out.gguf.resume" / "notes.txt").write_text("mine")
    paths = [convert(wide / "f16.gguf", path, "--type", "Q4_K_S", *common) for path in (output, tmp_path / "new.gguf")]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert [path.name for path in (tmp_path / "out.gguf.resume").iterdir()] == ["notes.txt"]


def test_options_that_cannot_work_are_refused(wide, tmp_path):
    source = ("convert", wide / "f16.gguf", "-o", tmp_path / "out.gguf")
    assert "does nothing for Q8_0" in refusal(*source, "--method", "gptq")
    assert "from 64 to" in packwise(*source, "--type", "Q4_0", "--tokens", 10**9, code=2).stderr
    assert "leave out --tokens" in packwise(*source, "--tokens", 99, "-f", wide / "text.txt", code=2).stderr
    assert "unless it is calibrated" in refusal("pull", f"{wide / 'checkpoint'}:IQ2_M")
    assert "give --file" in refusal("imatrix", wide / "f16.gguf", "-o", tmp_path / "imatrix.gguf", "--ctx", 64)
