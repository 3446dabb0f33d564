"""--disk-cache: prompts outlive the server, and never change a result."""

import random
import shutil

import pytest

from support import refusal, tuned
from support.server import serve

PAGE = 32


def prompt(seed, length=150):
    return random.Random(seed).choices(range(256), k=length)


def ask(model, ids, *flags, logs=False):
    """In a server of its own: the reply's exact logprobs, the tokens that came from a cache, and the log."""
    with serve(model, *flags, logs=logs) as server:
        reply = server.complete(ids, max_tokens=12, logprobs=1, extra_body={"ignore_eos": True})
    return reply.choices[0].logprobs, reply.usage.prompt_tokens_details.cached_tokens, "".join(server.log)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", []),
        ("llama", ["--kv-type", "q4_0"]),
        ("llama", ["--cached-prompts", 0]),
        ("gemma4", []),
        ("gpt-oss", ["--exact"]),
        ("qwen35", []),
        ("lfm2", []),
    ],
)
def test_a_prompt_is_restored_after_a_restart(family_gguf, tmp_path, name, flags):
    model, cache = family_gguf(name), ["--disk-cache", tmp_path, *flags]
    expected, *_ = ask(model, prompt(0), *flags)
    assert ask(model, prompt(0), *cache)[:2] == (expected, 0)
    logprobs, cached, _ = ask(model, prompt(0), *cache)
    assert (logprobs, cached > 150 - PAGE) == (expected, True)

    longer = prompt(0) + prompt(1, 40)
    logprobs, cached, _ = ask(model, longer, *cache)
    assert (logprobs, cached > 150 - PAGE) == (ask(model, longer, *flags)[0], True)


def test_entries_belong_to_one_model_adapter_and_cache_type(tmp_path):
    base = tuned.base("llama", tmp_path)
    for name, size in ("one", 0.05), ("two", 0.06):
        tuned.with_lora(base.load(), size=size).save_pretrained(tmp_path / name)
    cache = ["--disk-cache", tmp_path / "cache"]
    settings = [[], ["--kv-type", "q8_0"], ["--exact"], ["--lora", tmp_path / "one"], ["--lora", tmp_path / "two"]]
    assert [ask(base.file, prompt(0), *cache, *flags)[1] for flags in settings] == [0] * 5
    assert [ask(base.file, prompt(0), *cache, *flags)[1] for flags in settings] == [4 * PAGE] * 5
    # A file that has been replaced, even with its old size and time.
    shutil.move(shutil.copy2(base.file, tmp_path / "copy"), base.file)
    assert ask(base.file, prompt(0), *cache)[1] == 0


@pytest.mark.parametrize("name", ["llama", "qwen35"])
@pytest.mark.parametrize("damage", [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data[:50]])
def test_a_damaged_entry_is_skipped_and_written_again(family_gguf, tmp_path, name, damage):
    model, cache = family_gguf(name), ["--disk-cache", tmp_path]
    expected, *_ = ask(model, prompt(0), *cache)
    (entry,) = tmp_path.glob(f"*-{3 * PAGE}-page0*")
    entry.write_bytes(damage(entry.read_bytes()))
    logprobs, cached, log = ask(model, prompt(0), *cache, logs=True)
    assert (logprobs, cached <= 2 * PAGE, "skipped a damaged entry" in log) == (expected, True, True)
    assert ask(model, prompt(0), *cache)[1] > 150 - PAGE


def test_the_folder_keeps_to_its_size_and_to_its_own_files(family_gguf, tmp_path):
    def size():
        return sum(entry.stat().st_size for entry in tmp_path.glob("*.packwise-kv"))

    model, notes = family_gguf("llama"), tmp_path / "notes.txt"
    notes.write_text("mine")
    ask(model, prompt(0), "--disk-cache", tmp_path)
    two_prompts = 2 * size()
    cache = ["--disk-cache", tmp_path, "--disk-cache-size", two_prompts]
    cached = [ask(model, prompt(seed), *cache)[1] > 0 for seed in (1, 0, 2, 0, 1)]
    assert cached == [False, True, False, True, False]
    assert (size(), notes.read_text()) == (two_prompts, "mine")
    assert "notes.txt" in refusal("serve", model, "--port", 0, "--disk-cache", notes)
