"""Embeddings and reranking in the server, against sentence-transformers."""

import json
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules as m

from support import encoders, families, packwise, refusal
from support.encoders import QUERY, TEXT
from support.server import serve

PROMPTS = {"prompts": {"query": "ask: ", "document": "tell: "}, "default_prompt_name": "document"}
MAX_LENGTH = 150
# Only the start of the last is tokenized.
LONG = [TEXT * 7, "the " * 17_000]
DOCUMENTS = [TEXT, "a dog sleeps.", "", "the fox, the fox"]
# A sentence of English in OpenAI's ids would be much like this.
FOREIGN_IDS = [791, 4062, 14198, 39935]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each model's name is an attribute that holds its original, and `paths` has their files."""
    folder = tmp_path_factory.mktemp("retrieval")

    def base(case, name):
        encoders.build(case, folder / f"{name}-base")
        return str(folder / f"{name}-base")

    transformer = m.Transformer(base(encoders.EMBEDDERS["xlm-roberta"], "embedder"), max_seq_length=MAX_LENGTH)
    modules = [transformer, m.Pooling(64, include_prompt=False), m.Dense(64, 48)]
    saved = {"embedder": SentenceTransformer(modules=modules, device="cpu", **PROMPTS)}
    for name, settings in [("bert", PROMPTS | {"activation_fn": torch.nn.Identity()}), ("xlm-roberta", {})]:
        saved[name] = CrossEncoder(
            base(encoders.CLASSIFIERS[name], name), device="cpu", max_length=MAX_LENGTH, **settings
        )
    for name, model in saved.items():
        model.save(str(folder / name), create_model_card=False)
    originals = saved | {
        "chat": encoders.build(encoders.QWEN3_LM, folder / "chat"),
        "qwen3-reranker": encoders.build(encoders.QWEN3_LM, folder / "qwen3-reranker"),
        "gpt2": families.build(families.CASES["gpt2"], folder / "gpt2"),
    }
    paths = {name: folder / f"{name}.gguf" for name in ["bert", *originals]}
    for name, path in paths.items():
        packwise("convert", folder / name, "-o", path, "--type", "F32")
    return SimpleNamespace(originals=originals, paths=paths)


@pytest.fixture(scope="module")
def server(models):
    """Its first model is a reranker, and its context is longer than any that its encoders have."""
    with serve(*models.paths.values(), "--ctx", 4096, "--exact") as running:
        yield running


def post(server, path, status=200, **body):
    response = server.fetch(path, body)
    assert response.status == status, response.text
    return json.loads(response.text)


def embed(server, texts, **options):
    return np.array([item["embedding"] for item in post(server, "/v1/embeddings", input=texts, **options)["data"]])


def scores(server, query, documents, **options):
    results = post(server, "/v1/rerank", query=query, documents=documents, **options)["results"]
    found = [result["relevance_score"] for result in results]
    assert found == sorted(found, reverse=True)
    return [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5, rtol=0)


def test_a_request_without_a_name_goes_to_a_model_of_its_kind(server):
    assert post(server, "/v1/embeddings", input="a")["model"] == "embedder"
    assert post(server, "/api/embed", input="a")["model"] == "embedder"
    assert post(server, "/v1/rerank", query="a", documents=["b"])["model"] == "bert"
    assert post(server, "/v1/completions", prompt="a", max_tokens=1)["model"] == "chat"


def test_the_context_is_lowered_for_each_model_that_cannot_have_it(server, models):
    learned = models.originals["gpt2"].config.n_positions
    for name, context in [("chat", 4096), ("embedder", MAX_LENGTH), ("gpt2", learned)]:
        assert embed(server, "a", model=name).size
        assert server.client.models.retrieve(name).max_model_len == context


@pytest.mark.parametrize("prompt", [{}, {"prompt_name": "query"}])
def test_vectors_are_those_of_sentence_transformers(server, models, prompt):
    model, texts = models.originals["embedder"], [QUERY, TEXT, *LONG]
    expected = model.encode(texts, **prompt)
    assert_close(embed(server, texts, truncate=True, normalize=False, **prompt), expected)
    unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    assert_close(embed(server, texts, truncate_prompt_tokens=-1, **prompt), unit)


def test_ollamas_routes_truncate_and_normalize_as_ollama_does(server, models):
    model = models.originals["embedder"]
    assert_close(post(server, "/api/embed", input=LONG)["embeddings"], model.encode(LONG, normalize_embeddings=True))
    assert_close(post(server, "/api/embeddings", prompt=QUERY)["embedding"], model.encode(QUERY))
    assert post(server, "/api/embed", input=LONG, options={"num_ctx": 20})["prompt_eval_count"] == 40
    assert "input[0]" in post(server, "/api/embed", 400, input=LONG, truncate=False)["error"]
    assert "prompt[0]" in post(server, "/api/embeddings", 400, prompt=LONG[0])["error"]


def test_a_long_text_is_named_unless_the_server_truncates(server, models):
    model = models.originals["embedder"]
    error = post(server, "/v1/embeddings", 400, input=[QUERY, LONG[0]])["error"]
    tokens = len(model.tokenizer(f"tell: {LONG[0]}").input_ids)
    assert f"is {MAX_LENGTH} tokens, and input[1] needs {tokens}." in error["message"]
    assert (error["code"], "--truncate" in error["message"]) == ("context_length_exceeded", True)
    with serve(models.paths["embedder"], "--truncate", "--exact") as lenient:
        assert_close(embed(lenient, LONG), model.encode(LONG, normalize_embeddings=True))
        post(lenient, "/v1/embeddings", 400, input=LONG, truncate=False)


def test_a_text_that_fits_the_context_is_cut_to_max_seq_length_unless_the_request_forbids_it(server, models):
    model, text = models.originals["embedder"], TEXT * 3
    assert MAX_LENGTH < len(model.tokenizer(text).input_ids) < 600
    assert_close(embed(server, [text]), model.encode([text], normalize_embeddings=True))
    assert "input[0]" in post(server, "/v1/embeddings", 400, input=text, truncate=False)["error"]["message"]


def test_token_ids_must_be_the_models_own(server, models):
    model = models.originals["embedder"]
    ids = model.tokenizer([QUERY, LONG[0]]).input_ids
    assert_close(
        embed(server, ids, truncate=True), model.encode([QUERY, LONG[0]], prompt="", normalize_embeddings=True)
    )
    tokenizer = models.originals["chat"][1]
    assert_close(embed(server, tokenizer("yes é").input_ids, model="chat"), embed(server, "yes é", model="chat"))

    letters = tokenizer.convert_tokens_to_ids(list("yes"))
    for name, foreign in [
        ("embedder", FOREIGN_IDS),
        ("embedder", ids[0][1:]),
        ("embedder", ids[0][:-1]),
        ("chat", letters),
    ]:
        message = post(server, "/v1/embeddings", 400, model=name, input=[foreign])["error"]["message"]
        assert "check_embedding_ctx_length=False" in message
    assert embed(server, letters, model="chat", add_special_tokens=False).shape == (1, 64)


@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
def test_scores_are_those_of_a_cross_encoder(server, models, name):
    model, documents = models.originals[name], [*filter(None, DOCUMENTS), *LONG]
    for query in [QUERY, TEXT * 3]:
        expected = model.predict([(query, document) for document in documents])
        assert_close(scores(server, query, documents, model=name, truncate=True), expected)
    raw = model.predict([(QUERY, "a")], activation_fn=torch.nn.Identity())
    assert_close(scores(server, QUERY, ["a"], model=name, raw_scores=True), raw)


def test_qwen3_reranker_gives_the_probability_of_yes(server, models):
    model, tokenizer = models.originals["qwen3-reranker"]
    template = gguf.GGUFReader(models.paths["qwen3-reranker"]).fields["tokenizer.chat_template.rerank"].contents()
    start, ending = template.split("{document}")
    ending = tokenizer(ending).input_ids

    def expected(document):
        ids = tokenizer(start.format(query=QUERY) + document).input_ids[: 640 - len(ending)] + ending
        with torch.no_grad():
            return (
                model(torch.tensor([ids])).logits[0, -1, tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0]
            )

    documents = [*DOCUMENTS, *LONG]
    assert_close(
        scores(server, QUERY, documents, model="qwen3-reranker", truncate=True), list(map(expected, documents))
    )


def test_the_forms_of_jina_and_tei_and_the_count_of_tokens(server, models):
    pairs = models.originals["xlm-roberta"].tokenizer([QUERY] * 2, [DOCUMENTS[1], DOCUMENTS[3]]).input_ids
    request, before = {"model": "xlm-roberta", "query": QUERY}, server.metric("embedding_tokens_total")
    documents = [DOCUMENTS[1], {"text": DOCUMENTS[3]}]
    jina = post(server, "/v1/rerank", documents=documents, top_n=1, return_documents=True, **request)
    assert jina["usage"]["total_tokens"] == sum(map(len, pairs)) == server.metric("embedding_tokens_total") - before

    tei = post(server, "/rerank", texts=[DOCUMENTS[1], DOCUMENTS[3]], return_text=True, **request)
    assert tei[0]["text"] == DOCUMENTS[1 + 2 * tei[0]["index"]]
    best = {"index": tei[0]["index"], "relevance_score": tei[0]["score"], "document": {"text": tei[0]["text"]}}
    assert (jina["results"], len(tei)) == ([best], 2)
    assert post(server, "/v1/rerank", documents=[], **request)["results"] == []


PAIR = {"query": "a", "documents": ["b"]}
REFUSALS = [
    ("embeddings", {"model": "bert", "input": "a"}, "model", "use /v1/rerank"),
    ("completions", {"model": "qwen3-reranker", "prompt": "a"}, "model", "use /v1/rerank"),
    ("rerank", PAIR | {"model": "embedder"}, "model", "not a reranker"),
    ("embeddings", {"input": "a", "prompt_name": "passage"}, "prompt_name", '"document", "query"'),
    ("embeddings", {"input": [0, 2], "prompt_name": "query"}, "prompt_name", "not token ids"),
    ("embeddings", {"input": "a", "input_type": "query"}, "input_type", "prompt_name"),
    ("embeddings", {"input": "a", "dimensions": 49}, "dimensions", "only 48"),
    ("embeddings", {"input": "a", "embd_normalize": 1}, "embd_normalize", "-1"),
    ("embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "input", "raise the limit"),
    ("embeddings", {"input": []}, "input", "empty"),
    ("embeddings", {"input": ["a", None]}, "input", "must be a text"),
    ("rerank", {"documents": ["b"]}, "query", "must be a text"),
    ("rerank", PAIR | {"documents": "b"}, "documents", "list of texts"),
    ("rerank", PAIR | {"documents": [1, 2]}, "documents", "list of texts"),
    ("rerank", PAIR | {"documents": ["b"] * 2049}, "documents", "limit is 2048"),
    ("rerank", PAIR | {"documents": ["b", LONG[1]]}, "documents", "documents[1]"),
    ("rerank", PAIR | {"top_n": -1}, "top_n", "top_n"),
    ("rerank", {"query": " " * 10_000, "documents": ["b"] * 2000}, "query", "--body-limit"),
    (
        "rerank",
        PAIR | {"model": "qwen3-reranker", "query": LONG[0], "truncate": True},
        "documents",
        "shorten the query",
    ),
    ("rerank", PAIR | {"model": "qwen3-reranker", "prompt_name": "query"}, "prompt_name", "template"),
]


def test_refusals_name_the_field_and_the_remedy(server):
    for path, body, param, complaint in REFUSALS:
        error = post(server, f"/v1/{path}", 400, **body)["error"]
        assert (error["param"], complaint in error["message"]) == (param, True), error


def test_a_classifier_of_many_labels_is_no_reranker(tmp_path):
    encoders.build(encoders.CLASSIFIERS["modern-bert-labels"], tmp_path / "model")
    packwise("convert", tmp_path / "model", "-o", tmp_path / "model.gguf")
    assert "LABEL_2" in refusal("serve", tmp_path / "model.gguf", "--port", 0)
