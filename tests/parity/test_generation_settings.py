"""Suppressed tokens, end ids and sampling defaults: from a checkpoint, into both doors, and back into a file."""

import json
import re
import warnings

import gguf
import openai
import pytest
import tokenizers
import torch
import transformers
from gguf import TokenType

from packwise import save_gguf
from support import awkward_files, door, families, llama_cpp, packwise, refusal, vocabularies
from support.server import serve

V = gguf.GGUFValueType
SUPPRESS = "tokenizer.ggml.suppress_tokens"
DIGITS = range(15, 25)


def keys(path, *prefixes):
    fields = gguf.GGUFReader(path).fields.items()
    found = {name.split(".")[-1]: field.contents() for name, field in fields if name.startswith(prefixes)}
    return {name: round(value, 6) if isinstance(value, float) else value for name, value in found.items()}


def generation_keys(path):
    return keys(path, "general.sampling.", SUPPRESS, "tokenizer.ggml.eo")


def with_sampling(source, target, **settings):
    typed = {f"general.sampling.{name}": (value, V.get_type(value), None) for name, value in settings.items()}
    awkward_files.rewrite(source, target, typed)
    return target


def llama_cpp_ends(model):
    log = llama_cpp.run("llama-tokenize", "-m", model, "-p", "a").stderr.decode()
    return {int(id) for id in re.findall(r"EOG token\s+= (\d+)", log)}


@pytest.fixture(scope="module")
def only_digits(shaped, tmp_path_factory):
    """A model of random weights whose file suppresses every token but the ten digits."""
    path = tmp_path_factory.mktemp("suppressed") / "model.gguf"
    banned = [-1, *(id for id in range(1024) if id not in DIGITS), 5000]
    template = ("{% for message in messages %}{{ message.content }}{% endfor %}", V.STRING, None)
    changes = {SUPPRESS: (banned, V.ARRAY, V.INT32), "tokenizer.chat_template": template}
    awkward_files.rewrite(shaped("tiny-llama"), path, changes)
    return path


def test_run_never_samples_a_suppressed_token(only_digits, shaped):
    def run(model, *flags):
        return packwise("run", model, "abc abc abc", "--raw", "-n", 24, "--seed", 1, *flags).stdout.strip()

    greedy = run(only_digits, "--temp", 0, "--speculate", "off")
    assert re.fullmatch(r"\d{24}", greedy)
    assert not run(shaped("tiny-llama"), "--temp", 0).isdigit()
    assert run(only_digits, "--temp", 0, "--speculate", shaped("tiny-llama")) == greedy
    assert re.fullmatch(r"\d{24}", run(only_digits, "--temp", 50, "--top-k", 0, "--top-p", 1, "--min-p", 0))

    model, tokenizer = door.load(only_digits), door.tokenizer(only_digits)
    prompt = tokenizer("abc abc abc", return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=4)[0, -4:]) == greedy[:4]
    torch.manual_seed(0)
    assert set(model.generate(**prompt, max_new_tokens=8, do_sample=True, top_k=0)[0, -8:].tolist()) <= set(DIGITS)


def test_the_server_never_samples_a_suppressed_token(only_digits):
    def json_format(kind):
        return {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": kind}}}

    with serve(only_digits) as server:
        for request in [{}, {"temperature": 2, "seed": 1}, {"logit_bias": {"70": 100}}]:
            assert re.fullmatch(r"\d{12}", server.complete("abc", max_tokens=12, **request).choices[0].text)
        answer = server.chat("abc", max_tokens=12, response_format=json_format("number"), logit_bias={"12": 100})
        assert answer.choices[0].message.content.isdigit()
        with pytest.raises(openai.APIError, match="suppress_tokens"):
            server.chat("abc", max_tokens=12, response_format=json_format("boolean"))


def test_each_sampling_default_is_applied_or_named(shaped, tmp_path):
    unusable = {"top_p": 7.0, "min_p": "low", "mirostat": 2, "xtc_probability": 0.5, "sequence": "top_k;temperature"}
    idle = {"mirostat_tau": 3.0, "xtc_threshold": 0.1, "penalty_last_n": 8, "next_years": 0}
    model = with_sampling(shaped("tiny-llama"), tmp_path / "model.gguf", top_k=1, **unusable, **idle)
    done = packwise("run", model, "abc", "--raw", "-n", 12)
    assert done.stdout == packwise("run", shaped("tiny-llama"), "abc", "--raw", "-n", 12, "--temp", 0).stdout
    assert re.findall(r"warning: the file's general.sampling.(\w+)", done.stderr) == list(unusable)
    with pytest.warns(UserWarning, match="is not applied") as caught:
        settings = door.load(model).generation_config
    assert re.findall(r"general.sampling.(\w+)", " ".join(str(item.message) for item in caught)) == list(unusable)
    assert (settings.do_sample, settings.top_k, settings.top_p) == (True, 1, None)


def test_greedy_decoding_keeps_the_repetition_penalty(shaped, tmp_path):
    model = with_sampling(shaped("tiny-llama"), tmp_path / "model.gguf", temp=0.0, top_k=5, penalty_repeat=1.3)
    settings = door.load(model).generation_config
    assert (settings.do_sample, settings.top_k, settings.repetition_penalty) == (False, None, 1.3)
    settings.validate(strict=True)


@pytest.mark.parametrize(
    "names",
    [
        ["<|fim_pad|>", "<reponame>", "<|file_sep|>", "<|fim_prefix|>", "[EOS]", "_<EOT>", "<|end|>", "</s>"],
        ["<|flush|>", "<|calls|>", "<|end|>", "[PAD]"],
        ["<|return|>", "<|call|>", "<|end|>", "<fim_pad>", "<|repo_name|>"],
    ],
    ids=["code", "solar", "harmony"],
)
def test_generation_ends_where_llama_cpp_ends_it(names, shaped, tmp_path):
    fields = gguf.GGUFReader(shaped("tiny-llama")).fields
    tokens, kinds = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    for id, name in enumerate(names, 1000):
        tokens[id], kinds[id] = name, TokenType.CONTROL if name == "</s>" else TokenType.USER_DEFINED
    changes = {"tokens": (tokens, V.ARRAY, V.STRING), "token_type": (kinds, V.ARRAY, V.INT32)}
    changes |= {"eom_token_id": awkward_files.u32(7)}
    changes |= {"fim_sep_token_id": awkward_files.u32(8)} if "[PAD]" in names else {}
    model = tmp_path / "model.gguf"
    awkward_files.rewrite(shaped("tiny-llama"), model, {f"tokenizer.ggml.{k}": v for k, v in changes.items()})
    assert set(door.load(model).generation_config.eos_token_id) == llama_cpp_ends(model)


def checkpoint(folder, **files):
    """Its tokens are 256 bytes, <|endoftext|>, "he", then <|im_end|> at 258 and <|a|> to <|d|>."""
    families.save_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|im_end|>", "<|a|>", "<|b|>", "<|c|>", "<|d|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    vocabularies.add_weights(folder, 263, **files)
    return "convert", folder, "-o", folder / "out.gguf", "--type", "F32"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0, "repetition_penalty": 1.05},
            {"temp": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0, "penalty_repeat": 1.05},
        ),
        ({"do_sample": True, "top_k": 64}, {"temp": 1, "top_k": 64}),
        ({"do_sample": False, "temperature": 0.7, "top_p": 0.8}, {"temp": 0, "top_p": 0.8}),
        ({"temperature": 0.7, "top_k": None, "mirostat": 2}, {"temp": 0.7, "mirostat": 2}),
        ({"suppress_tokens": [5, 6], "bad_words_ids": [[9]]}, {"suppress_tokens": [5, 6, 9]}),
        ({"max_new_tokens": 9, "typical_p": 1.0, "suppress_tokens": []}, {}),
    ],
)
def test_convert_carries_over_the_generation_config(settings, expected, tmp_path):
    assert "warning" not in packwise(*checkpoint(tmp_path, generation_config=settings)).stderr
    assert keys(tmp_path / "out.gguf", "general.sampling.", SUPPRESS) == expected


def test_convert_names_what_it_cannot_carry_over(tmp_path):
    settings = {"typical_p": 0.9, "bad_words_ids": [[1, 2]], "stop_strings": ["he"], "begin_suppress_tokens": [3]}
    warning = packwise(*checkpoint(tmp_path, generation_config=settings)).stderr
    assert re.search("warning: .*typical_p, begin_suppress_tokens, bad_words_ids .*, stop strings", warning)
    assert generation_keys(tmp_path / "out.gguf") == {"eos_token_id": 256}
    message = refusal(*checkpoint(tmp_path, generation_config={"top_k": "many"}))
    assert 'generation_config.json: top_k must be an integer, not "many"' in message


@pytest.mark.parametrize(
    "files",
    [
        {"generation_config": {"eos_token_id": [258, 259, 260, 999]}},
        {"generation_config": {"eos_token_id": 259}, "config": {"eos_token_id": [260]}},
        {"generation_config": {"stop_token_ids": [259], "stop_strings": "<|b|>"}},
        {"generation_config": {"eos_token_ids": [259], "eom_token_id": 260}},
        {"tokenizer_config": {"eos_token": ["<|endoftext|>", "<|a|>"], "extra_special_tokens": {"eot_token": "<|b|>"}}},
        {"special_tokens_map": {"eos_token": {"content": "<|a|>"}, "eot_token": "<|b|>"}},
    ],
    ids=json.dumps,
)
def test_end_ids_however_they_are_spelled(files, tmp_path):
    packwise(*checkpoint(tmp_path, **files))
    model = tmp_path / "out.gguf"
    assert set(door.load(model).generation_config.eos_token_id) == llama_cpp_ends(model) == {256, 258, 259, 260}


def test_save_gguf_writes_the_generation_config(tmp_path):
    settings = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "suppress_tokens": [5]}
    settings["eos_token_id"] = [259, 260, 261, 262]
    packwise(*checkpoint(tmp_path, generation_config=settings, config={"eos_token_id": 256}))
    base, saved = tmp_path / "out.gguf", tmp_path / "saved.gguf"
    tokenizer, original = door.tokenizer(base), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model = door.load(base)
    assert set(model.generation_config.eos_token_id) == {256, *range(258, 263)}
    for source in original, model:
        with warnings.catch_warnings(action="error"):
            save_gguf(source, tokenizer, saved)
        assert generation_keys(saved) == generation_keys(base)

    changes = {"temperature": 0.3, "top_k": 7, "suppress_tokens": [], "eos_token_id": [260], "typical_p": 0.5}
    model.generation_config.update(**changes)
    with pytest.warns(UserWarning, match="left out: typical_p"):
        save_gguf(model, None, saved)
    assert generation_keys(saved) == {"temp": 0.3, "top_k": 7, "top_p": 0.9, "eos_token_id": 256, "eot_token_id": 260}
    model = door.load(base)
    model.generation_config.do_sample = False
    save_gguf(model, None, saved)
    assert generation_keys(saved) == generation_keys(base) | {"temp": 0}
