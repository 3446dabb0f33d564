"""Every encoder and classifier in both doors and on the GPU, against transformers in float32 and llama.cpp."""

import copy
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import packwise as library
from support import door, encoders, gpu, llama_cpp, logits, packwise, refusal
from support.encoders import CLASSIFIER, QUERY, TEXT
from support.server import serve

CASES = encoders.EMBEDDERS | {f"{name}-classifier": case for name, case in encoders.CLASSIFIERS.items()}
# The llama.cpp that the tests use is older than these settings.
NEWER_THAN_PEER = ("modern-bert-silu",)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    cache = {}

    def build(name):
        if name not in cache:
            folder, case = tmp_path_factory.mktemp(name), CASES[name]
            model, tokenizer = encoders.build(case, folder / "checkpoint")
            for kind in ["F32", "Q8_0"]:
                packwise("convert", folder / "checkpoint", "-o", folder / f"{kind}.gguf", "--type", kind)
            is_classifier = case.auto == CLASSIFIER
            # The second is longer than a batch, and the third than a part of the KV cache.
            texts = [[TEXT, TEXT * 3, TEXT * 6 if case.tokenizer == "wordpiece" else TEXT * 5 + TEXT[:60]]]
            cache[name] = SimpleNamespace(
                model=model if is_classifier else model.base_model,
                tokenizer=tokenizer,
                texts=[[QUERY] * 3, *texts] if is_classifier else texts,
                auto=CLASSIFIER if is_classifier else "AutoModel",
                exact=folder / "F32.gguf",
                packed=folder / "Q8_0.gguf",
            )
            cache[name].expected = outputs(cache[name].model, tokenizer, cache[name].texts)
            cache[name].ids = tokenizer(*cache[name].texts).input_ids
        return cache[name]

    return build


def outputs(model, tokenizer, texts):
    """A classifier's logits or the mean hidden state, for each row of a padded batch."""
    batch = tokenizer(*texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        output, mask = model(**batch), batch.attention_mask[..., None]
    return (output.logits if "logits" in output else (output.last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()


def assert_close(found, expected, tolerance=2e-5):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_the_binary_agrees_with_transformers(built, name):
    case = built(name)
    for ids, expected in zip(case.ids, case.expected, strict=True):
        assert_close(logits(case.exact, ids, "--embedding", "--exact")[0], expected)
    assert_close(logits(case.packed, ids, "--embedding")[0], expected, 0.08)


@pytest.mark.parametrize("name", CASES)
def test_it_runs_packed_in_transformers_and_saves_again(built, name, tmp_path):
    case = built(name)
    tokenizer, model = door.tokenizer(case.exact), door.load(case.exact, auto=case.auto, exact=True)
    assert tokenizer(*case.texts).input_ids == case.ids
    assert_close(outputs(model, tokenizer, case.texts), case.expected)
    # Without padding there may be no mask, and a window must still hold.
    assert_close(outputs(model, tokenizer, [texts[:1] for texts in case.texts]), case.expected[:1])

    packed, dense = door.pair(case.packed, auto=case.auto)
    assert len(door.packed_names(packed)) > 4 * packed.config.num_hidden_layers
    with door.never_dequantizing():
        found = outputs(packed, tokenizer, case.texts)
    assert_close(found, outputs(dense, tokenizer, case.texts))

    for source, its_tokenizer in [(model, tokenizer), (case.model, case.tokenizer)]:
        library.save_gguf(source, its_tokenizer, tmp_path / "saved.gguf")
        assert_close(logits(tmp_path / "saved.gguf", case.ids[0], "--embedding", "--exact")[0], case.expected[0])


@pytest.mark.parametrize("name", ["xlm-roberta", "nomic-bert", "modern-bert", "gemma-embedding"])
def test_a_live_model_is_packed(built, name):
    case = built(name)
    model = copy.deepcopy(case.model)
    library.pack(model, "F32")
    assert door.packed_names(model)
    assert_close(outputs(model, case.tokenizer, case.texts), case.expected, 2e-3)


@pytest.mark.parametrize("name", [name for name in encoders.EMBEDDERS if name not in NEWER_THAN_PEER])
def test_llama_cpp_agrees_and_is_no_closer_when_packed(built, name):
    case = built(name)
    # It takes GELU from a float16 table, and approximates the exact one by tanh.
    assert_close(llama_cpp.embeddings(case.exact, [TEXT])[0], case.expected[0], 2e-3)

    words = TEXT.split()
    texts = [" ".join(words[start : start + 3]) for start in range(12)]
    expected = outputs(door.pair(case.packed, auto=case.auto)[1], case.tokenizer, [texts])
    with serve(case.packed) as server:
        answer = json.loads(server.fetch("/v1/embeddings", {"input": texts, "normalize": False}).text)
    ours = [item["embedding"] for item in answer["data"]]
    # With 32 tokens in a batch, it would dequantize the weights for BLAS.
    theirs = llama_cpp.embeddings(case.packed, texts, batch=31)
    assert np.square(ours - expected).mean() <= 1.25 * np.square(theirs - expected).mean()


@pytest.mark.parametrize(
    "name", ["nomic-bert", "gemma-embedding", "bert-classifier", "modern-bert-labels-classifier", "qwen3-classifier"]
)
def test_the_gpu_agrees(built, name):
    case = built(name)
    assert_close(gpu.logits(case.exact, case.ids[0], "--embedding", "--exact")[0], case.expected[0], 1e-3)


def test_a_classifiers_file_also_gives_its_base_model(built):
    case = built("modern-bert-classifier")
    base = door.load(case.exact, auto="AutoModel", exact=True)
    assert_close(*(outputs(model, case.tokenizer, [[TEXT]]) for model in (base, case.model.base_model)))


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("modern-bert", {"hidden_activation": "relu"}),
        ("modern-bert", {"norm_bias": True}),
        ("modern-bert", {"rope_scaling": {"rope_type": "linear", "factor": 2}}),
        ("modern-bert-classifier", {"classifier_activation": "relu"}),
        ("nomic-bert", {"rotary_emb_base": 10_000}),
        ("nomic-bert", {"prenorm": True}),
        ("gemma-embedding", {"query_pre_attn_scalar": 64}),
        ("xlm-roberta", {"position_embedding_type": "rotary"}),
        ("xlm-roberta", {"pad_token_id": 5000}),
    ],
)
def test_a_setting_that_is_not_applied_is_refused(built, name, setting, tmp_path):
    folder = shutil.copytree(built(name).exact.parent / "checkpoint", tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | setting))
    assert next(iter(setting)) in refusal("convert", folder, "-o", tmp_path / "out.gguf")
