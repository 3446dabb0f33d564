"""Awkward text, and tokenizer-only GGUF files written by gguf-py."""

import functools
import json
import random

import gguf
import numpy as np
import safetensors.numpy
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
    "1234567 1234567x 12345_ x1234567. <sentinel:12>IMGIMGABZ  !! ! a b c" + " " * 23 + "x" + " " * 530 + "!?",
]
OTHER_LINES = [
    "Größe ÉCOLE élève naïve İstanbul ΣΟΦΟΣ Привет, МИР! e\u0301 a\u0308\u0323",
    "日本語のテキスト、カタカナ。中文字符，한국어 문장 ½ ² Ⅷ ３４５６ ٣٤٥",
    "नमस्ते दुनिया สวัสดีครับ مَرْحَبًا שָׁלוֹם",
    "🦀 👩\u200d👩\u200d👧 🇩🇪 ❤\ufe0f €5 … “quoted” \u2581mark \ufeffbom \ufffd",
    "no\u00a0break\u00a0\u00a0 em\u2003space\u3000wide\u2028line\u0085next zero\u200bwidth \x0b\x0c\x1b[0m\x7f",
    "[\u200cx <\u200c\u200cy می\u200cخواهم ㄅㄆ ㄱㄴ 漢字abc漢 １２３４ 1234½ ½1234 ǅx",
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


def write(path, model, tokens, kinds, architecture="llama", extra=None, **keys):
    """`keys` name GGUFWriter's `add_` methods, and `extra` holds other keys by their full names."""
    writer = gguf.GGUFWriter(path, architecture)
    for name, value in (extra or {}).items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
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


@functools.cache
def wordless_character_bpe():
    """The same over characters and metaspaces, after 256 byte tokens. "🦀" and "語" are missing."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    text = awkward_text().replace(" ", "\u2581").replace("🦀", "").replace("語", "")
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=2500, max_token_length=6, show_progress=False)
    learner.train_from_iterator([*text.split("\n"), *text.lower().split("\n"), "\n\n"], trainer)
    model = json.loads(learner.to_str())["model"]
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + sorted(model["vocab"], key=model["vocab"].get)
    return tokens, [" ".join(pair) for pair in model["merges"]]


METASPACE_NAMES = ["gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small", "mmbert"]


def write_bpe(path, pre="qwen2", control=("<|begin|>", "<|im_end|>"), user_defined=("<think>",), **keys):
    """A vocabulary of the kind that the pre-tokenizer needs."""
    tokens, merges = wordless_character_bpe() if pre in [*METASPACE_NAMES, "soprano", "whitespace"] else wordless_bpe()
    keys = {"token_merges": merges, "model": "whitespace" if pre == "whitespace" else "gpt2"} | keys
    if pre == "soprano":
        tokens, keys = ["[UNK]", " ", *tokens[256:]], {"unk_token_id": 0} | keys
    kinds = [TokenType.BYTE if token.startswith("<0x") else TokenType.NORMAL for token in tokens]
    kinds += [TokenType.CONTROL] * len(control) + [TokenType.USER_DEFINED] * len(user_defined)
    keys = {"bos_token_id": len(tokens), "eos_token_id": len(tokens) + 1} | keys
    keys |= {"tokenizer_pre": pre} if pre else {}
    return write(path, tokens=[*tokens, *control, *user_defined], kinds=kinds, **keys)


def exported(model, folder):
    """The tokenizer.json that the binary writes into the folder."""
    packwise("tokenize", model, "--export", folder / "tokenizer.json")
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def add_weights(folder, rows, **files):
    """The least that makes a checkpoint of a folder, and any further JSON files. A `config` adds to the usual one."""
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": rows, "hidden_size": 8}
    config |= {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": True}
    config |= {"max_position_embeddings": 64, "rms_norm_eps": 1e-6} | files.get("config", {})
    for name, content in (files | {"config": config}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    matrices = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))]
    shapes = {"embed_tokens": (rows, 8), "norm": 8} | {f"layers.0.{name}": (8, 8) for name in matrices}
    shapes |= {"layers.0.input_layernorm": 8, "layers.0.post_attention_layernorm": 8}
    weights = {f"model.{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")


def convert(folder, rows, **files):
    add_weights(folder, rows, **files)
    packwise("convert", folder, "-o", folder / "out.gguf", "--type", "F32")
    return folder / "out.gguf"


@functools.cache
def mistral_pieces():
    """Tokens, kinds and scores."""
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_file=str(models.mistral_sentencepiece()))
    tests = {TokenType.UNKNOWN: model.is_unknown, TokenType.CONTROL: model.is_control, TokenType.BYTE: model.is_byte}
    ids = range(model.vocab_size())
    kinds = [next((kind for kind, test in tests.items() if test(i)), TokenType.NORMAL) for i in ids]
    return [model.id_to_piece(i) for i in ids], kinds, [model.get_score(i) for i in ids]
