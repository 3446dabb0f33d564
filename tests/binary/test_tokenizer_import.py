"""A checkpoint's tokenizer, converted, gives the ids that the original gives."""

import shutil

import gguf
import pytest
import sentencepiece
import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers, processors

from support import llama_cpp, models, packwise, refusal, vocabularies
from support.vocabularies import add_weights, awkward_text, convert, our_ids

LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def byte_level(pattern, **options):
    tokens, merges = vocabularies.wordless_bpe()
    merges = [tuple(merge.split(" ")) for merge in merges]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, merges, **options))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize("repository", [models.SMOLLM2, "openai-community/gpt2", "google-bert/bert-base-cased"])
def test_published_tokenizers(repository, tmp_path):
    source = models.checkpoint(repository, weights=False)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(source / name, tmp_path)
    original = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    model = convert(tmp_path, original.get_vocab_size() + 3)
    text = awkward_text(specials=[token.content for token in original.get_added_tokens_decoder().values()][:4])
    assert our_ids(model, text) == original.encode(text).ids
    # This llama.cpp lowercases for every WordPiece vocabulary.
    assert "cased" in repository or our_ids(model, text) == llama_cpp.tokenize(model, text)


@pytest.mark.parametrize(
    ("pattern", "whole_words", "name"),
    [(LLAMA3, True, "llama-bpe"), (LLAMA3, False, "smaug-bpe"), (LLAMA3.replace("{1,3}", ""), True, "qwen2")],
    ids=["llama3", "merges only", "qwen2 with whole words"],
)
def test_a_pretokenizer_is_recognised_by_its_structure(pattern, whole_words, name, tmp_path):
    original = byte_level(pattern, ignore_merges=whole_words)
    greedy = tokenizers.AddedToken("<|user|>", lstrip=True, rstrip=True, special=True)
    original.add_special_tokens(["<|begin|>", "<|a|>", "<|b|>", "<|c|>", greedy])
    original.add_tokens(["<think>"])
    bos = original.token_to_id("<|begin|>")
    original.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", bos)])
    original.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("\ufeffnew {{ eos_token }}")
    settings = {"eos_token": {"content": "<|b|>"}, "chat_template": "old"}
    ends = {"eos_token_id": [bos + 1, bos + 2, bos + 3]}
    model = convert(tmp_path, bos + 6, tokenizer_config=settings, generation_config=ends)

    text = awkward_text(vocabularies.ASCII_LINES, ["<|user|>", "<think>", "<|a|>"])
    assert our_ids(model, text) == original.encode(text).ids
    keys = {key.split(".")[-1]: field.contents() for key, field in gguf.GGUFReader(model).fields.items()}
    assert (keys["pre"], keys["chat_template"]) == (name, "new {{ eos_token }}")
    assert (keys["eos_token_id"], keys["eos_token_ids"]) == (bos + 2, [bos + 2, bos + 1, bos + 3])
    assert keys["token_type"][-2:] == [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED]


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        (r" ?[^(\s|[.,!?…。，、।۔،])]+", "bloom"),
        (
            r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
            "bailingmoe",
        ),
    ],
    ids=["nested class", "possessive"],
)
def test_other_spellings_of_a_pattern_and_nfc(pattern, name, tmp_path):
    original = byte_level(pattern)
    original.normalizer = normalizers.NFC()
    original.save(str(tmp_path / "tokenizer.json"))
    model = convert(tmp_path, original.get_vocab_size())
    assert our_ids(model, awkward_text()) == original.encode(awkward_text()).ids
    fields = gguf.GGUFReader(model).fields
    assert [fields[f"tokenizer.ggml.{key}"].contents() for key in ("pre", "normalizer.nfc")] == [name, True]


def test_sentencepiece_from_either_file(tmp_path):
    source = models.mistral_sentencepiece()
    text = awkward_text()
    expected = sentencepiece.SentencePieceProcessor(model_file=str(source)).encode(text, add_bos=True)
    shutil.copy(source, tmp_path / "tokenizer.model")
    model = convert(tmp_path, 32002, added_tokens={"<tool>": 32001})
    assert our_ids(model, text) == llama_cpp.tokenize(model, text) == expected
    assert our_ids(model, "<tool>") == [1, 32001]

    packwise("tokenize", model, "--export", tmp_path / "tokenizer.json")
    (tmp_path / "tokenizer.model").unlink()
    assert our_ids(convert(tmp_path, 32002), text) == expected


def test_what_gguf_cannot_describe_is_refused(tmp_path):
    def complaint(tokenizer=None, rows=5000):
        if tokenizer:
            tokenizer.save(str(tmp_path / "tokenizer.json"))
        add_weights(tmp_path, rows)
        return refusal("convert", tmp_path, "-o", tmp_path / "out.gguf", "--type", "F32")

    assert "no tokenizer.json or tokenizer.model" in complaint()
    (tmp_path / "tokenizer.model").write_bytes(models.mistral_sentencepiece().read_bytes()[:1001])
    assert "not a SentencePiece model, or it is incomplete" in complaint()
    assert "its pre-tokenizer" in complaint(byte_level(r"\w+"))
    assert "embeddings for 300" in complaint(byte_level(LLAMA3), rows=300)
    lowercasing = byte_level(LLAMA3)
    lowercasing.normalizer = normalizers.Lowercase()
    assert 'its normalizer, {"type":"Lowercase"}' in complaint(lowercasing)
    assert "its pre-tokenizer" in complaint(tokenizers.Tokenizer(tokenizers.models.Unigram([("a", 0.0)])))
    (tmp_path / "tokenizer.model").unlink()
    assert "byte fallback" in complaint(tokenizers.Tokenizer(tokenizers.models.Unigram([("a", 0.0)], 0, True)))
