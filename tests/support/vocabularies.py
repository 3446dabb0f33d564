"""Awkward text, and tokenizer-only GGUF files written by gguf-py."""

import functools
import json
import random

import gguf
import tokenizers
from gguf import TokenType

from support import models
from support.binary import packwise

ASCII_LINES = [
    "Hello world! It's 9:41, and they'RE sure we'Ll've DON'T 'tis o'clock.",
    "  two leading, three   inner,\ttab\t\ttabs, trailing   ",
    "\n\n\n \n\t\n \r\n\r\n mixed \r line\n  breaks\n" + " " * 40 + "deep" + "\n" * 35,
    "1 12 123 1234 12345678901 3.14159   42 x86_64 -7 1,000,000 2nd\n  7",
    "def f(x):\n    return {'a': [x**2, \"b\\n\"]}  # ~$5 <=> a|b ^ `c` //\n/path/to\n\n",
    "camelCaseHTTPServer XMLHttpRequest ALLCAPS's!!!???...---\r\n(parens) https://a.b/c?d=e&f",
]
OTHER_LINES = [
    "Größe ÉCOLE élève naïve İstanbul ΣΟΦΟΣ Привет, МИР! e\u0301 a\u0308\u0323",
    "日本語のテキスト、カタカナ。中文字符，한국어 문장 ½ ² Ⅷ ３４５６ ٣٤٥",
    "नमस्ते दुनिया สวัสดีครับ مَرْحَبًا שָׁלוֹם",
    "🦀 👩\u200d👩\u200d👧 🇩🇪 ❤\ufe0f €5 … “quoted” \u2581mark \ufeffbom \ufffd",
    "no\u00a0break\u00a0\u00a0 em\u2003space\u3000wide\u2028line\u0085next zero\u200bwidth \x0b\x0c\x1b[0m\x7f",
]


def awkward_text(lines=ASCII_LINES + OTHER_LINES, specials=()):
    """The lines, then a seeded jumble of their fragments and the special tokens, whole and cut short."""
    rng, whole = random.Random(0), "\n".join(lines)
    starts = [rng.randrange(len(whole)) for _ in range(600)]
    pieces = [whole[start : start + rng.randint(1, 9)] for start in starts]
    pieces += [piece for special in specials for piece in (special, special[:-1], f" {special} \n", special * 2)] * 3
    rng.shuffle(pieces)
    return whole + "".join(pieces)


def our_ids(model, text, *flags):
    return json.loads(packwise("tokenize", model, "--json", *flags, stdin=text).stdout)


def write(path, model, tokens, kinds, **keys):
    """`keys` name GGUFWriter's `add_` methods."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(model)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    for name, value in keys.items():
        getattr(writer, f"add_{name}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@functools.cache
def wordless_bpe():
    """Byte-level tokens and merges that run across words, so that every cut a pre-tokenizer makes changes the ids."""
    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = level
    options = {"vocab_size": 4000, "initial_alphabet": level.alphabet(), "max_token_length": 12, "show_progress": False}
    learner.train_from_iterator([awkward_text(), awkward_text(ASCII_LINES)], tokenizers.trainers.BpeTrainer(**options))
    model = json.loads(learner.to_str())["model"]
    # No merge makes "Hello": only a pre-tokenizer that looks up whole words finds it.
    merges = [" ".join(pair) for pair in model["merges"] if "".join(pair) != "Hello"]
    return list(dict.fromkeys([*sorted(model["vocab"], key=model["vocab"].get), "Hello"])), merges


def write_bpe(path, pre="qwen2", control=("<|begin|>", "<|im_end|>"), user_defined=("<think>",), **keys):
    tokens, merges = wordless_bpe()
    kinds = [TokenType.NORMAL] * len(tokens) + [TokenType.CONTROL] * len(control)
    kinds += [TokenType.USER_DEFINED] * len(user_defined)
    keys = {"token_merges": merges, "bos_token_id": len(tokens), "eos_token_id": len(tokens) + 1} | keys
    return write(
        path, "gpt2", [*tokens, *control, *user_defined], kinds, **keys, **{"tokenizer_pre": pre} if pre else {}
    )


@functools.cache
def mistral_pieces():
    """Tokens, kinds and scores."""
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_file=str(models.mistral_sentencepiece()))
    tests = {TokenType.UNKNOWN: model.is_unknown, TokenType.CONTROL: model.is_control, TokenType.BYTE: model.is_byte}
    ids = range(model.vocab_size())
    kinds = [next((kind for kind, test in tests.items() if test(i)), TokenType.NORMAL) for i in ids]
    return [model.id_to_piece(i) for i in ids], kinds, [model.get_score(i) for i in ids]
