"""The protocols, through the official client, on trained models."""

import json

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import logits, models, packwise
from support.measures import log_softmax
from support.server import serve, write_parrot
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


# Clients depend on what follows, as version 0.1.0 released it. Add to these lists, and never take from them.
RELEASED_OPEN_ROUTES = ["/", "/page/style.css", "/page/chat.js", "/page/markdown.js", "/health"]
RELEASED_COUNTERS = """prompt_tokens cached_tokens generated_tokens checked_guesses accepted_guesses first_tokens
    first_token_seconds preemptions"""
RELEASED_GAUGES = "running_sequences waiting_sequences cached_prompts cache_pages cache_states cache_bytes"

# For each route: a request, and the keys in its response by the path of their object. Lists are not part of a path.
CALLING = {"temperature": 0, "tools": [{"type": "function", "name": "f", "function": {"name": "f"}}]}
CHAT = HELLO | CALLING | {"logprobs": True, "top_logprobs": 1}
COMPLETION = {"prompt": "a", "logprobs": 1}
RESPONSE = CALLING | {"input": "Hello"}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
ENVELOPE_KEYS = {
    "": "id object created model",
    "choices": "index logprobs finish_reason",
    "usage": "prompt_tokens completion_tokens total_tokens",
    "usage.prompt_tokens_details": "cached_tokens",
    "usage.completion_tokens_details": "reasoning_tokens",
}
CHAT_KEYS = ENVELOPE_KEYS | {
    "choices.logprobs.content": "token logprob bytes",
    "choices.logprobs.content.top_logprobs": "token logprob bytes",
}
COMPLETION_KEYS = ENVELOPE_KEYS | {
    "choices": "index text finish_reason",
    "choices.logprobs": "tokens token_logprobs top_logprobs text_offset",
}
MODEL_KEYS = "id object created owned_by max_model_len"
RELEASED_ROUTES = [
    ("/health", None, {"": "status"}),
    ("/v1/models", None, {"": "object", "data": MODEL_KEYS}),
    ("/v1/models/parrot", None, {"": MODEL_KEYS}),
    (
        "/v1/embeddings",
        {"input": "a"},
        {"": "object model", "usage": "prompt_tokens total_tokens", "data": "object index embedding"},
    ),
    ("/v1/completions", COMPLETION, COMPLETION_KEYS),
    ("/v1/completions", COMPLETION | STREAM, COMPLETION_KEYS),
    (
        "/v1/chat/completions",
        CHAT,
        CHAT_KEYS
        | {
            "choices.message": "role content reasoning_content",
            "choices.message.tool_calls": "id type",
            "choices.message.tool_calls.function": "name arguments",
        },
    ),
    (
        "/v1/chat/completions",
        CHAT | STREAM,
        CHAT_KEYS
        | {
            "choices.delta": "role content reasoning_content",
            "choices.delta.tool_calls": "index id type",
            "choices.delta.tool_calls.function": "name arguments",
        },
    ),
    (
        "/v1/responses",
        RESPONSE,
        {
            "": """id object created_at model status error incomplete_details store tools tool_choice
                parallel_tool_calls temperature""",
            "output": "id type status role summary call_id name arguments",
            "output.content": "type text annotations logprobs",
            "usage": "input_tokens output_tokens total_tokens",
            "usage.input_tokens_details": "cached_tokens cache_write_tokens",
            "usage.output_tokens_details": "reasoning_tokens",
        },
    ),
    (
        "/v1/responses",
        RESPONSE | STREAM,
        {
            "": """type sequence_number response output_index item item_id content_index part delta logprobs text name
                arguments"""
        },
    ),
]


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """A server that needs a key, whose model replies with reasoning, content and a tool call."""
    path = tmp_path_factory.mktemp("released") / "parrot.gguf"
    script = ["<think>", "Hm.", "</think>", "Yes.", "<tool_call>", '{"name": "f"}', "</tool_call>"]
    write_parrot(path, models.chat_template("qwen3"), [script])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACKWISE_API_KEY", "sesame")
        with serve(path, "--ctx", 1024, "--body-limit", "10KB", key="sesame") as running:
            patch.undo()
            yield running


KEY = {"Authorization": "Bearer sesame"}


def key_paths(value, path=""):
    """Each key in a JSON value, with the path of the object that it is in."""
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield path, key
            yield from key_paths(item, f"{path}.{key}".lstrip("."))


@pytest.mark.parametrize(("route", "body", "keys"), RELEASED_ROUTES, ids=[route for route, *_ in RELEASED_ROUTES])
def test_released_routes_still_have_their_keys(parrot, route, body, keys):
    response = parrot.fetch(route, body, KEY)
    if body and body.get("stream"):
        assert (response.status, response.headers["Content-Type"]) == (200, "text/event-stream")
        value = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    else:
        assert (response.status, response.headers["Content-Type"]) == (200, "application/json")
        value = json.loads(response.text)
    assert {(path, key) for path, names in keys.items() for key in names.split()} - set(key_paths(value)) == set()


def test_only_the_open_routes_work_without_the_key(parrot):
    requests = {route: body for route, body, _ in RELEASED_ROUTES} | dict.fromkeys([*RELEASED_OPEN_ROUTES, "/metrics"])
    for route, body in requests.items():
        assert parrot.fetch(route, body).status == (200 if route in RELEASED_OPEN_ROUTES else 401), route


@pytest.mark.parametrize(
    ("route", "body", "headers", "expected"),
    [
        ("/v1/nothing", None, {}, (401, "invalid_api_key", None)),
        ("/nothing", None, {}, (404, "unknown_url", None)),
        ("/v1/completions", {}, {"Origin": "null", "Content-Type": "text/plain"}, (403, "origin_not_allowed", None)),
        ("/v1/completions", None, KEY, (405, "method_not_allowed", None)),
        ("/v1/completions", {"prompt": "a" * 10_000}, KEY, (413, "request_too_large", None)),
        ("/v1/completions", b"{", KEY, (400, "invalid_json", None)),
        ("/v1/completions", COMPLETION | {"model": "other"}, KEY, (404, "model_not_found", None)),
        ("/v1/completions", {"prompt": "a" * 1024}, KEY, (400, "context_length_exceeded", "prompt")),
        ("/v1/completions", COMPLETION | {"top_p": 7}, KEY, (400, "invalid_value", "top_p")),
        ("/v1/completions", COMPLETION | {"logit_bias": {"1": 999}}, KEY, (400, "invalid_value", "logit_bias")),
        ("/v1/completions", COMPLETION | {"stop": ["a"] * 65}, KEY, (400, "invalid_value", "stop")),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 128}, KEY, (400, "invalid_value", "n")),
        ("/v1/chat/completions", {"messages": [{"role": "robot"}]}, KEY, (400, "invalid_value", "messages")),
        ("/v1/chat/completions", HELLO | {"tool_choice": "required"}, KEY, (400, "invalid_value", "tool_choice")),
        (
            "/v1/chat/completions",
            HELLO | {"response_format": UNSATISFIABLE},
            KEY,
            (400, "invalid_value", "response_format"),
        ),
        ("/v1/responses", {"input": 7}, KEY, (400, "invalid_value", "input")),
        ("/v1/responses", {"input": "a" * 1024}, KEY, (400, "context_length_exceeded", "messages")),
        ("/v1/embeddings", {"input": "a" * 1025}, KEY, (400, "context_length_exceeded", "input")),
    ],
    ids=lambda value: "-".join(map(str, value)) if isinstance(value, tuple) else "",
)
def test_released_errors_still_have_their_status_code_and_param(parrot, route, body, headers, expected):
    response = parrot.fetch(route, body, headers)
    error = json.loads(response.text)["error"]
    assert (response.status, error["code"], error["param"]) == expected
    assert (error["type"], bool(error["message"])) == ("invalid_request_error", True)


def test_released_metrics_still_have_their_names_types_and_labels(parrot):
    response = parrot.fetch("/metrics", None, KEY)
    assert response.headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
    families = text_string_to_metric_families(response.text)
    found = {(sample.name, family.type, *sample.labels.items()) for family in families for sample in family.samples}
    model = ("model", "parrot")
    released = {("packwise_responses_total", "counter", ("status", "200")), ("packwise_free_places", "gauge")}
    released |= {(f"packwise_{name}_total", "counter", model) for name in RELEASED_COUNTERS.split()}
    released |= {(f"packwise_{name}", "gauge", model) for name in RELEASED_GAUGES.split()}
    assert released - found == set()
