"""The protocols, through the official client, on trained models."""

import json

import jsonschema
import numpy as np
import openai
import pydantic
import pytest

from support import logits, models, packwise
from support.measures import log_softmax
from support.server import serve
from support.vocabularies import our_ids

QUESTION = "What is the capital of France?"
CONTEXT = 256


@pytest.fixture(scope="module")
def minilm_checkpoint():
    return models.checkpoint("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="module")
def server(smollm2_q8_0, minilm_checkpoint, tmp_path_factory):
    embedder = tmp_path_factory.mktemp("minilm") / "minilm.gguf"
    packwise("convert", minilm_checkpoint, "-o", embedder, "--type", "F32")
    with serve(smollm2_q8_0, embedder, "--ctx", CONTEXT) as running:
        yield running


def test_a_stream_says_what_the_whole_answer_does(server):
    whole = server.chat(QUESTION)
    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].finish_reason == "stop"

    chunks = list(server.chat(QUESTION, stream=True))
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]

    *_, last = server.chat(QUESTION, stream=True, stream_options={"include_usage": True})
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_a_reply_sent_back_unchanged_continues_from_the_cache(server):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}]
    messages += [{"role": "user", "content": QUESTION}]
    first = server.chat(messages)
    messages += [first.choices[0].message.model_dump(), {"role": "user", "content": "And the capital of Italy?"}]
    second = server.chat(messages)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_limits_stops_and_bias(server):
    whole = server.chat(QUESTION).choices[0].message.content
    stopped = server.chat(QUESTION, stop=["never", "ance i"]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (whole[: whole.index("ance i")], "stop")
    cut = server.chat(QUESTION, max_completion_tokens=3)
    assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (3, "length")
    assert server.chat(QUESTION, max_tokens=10**9).choices[0].message.content == whole
    assert (
        server.chat(QUESTION, max_tokens=3, logit_bias={"665": 100}).choices[0].message.content == "there there there"
    )


def test_choices_differ_and_a_seed_repeats_them(server):
    def answers(seed):
        completion = server.chat("Tell a story.", n=3, temperature=1.5, seed=seed, max_tokens=8)
        assert [choice.index for choice in completion.choices] == [0, 1, 2]
        assert completion.usage.completion_tokens == 24
        return [choice.message.content for choice in completion.choices]

    first = answers(1)
    assert len(set(first)) == 3
    assert answers(1) == first != answers(-7)


def test_chat_log_probabilities_are_the_models(server, smollm2_q8_0):
    request = {"logprobs": True, "top_logprobs": 3}
    choice = server.chat(QUESTION, **request).choices[0]
    scores = choice.logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores).decode() == choice.message.content
    prompt = our_ids(smollm2_q8_0, json.dumps({"messages": [{"role": "user", "content": QUESTION}]}), "--chat")
    expected = np.sort(log_softmax(logits(smollm2_q8_0, prompt)[-1]))[::-1][:3]
    np.testing.assert_allclose([top.logprob for top in scores[0].top_logprobs], expected, atol=1e-5)
    streamed = [chunk.choices[0].logprobs for chunk in server.chat(QUESTION, stream=True, **request)]
    assert [score for part in streamed if part for score in part.content] == scores


def test_echo_scores_a_prompt_as_an_evaluation_harness_asks(server, smollm2_q8_0):
    text = "The crab 🦀 walked from Paris to Rome."
    ids = our_ids(smollm2_q8_0, text)
    expected = log_softmax(logits(smollm2_q8_0, ids))[np.arange(len(ids) - 1), ids[1:]]
    server.complete(ids, max_tokens=1)  # A cached prefix must not stand in for the scores.
    request = {"prompt": [ids, ids[:2]], "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    whole, short = json.loads(server.fetch("/v1/completions", request).text)["choices"]
    scores = whole["logprobs"]
    assert whole["text"].startswith(text)
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    np.testing.assert_allclose(scores["token_logprobs"][1:-1], expected, atol=1e-5)
    assert scores["token_logprobs"][-1] == max(scores["top_logprobs"][-1].values())
    assert scores["text_offset"][scores["tokens"].index(" Rome")] == text.index(" Rome")
    assert len(short["logprobs"]["tokens"]) == 3
    alone = server.complete(text, echo=True, max_tokens=0)
    assert (alone.choices[0].text, alone.usage.completion_tokens) == (text, 0)


def test_completions_stream(server):
    whole = server.complete("1, 2, 3,")
    assert whole.choices[0].text.startswith(" 4, 5, 6")
    assert whole.usage.completion_tokens == 16
    text = server.fetch("/v1/completions", {"prompt": "1, 2, 3,", "temperature": 0, "stream": True}).text
    *chunks, done = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
    assert "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks) == whole.choices[0].text
    assert done == "[DONE]"


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    is_capital: bool


class Trip(pydantic.BaseModel):
    to: Place
    days: int = pydantic.Field(ge=1, le=9)


def test_answers_follow_a_schema(server):
    request = {"model": server.model, "temperature": 0}
    messages = [{"role": "user", "content": "Plan a trip to Paris."}]
    trip = server.client.chat.completions.parse(messages=messages, response_format=Trip, **request).choices[0]
    assert (trip.message.parsed.to.city, trip.finish_reason) == ("Paris", "stop")
    assert (
        server.client.responses.parse(input=messages, text_format=Trip, **request).output_parsed == trip.message.parsed
    )

    schema = {"type": "array", "items": {"enum": ["é🦀", 7, None]}, "minItems": 2, "maxItems": 3}
    wanted = {"type": "json_schema", "json_schema": {"name": "list", "schema": schema}}
    for choice in server.chat("Hello", response_format=wanted, temperature=5, n=4, seed=0).choices:
        jsonschema.validate(json.loads(choice.message.content), schema)
    bare = server.chat("Give an empty JSON object.", response_format={"type": "json_object"}, max_tokens=3)
    assert bare.choices[0].message.content.startswith("{")


def test_responses(server):
    request = {"model": server.model, "input": QUESTION, "instructions": "Be brief.", "temperature": 0}
    whole = server.client.responses.create(**request)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    assert whole.output_text == server.chat(messages).choices[0].message.content
    with server.client.responses.stream(**request) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == whole.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    cut = server.client.responses.create(**request, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )


def test_a_second_model_loads_on_demand_and_embeds_as_transformers_does(server, minilm_checkpoint):
    import transformers

    assert [model.id for model in server.client.models.list()] == ["SmolLM2-135M-Instruct-Q8_0", "minilm"]
    texts = ["A cat sits on the mat.", "Größe matters", *(f"text number {i}" for i in range(9))]
    answer = server.client.embeddings.create(model="minilm", input=texts, encoding_format="float")
    assert server.client.models.retrieve("minilm").max_model_len == CONTEXT
    vectors = np.array([item.embedding for item in answer.data])

    batch = transformers.AutoTokenizer.from_pretrained(minilm_checkpoint)(texts, padding=True, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(minilm_checkpoint)(**batch).last_hidden_state
    pooled = (states * batch.attention_mask[..., None]).sum(1).detach().numpy()
    np.testing.assert_allclose(vectors, pooled / np.linalg.norm(pooled, axis=1, keepdims=True), atol=2e-3)
    assert answer.usage.prompt_tokens == batch.attention_mask.sum()

    # Left to itself, the client asks for base64.
    lenient = server.client.with_options(_extra_kwargs={"_strict_response_validation": False})
    short = lenient.embeddings.create(model="minilm", input=texts[0], dimensions=8).data[0].embedding
    np.testing.assert_allclose(short, vectors[0, :8] / np.linalg.norm(vectors[0, :8]), atol=1e-6)


def test_overflow_is_refused_in_the_words_that_agents_look_for(server):
    for request in lambda: server.chat("word " * CONTEXT, stream=True), lambda: server.complete([5] * CONTEXT):
        with pytest.raises(openai.BadRequestError, match=f"maximum context length is {CONTEXT} tokens") as refusal:
            request()
        assert refusal.value.code == "context_length_exceeded"
    full = server.complete([5] * (CONTEXT - 2), extra_body={"ignore_eos": True})
    assert (full.usage.total_tokens, full.choices[0].finish_reason) == (CONTEXT, "length")


HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
UNSATISFIABLE = {"type": "json_schema", "json_schema": {"schema": {"type": "integer", "minimum": 2, "maximum": 1}}}


@pytest.mark.parametrize(
    ("path", "body", "status", "complaint"),
    [
        ("chat/completions", b'{"messages": [', 400, "not valid JSON"),
        ("chat/completions", b"[" * 10_000, 400, "recursion limit"),
        ("chat/completions", b"[]", 400, "must be a JSON object"),
        ("chat/completions", {}, 400, "messages must be a list"),
        ("chat/completions", HELLO | {"model": "other.gguf"}, 404, "These are: SmolLM2"),
        ("chat/completions", HELLO | {"model": "minilm"}, 400, "use /v1/embeddings"),
        ("chat/completions", HELLO | {"temperature": "hot"}, 400, "temperature: invalid type"),
        ("chat/completions", HELLO | {"top_p": 7}, 400, "top_p must be from 0 to 1"),
        ("chat/completions", HELLO | {"n": 0}, 400, "n must be from 1"),
        ("chat/completions", HELLO | {"logit_bias": {"99999": 1}}, 400, "token ids below 49152"),
        ("chat/completions", HELLO | {"tool_choice": "required"}, 400, "not in tools"),
        ("chat/completions", HELLO | {"response_format": UNSATISFIABLE}, 400, "cannot be enforced"),
        ("chat/completions", None, 405, "does not take GET"),
        ("completions", {"prompt": [49152]}, 400, "the token id 49152"),
        ("completions", {"prompt": ""}, 400, "prompt is empty"),
        ("responses", {"input": "a", "previous_response_id": "resp_1"}, 400, "stores nothing"),
        ("embeddings", {"model": "minilm", "input": "a " * CONTEXT}, 400, "maximum context length"),
        ("embeddings", {"model": "minilm", "input": "a", "dimensions": 385}, 400, "only 384 dimensions"),
        ("images", {}, 404, "nothing at /v1/images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(server, path, body, status, complaint):
    response = server.fetch(f"/v1/{path}", body)
    assert response.status == status
    assert complaint in json.loads(response.text)["error"]["message"]
