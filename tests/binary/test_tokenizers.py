"""Token ids against llama-tokenize, and the exported tokenizer.json against the binary."""

import json
import re
import subprocess

import pytest
import tokenizers
from gguf import TokenType
from tokenizers import normalizers

from support import BINARY, llama_cpp, models, packwise, refusal, vocabularies
from support.vocabularies import ASCII_LINES, awkward_text, convert, exported, our_ids

SPECIALS = ["<|begin|>", "<|im_end|>", "<think>"]
PREPEND = "tokenizer.ggml.metaspace.prepend_scheme"
# llama.cpp only approximates these patterns: its classes of case are right for ASCII alone, and its symbols lack "~".
# There we follow the models' own patterns, as `tokenizers` runs them from the export.
APPROXIMATED = {"tekken", "gpt-4o", "llama4", "kanana2", "minimax-m2", "deepseek-v3", "hunyuan-dense", "joyai-llm"}
APPROXIMATED |= {"deepseek-coder", "deepseek-llm", "superbpe"}
# For these it ignores case, or groups the digits within a word too and joins the first group to the text before it.
ROUGHER = {"kimi-k2", "youtu", "tiny_aya", "afmoe"}
# The llama.cpp of the tests lacks these, or has had their rules corrected since.
NEWER = {"flint", "minicpm5", "spark2_5", "granite-embed-multi-311m", "granite-embed-multi-97m", "mmbert", "mellum2"}
NEWER |= {"domyn-edge", "domyn-small", "glm4", "glm5", "pixtral", "tekken-num3", "talkie", "inkling2", "cohere2moe"}
NEWER |= {"hy_v4", "ufakzeka", "laguna", "k2-horizon", "nemotron-3.5-embed", "soprano", "zonos3", "whitespace"}


def assert_agreement(model, text, folder, text_for_llama=None):
    assert our_ids(model, text_for_llama or text) == llama_cpp.tokenize(model, text_for_llama or text)
    assert exported(model, folder).encode(text).ids == our_ids(model, text)


def test_every_pretokenizer_that_we_claim(tmp_path, subtests):
    message = refusal("tokenize", vocabularies.write_bpe(tmp_path / "v.gguf", "next-years"), "Hello")
    assert '"next-years" is not supported' in message
    names = message.split("these are: ")[1].strip().split(", ")
    assert {"llama-bpe", "qwen2", "qwen35", "smollm", "gpt-2", "lfm2", *APPROXIMATED, *ROUGHER, *NEWER} < set(names)
    text, ascii_only = awkward_text(specials=SPECIALS), awkward_text(ASCII_LINES, SPECIALS).replace("~", "")
    simpler = re.sub(r"(?<=\d)(?=[a-z_])|\s+(?=\d)", " ", ascii_only.lower())
    texts_for_llama = dict.fromkeys(APPROXIMATED, ascii_only) | dict.fromkeys(ROUGHER, simpler)
    checked = set()  # Names that give the same ids share one export.
    for name in names:
        with subtests.test(name):
            model = vocabularies.write_bpe(tmp_path / "v.gguf", name)
            ids = our_ids(model, text)
            if name in texts_for_llama:
                assert our_ids(model, texts_for_llama[name]) == llama_cpp.tokenize(model, texts_for_llama[name])
            elif name not in NEWER:
                assert ids == llama_cpp.tokenize(model, text)
            if tuple(ids) not in checked:
                checked.add(tuple(ids))
                export = exported(model, tmp_path)
                assert export.encode(text).ids == ids
                assert our_ids(convert(tmp_path, export.get_vocab_size()), text) == ids


@pytest.mark.parametrize("name", ["qwen2", "gemma4"])
@pytest.mark.parametrize(("key", "step"), [("nfc", normalizers.NFC), ("lowercase", normalizers.Lowercase)])
def test_normalizers(name, key, step, tmp_path):
    plain = vocabularies.write_bpe(tmp_path / "plain.gguf", name)
    model = vocabularies.write_bpe(tmp_path / "v.gguf", name, extra={f"tokenizer.ggml.normalizer.{key}": True})
    text = awkward_text() + "\u1100\u1161\u11a8 \u212b"
    ids = our_ids(model, text)
    assert ids == exported(model, tmp_path).encode(text).ids
    assert our_ids(plain, step().normalize_str(text)) == ids != our_ids(plain, text)


def test_a_metaspace_before_the_start_of_the_text_only(tmp_path):
    plain = vocabularies.write_bpe(tmp_path / "plain.gguf", "domyn-small")
    model = vocabularies.write_bpe(tmp_path / "v.gguf", "domyn-small", extra={PREPEND: "first"})
    export = exported(model, tmp_path)
    again = convert(tmp_path, export.get_vocab_size())
    for text, prefix in [("two<think>words", " "), (" two", ""), ("<think>two", ""), ("\ntwo", " "), ("", "")]:
        assert our_ids(model, text) == our_ids(plain, prefix + text) == export.encode(text).ids == our_ids(again, text)


def test_a_mask_takes_the_spaces_before_it(tmp_path):
    model = vocabularies.write_bpe(tmp_path / "v.gguf", "jina-v2-code", user_defined=["<mask>"])
    assert_agreement(model, "one  <mask> two", tmp_path)
    assert our_ids(model, "one  <mask>") == our_ids(model, "one<mask>")


def test_a_published_vocabulary(smollm2_q4_1, smollm2_checkpoint, tmp_path):
    text = awkward_text(specials=["<|im_start|>", "<|endoftext|>"])
    assert_agreement(smollm2_q4_1, text, tmp_path)
    original = tokenizers.Tokenizer.from_file(str(smollm2_checkpoint / "tokenizer.json"))
    assert our_ids(smollm2_q4_1, text) == original.encode(text).ids


@pytest.mark.parametrize(
    "keys",
    [{}, {"add_space_prefix": False}, {"add_eos_token": True}, {"add_bos_token": False}, {"name": "Phi3"}],
    ids=str,
)
def test_sentencepiece(keys, tmp_path):
    tokens, kinds, scores = vocabularies.mistral_pieces()
    added = {"<|endoftext|>": TokenType.CONTROL, "<|user|>": TokenType.CONTROL, "<b>": TokenType.USER_DEFINED}
    pieces = [*tokens, *added], [*kinds, *added.values()]
    model = vocabularies.write(tmp_path / "v.gguf", "llama", *pieces, token_scores=scores + [0.0] * 3, **keys)
    lines = [line.replace("\u2028", "").replace("\u0085", "") for line in vocabularies.OTHER_LINES]
    assert_agreement(model, awkward_text(ASCII_LINES + lines, ["<s>", "</s>", *added]), tmp_path)
    assert our_ids(model, "") == llama_cpp.tokenize(model, "")


def test_gemma4(tmp_path):
    tokens, kinds, _ = vocabularies.mistral_pieces()
    lines = ["\n" * count for count in range(1, 5)]
    tokens, kinds = [*tokens, *lines, "<turn|>"], [*kinds, *[TokenType.NORMAL] * 4, TokenType.CONTROL]
    known = set(tokens)
    cuts = [(token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token))]
    merges = [f"{left} {right}" for left, right in cuts if left in known and right in known]
    keys = {"token_merges": merges, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": False}
    model = vocabularies.write(tmp_path / "v.gguf", "gemma4", tokens, kinds, **keys)
    assert_agreement(model, awkward_text(specials=["<turn|>"]), tmp_path)


def test_wordpiece(tmp_path):
    source = models.checkpoint("sentence-transformers/all-MiniLM-L6-v2", weights=False) / "tokenizer.json"
    original = tokenizers.Tokenizer.from_file(str(source))
    original.no_padding()
    original.no_truncation()
    names = [original.id_to_token(i) for i in range(original.get_vocab_size())]
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [name if name in special else name[2:] if name.startswith("##") else f"\u2581{name}" for name in names]
    kinds = [TokenType.CONTROL if name in special else TokenType.NORMAL for name in names]
    model = vocabularies.write(tmp_path / "v.gguf", "bert", tokens, kinds)
    text = awkward_text(specials=["[MASK]"]) + " " + "a" * 101
    # llama.cpp keeps only the first letter of a decomposed character, and has no limit on a word's length.
    assert_agreement(model, text, tmp_path, awkward_text([*ASCII_LINES, "Größe ÉCOLE 中文字符，🦀"], ["[MASK]"]))
    assert our_ids(model, text) == original.encode(text).ids


def test_megabytes_without_a_word_break(smollm2_q4_1, tmp_path):
    tokens, kinds, scores = vocabularies.mistral_pieces()
    scored = vocabularies.write(tmp_path / "v.gguf", "llama", tokens, kinds, token_scores=scores)
    text = "".join(unit * 200_000 for unit in (" ", "a", "\n", "ab", "語")) + "x"
    for model in smollm2_q4_1, scored:
        assert exported(model, tmp_path).decode(our_ids(model, text)) == text


@pytest.mark.parametrize("name", [None, "default"])
def test_a_file_that_names_no_pretokenizer_gets_a_warning(name, tmp_path):
    model = vocabularies.write_bpe(tmp_path / "v.gguf", name)
    done = packwise("tokenize", model, ASCII_LINES[3], "--json")
    assert "does not name its pre-tokenizer" in done.stderr
    assert json.loads(done.stdout) == llama_cpp.tokenize(model, ASCII_LINES[3])


@pytest.mark.parametrize(
    ("model", "keys", "complaint"),
    [
        ("rwkv", {}, '"rwkv" is not supported'),
        ("t5", {"precompiled_charsmap": b"\xff\0\0\0abcd"}, "precompiled_charsmap is damaged"),
        ("none", {}, "no tokenizer"),
        ("gpt2", {"tokenizer_pre": "qwen2"}, "tokenizer.ggml.merges"),
        ("llama", {"bos_token_id": 3}, "bos_token_id is 3, but the vocabulary has 3"),
        ("llama", {"token_scores": [0.0]}, "scores has 1 items"),
        ("llama", {"extra": {"tokenizer.ggml.suppress_tokens": ["a"]}}, "suppress_tokens"),
        ("llama", {"extra": {"tokenizer.ggml.normalizer.strip_accents": True}}, "strip_accents is supported for bert"),
        ("gemma4", {"extra": {PREPEND: "always"}}, 'prepend_scheme = "always" is not supported'),
        ("gpt2", {"extra": {PREPEND: "first"}}, 'prepend_scheme = "first" is not supported'),
    ],
)
def test_damaged_tokenizers_are_refused(model, keys, complaint, tmp_path):
    path = vocabularies.write(tmp_path / "v.gguf", model, ["a", "b", "c"], [TokenType.NORMAL] * 3, **keys)
    assert complaint in refusal("tokenize", path, "abc")


def test_a_file_is_read_unchanged_but_for_its_byte_order_mark(smollm2_q4_1, tmp_path):
    source = tmp_path / "text.txt"
    source.write_bytes("\ufeffone\r\ntwo\n".encode())
    assert our_ids(smollm2_q4_1, "", "--file", source) == llama_cpp.tokenize(smollm2_q4_1, "one\r\ntwo\n")
    source.write_bytes("café au lait".encode("latin-1"))
    assert "is not UTF-8 text (see line 1)" in refusal("tokenize", smollm2_q4_1, "--file", source)


def test_the_table_shows_each_token(smollm2_q4_1):
    assert (
        packwise("tokenize", smollm2_q4_1, "Hi there\n").stdout == '  26843  "Hi"\n    665  " there"\n    198  "\\n"\n'
    )


def test_a_closed_pipe_is_no_error(smollm2_q4_1):
    command = [BINARY, "tokenize", smollm2_q4_1, "many words " * 10_000]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
