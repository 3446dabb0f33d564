"""Pooled embeddings, against transformers and llama.cpp."""

import json

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

from support import families, llama_cpp, logits, packwise, refusal

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE = "The café's crème brûlée was unforgettable, though it cost $12.50!"


def embedding(path, ids, *flags):
    return logits(path, ids, "--embedding", *flags)[0]


def cosine(a, b):
    return float(np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))


def states(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).last_hidden_state[0].numpy()


def convert(folder, target, kind="F32"):
    packwise("convert", folder, "-o", target, "--type", kind)
    return target


def test_minilm_agrees_with_transformers_and_llama_cpp(tmp_path):
    patterns = ["config.json", "tokenizer*.json", "special_tokens_map.json", "model.safetensors", "1_Pooling/*"]
    folder = huggingface_hub.snapshot_download(MINILM, allow_patterns=patterns)
    float32, packed = (convert(folder, tmp_path / f"{kind}.gguf", kind) for kind in ["F32", "Q8_0"])
    model, tokenizer = (auto.from_pretrained(folder) for auto in [transformers.AutoModel, transformers.AutoTokenizer])
    # The long text is more than a chunk, and an encoder's tokens must still all see each other.
    for text in [SENTENCE, SENTENCE * 18]:
        ids = tokenizer(text).input_ids
        expected = states(model, ids).mean(0)
        np.testing.assert_allclose(embedding(float32, ids, "--exact"), expected, atol=1e-5)
        assert cosine(embedding(packed, ids), expected) > 0.999
    assert len(ids) > 256

    [peer] = llama_cpp.embeddings(float32, [SENTENCE])
    assert cosine(embedding(float32, tokenizer(SENTENCE).input_ids, "--exact"), peer) > 0.99999

    assert "--embedding" in refusal("logits", packed, "--ids", "1", "-o", tmp_path / "out.npy")
    too_long = refusal("logits", packed, "--embedding", "--ids", ",".join("1" * 513), "-o", tmp_path / "out.npy")
    assert "513 tokens" in too_long


@pytest.mark.parametrize(
    ("case", "mode", "pool"),
    [
        (families.ENCODER, None, lambda rows: rows.mean(0)),
        (families.ENCODER, "cls_token", lambda rows: rows[0]),
        (families.CASES["qwen3"], None, lambda rows: rows[-1]),
        (families.CASES["qwen3"], "mean_tokens", lambda rows: rows.mean(0)),
    ],
)
def test_pooling_follows_the_checkpoint(case, mode, pool, tmp_path):
    folder = tmp_path / "checkpoint"
    model = families.build(case, folder)
    if mode:
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    ids = families.encode(folder, families.TEXT)
    ours = embedding(convert(folder, tmp_path / "model.gguf"), ids, "--exact")
    np.testing.assert_allclose(ours, pool(states(model.base_model, ids)), atol=1e-4)
