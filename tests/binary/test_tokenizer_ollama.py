"""A tokenizer as Ollama's converter writes it gives the ids of the same tokenizer as llama.cpp's converter writes it."""

import json

import gguf
import pytest
from gguf import TokenType

from support import awkward_files, door, families, llama_cpp, models, packwise, refusal, vocabularies
from support.server import serve
from support.vocabularies import ASCII_LINES, awkward_text, our_ids

V = gguf.GGUFValueType


def pieces(model, text):
    return [line.split(maxsplit=1)[1] for line in packwise("tokenize", model, text).stdout.splitlines()]


@pytest.mark.parametrize("keys", [{"tokenizer_pre": "gemma4"}, {"architecture": "gemma4"}], ids=str)
def test_gemma4_under_the_name_llama(keys, tmp_path):
    twin = vocabularies.write_bpe(tmp_path / "twin.gguf", "gemma4", user_defined=(), model="gemma4")
    tokens, merges = vocabularies.wordless_character_bpe()
    kinds = [TokenType.NORMAL] * len(tokens) + [TokenType.CONTROL] * 2
    keys = keys | {"token_merges": merges, "token_scores": [*map(float, range(len(kinds)))], "add_bos_token": False}
    keys |= {"bos_token_id": len(tokens), "eos_token_id": len(tokens) + 1}
    model = vocabularies.write(tmp_path / "v.gguf", "llama", [*tokens, "<|begin|>", "<|im_end|>"], kinds, **keys)
    text = awkward_text(specials=["<|im_end|>"])
    assert our_ids(model, text) == llama_cpp.tokenize(twin, text) == door.tokenizer(model)(text).input_ids
    assert pieces(model, "🦀")[1:] == [r'"\xf0"', r'"\x9f"', r'"\xa6"', r'"\x80"']


def test_gemmas_sentencepiece_has_tags_and_no_leading_space(tmp_path):
    tokens, kinds, scores = vocabularies.mistral_pieces()
    tokens, scores = [*tokens[:3], "<table>", "</b>", *tokens[3:]], [0.0, 0.0, *scores]

    def write(name, kind, **keys):
        types = [*kinds[:3], kind, kind, *kinds[3:]]
        return vocabularies.write(tmp_path / name, "llama", tokens, types, token_scores=scores, **keys)

    twin = write("twin.gguf", TokenType.USER_DEFINED, add_space_prefix=False)
    model = write("v.gguf", TokenType.NORMAL, architecture="gemma2", tokenizer_pre="default")
    text = awkward_text(ASCII_LINES, ["<table>", "</b>"])
    assert our_ids(model, text) == llama_cpp.tokenize(twin, text)


@pytest.mark.parametrize(
    ("written", "architecture", "marker", "meant"),
    [
        ("default", "gptoss", None, "gpt-4o"),
        ("default", "lfm2", None, "lfm2"),
        ("default", "qwen35moe", None, "qwen35"),
        (None, "llama", (128009, "<|eot_id|>"), "llama-bpe"),
        ("default", "llama", (999, "<SPECIAL_999>"), "tekken"),
        ("llama-bpe", "olmo2", (100257, "<|endoftext|>"), "glm4"),
    ],
)
def test_the_pretokenizer_follows_from_the_vocabulary(written, architecture, marker, meant, tmp_path):
    tokens, merges = vocabularies.wordless_bpe()
    id, token = marker or (0, "<|marker|>")
    tokens = [*tokens[:id], *(f"[PAD{i}]" for i in range(len(tokens), id)), token, *tokens[id:]]
    kinds = [TokenType.NORMAL] * len(tokens)
    keys = {"token_merges": merges, "bos_token_id": id} | ({"tokenizer_pre": written} if written else {})
    model = vocabularies.write(tmp_path / "v.gguf", "gpt2", tokens, kinds, architecture, **keys)
    twin = vocabularies.write_bpe(tmp_path / "twin.gguf", meant)
    done = packwise("tokenize", model, "--json", stdin=awkward_text())
    names = [*vocabularies.wordless_bpe()[0], token]
    assert [tokens[id] for id in json.loads(done.stdout)] == [names[id] for id in our_ids(twin, awkward_text())]
    assert not done.stderr


def test_smollm2_with_the_default_pretokenizer(smollm2_checkpoint, tmp_path):
    model = json.loads((smollm2_checkpoint / "tokenizer.json").read_text("utf-8"))["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    keys = {"token_merges": model["merges"], "tokenizer_pre": "default"}
    path = vocabularies.write(tmp_path / "v.gguf", "gpt2", tokens, [TokenType.NORMAL] * len(tokens), **keys)
    assert our_ids(path, awkward_text()) == families.encode(smollm2_checkpoint, awkward_text())


def test_sentencepiece_under_the_name_gpt2_is_refused(tmp_path):
    tokens, merges = vocabularies.wordless_character_bpe()
    keys = {"token_merges": merges, "tokenizer_pre": "default"}
    model = vocabularies.write(tmp_path / "v.gguf", "gpt2", tokens, [TokenType.NORMAL] * len(tokens), **keys)
    assert "the vocabulary is SentencePiece's" in refusal("tokenize", model, "two words")


def test_tokens_beyond_the_embeddings_are_text(shaped, tmp_path):
    clean, model = shaped("tiny-llama"), tmp_path / "model.gguf"
    fields = gguf.GGUFReader(clean).fields
    tokens, kinds = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    keys = {
        "tokenizer.ggml.tokens": ([*tokens, "<image_soft_token>"], V.ARRAY, V.STRING),
        "tokenizer.ggml.token_type": ([*kinds, TokenType.USER_DEFINED], V.ARRAY, V.INT32),
        "tokenizer.ggml.eos_token_ids": ([-1, 7, len(tokens)], V.ARRAY, V.INT32),
    }
    awkward_files.rewrite(clean, model, keys)
    expected = our_ids(clean, "<image_soft_token>")
    assert door.tokenizer(model)("<image_soft_token>").input_ids == expected
    assert sorted(door.load(model).generation_config.eos_token_id) == [7, 1021, 1023]
    with serve(model) as server:
        assert server.complete("<image_soft_token>", max_tokens=1).usage.prompt_tokens == len(expected)


def test_gemma3_gets_its_chat_template(tmp_path):
    tokens, kinds, scores = vocabularies.mistral_pieces()
    keys = {"architecture": "gemma3", "token_scores": scores}
    epsilon = {"gemma3.attention.layer_norm_rms_epsilon": 1e-6}

    def write(name, **more):
        return vocabularies.write(tmp_path / name, "llama", tokens, kinds, **keys, **more)

    model, twin = write("v.gguf"), write("twin.gguf", chat_template=models.chat_template("gemma3"))
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": f" Words of the {role}.\n"} for role in roles]
    for conversation in messages, messages[1:]:
        request = json.dumps({"messages": conversation})
        expected = packwise("tokenize", twin, "--chat", "--render", stdin=request).stdout
        assert packwise("tokenize", model, "--chat", "--render", stdin=request).stdout == expected
    assert (
        door.tokenizer(model).apply_chat_template(conversation, add_generation_prompt=True, tokenize=False) == expected
    )
    assert "no chat template" in refusal("tokenize", write("base.gguf", extra=epsilon), "--chat", stdin=request)
