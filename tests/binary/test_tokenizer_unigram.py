"""The Unigram tokenizer, against `tokenizers`, SentencePiece and llama.cpp."""

import io
import random

import pytest
import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import normalizers, pre_tokenizers

from support import door, encoders, llama_cpp, packwise
from support.vocabularies import ASCII_LINES, OTHER_LINES, awkward_text, our_ids

ROWS = 512
PLAIN = " ".join(ASCII_LINES) + "  Größe ÉCOLE ３４５６ ½ ﬁn 日本語 🦀🦀 \u3000wide\u00a0 "


@pytest.fixture(scope="module")
def trained():
    """A small model with SentencePiece's usual NFKC rules. Rare characters are unknown to it."""
    output = io.BytesIO()
    options = {"vocab_size": 350, "character_coverage": 0.98, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(awkward_text().split("\n")), model_writer=output, **options
    )
    return output.getvalue()


def converted(folder, name, write):
    encoders.build(
        encoders.Case("bert", {"vocab_size": ROWS, "num_hidden_layers": 1, "bos_token_id": 1}, "bpe"), folder
    )
    for file in folder.glob("tokenizer*"):
        file.unlink()
    write(folder / name)
    packwise("convert", folder, "-o", folder / "model.gguf", "--type", "F32")
    return folder / "model.gguf"


def test_a_sentencepiece_model_gives_its_own_ids(trained, tmp_path):
    path = converted(tmp_path, "tokenizer.model", lambda file: file.write_bytes(trained))
    model = sentencepiece.SentencePieceProcessor(model_proto=trained)
    ours = our_ids(path, PLAIN)
    assert ours[1:] == model.encode(PLAIN)
    assert ours == llama_cpp.tokenize(path, PLAIN)


STRIP = [normalizers.Strip(), normalizers.Replace(tokenizers.Regex(r"\s+"), " ")]


@pytest.mark.parametrize(
    ("steps", "split", "scheme"),
    [([], True, "always"), ([], False, "always"), ([], False, "never"), (STRIP, False, "never")],
)
def test_both_doors_give_the_ids_of_a_tokenizer_json(trained, steps, split, scheme, tmp_path):
    model = sentencepiece_model_pb2.ModelProto.FromString(trained)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(it.piece, it.score) for it in model.pieces], 0))
    rules = normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap)
    tokenizer.normalizer = normalizers.Sequence([rules, *steps])
    metaspace = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*[pre_tokenizers.WhitespaceSplit()] * split, metaspace])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    path = converted(tmp_path, "tokenizer.json", lambda file: tokenizer.save(str(file)))

    rng, ranges = random.Random(0), [(32, 33), (97, 123), (0xA0, 0x3400), (0x300, 0x370), (0xFB00, 0xFFF0)]
    noise = "".join(chr(rng.randrange(*rng.choice(ranges))) for _ in range(5000))
    text = awkward_text(OTHER_LINES, ["<s>", "</s>"]) + noise + f"[PAD{ROWS - 1}]" + PLAIN
    assert our_ids(path, text) == tokenizer.encode(text).ids == door.tokenizer(path)(text).input_ids
