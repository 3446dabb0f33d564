"""Ollama's API, through the official client."""

import datetime
import json
import time

import numpy as np
import ollama
import pydantic
import pytest

from support.server import PATIENCE, serve

QUESTION = "What is the capital of France?"
ASK = [{"role": "user", "content": QUESTION}]
GREEDY = {"temperature": 0, "num_predict": 30}


@pytest.fixture(scope="module")
def server(smollm2_q8_0, tiny):
    with serve(smollm2_q8_0, tiny(), "--ctx", 512) as running:
        yield running


@pytest.fixture
def client(server):
    return server.ollama()


def test_chat_and_generate_say_what_chat_completions_do(server, client):
    expected = server.chat(QUESTION, max_tokens=30)
    text, usage = expected.choices[0].message.content, expected.usage
    whole = client.chat(f"{server.model}:latest", ASK, options=GREEDY)
    assert (whole.message.content, whole.done, whole.done_reason) == (text, True, "stop")
    assert (whole.prompt_eval_count, whole.eval_count) == (usage.prompt_tokens, usage.completion_tokens)
    assert whole.total_duration == whole.prompt_eval_duration + whole.eval_duration

    chunks = list(client.chat(server.model, ASK, options=GREEDY, stream=True))
    assert "".join(chunk.message.content for chunk in chunks) == text
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert client.generate(server.model, QUESTION, options=GREEDY).response == text
    raw = client.generate(server.model, "1, 2, 3,", raw=True, options=GREEDY, stream=True)
    assert "".join(chunk.response for chunk in raw) == server.complete("1, 2, 3,", max_tokens=30).choices[0].text


def test_options_and_logprobs(server, client):
    def reply(**options):
        return client.generate(server.model, QUESTION, options=GREEDY | options)

    assert reply(stop=[" is"]).response == reply().response.split(" is")[0]
    assert (reply(num_predict=2).eval_count, reply(num_predict=2).done_reason) == (2, "length")
    assert reply(num_ctx=reply().prompt_eval_count + 3).eval_count == 3
    wild = {"temperature": 3, "num_predict": 5}
    assert reply(seed=1, **wild).response == reply(seed=1, **wild).response != reply(seed=2, **wild).response
    assert reply(top_k=1, **wild).response == reply(num_predict=5).response

    scored = client.chat(server.model, ASK, options=GREEDY, logprobs=True, top_logprobs=2).logprobs
    expected = server.chat(QUESTION, max_tokens=30, logprobs=True).choices[0].logprobs.content
    assert [(score.token, score.logprob, len(score.top_logprobs)) for score in scored] == [
        (score.token, score.logprob, 2) for score in expected
    ]


class Capital(pydantic.BaseModel):
    city: str


def test_format(server, client):
    reply = client.chat(server.model, ASK, format=Capital.model_json_schema(), options=GREEDY)
    assert Capital.model_validate_json(reply.message.content).city == "Paris"
    assert client.generate(server.model, QUESTION, format="json", options=GREEDY).response.startswith("{")


def test_the_oldest_turns_give_way_as_in_ollama(server, client):
    system, old = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "word " * 600}
    chat = [system, old, {"role": "assistant", "content": "Yes."}, *ASK]
    expected = server.chat([system, *ASK], max_tokens=1).usage.prompt_tokens
    assert client.chat(server.model, chat, options=GREEDY).prompt_eval_count == expected
    for body in {"messages": chat, "truncate": False}, {"messages": [old]}:
        response = server.fetch("/api/chat", body)
        assert response.status == 400
        assert "maximum context length is 512" in json.loads(response.text)["error"]


def weather(city: str) -> str:
    """The weather in a city."""
    return f"-3 in {city}"


def test_thinking_and_tools(agent):
    client = agent.ollama()
    first = client.chat("agent", ASK, tools=[weather], think=True).message
    (call,) = first.tool_calls
    assert (first.thinking, first.content, call.function.arguments) == ("Hm.", "Wait.", {"city": "Oslo"})
    chunks = client.chat("agent", ASK, tools=[weather], think=True, stream=True)
    assert [call for chunk in chunks for call in chunk.message.tool_calls or []] == [call]

    history = [*ASK, first, {"role": "tool", "tool_name": "weather", "content": weather(**call.function.arguments)}]
    assert client.chat("agent", history, tools=[weather], options=agent.answers).message.content == "Cold."


def test_think_turns_thinking_on_and_off(client):
    for think in True, "high", False:
        reply = client.generate("llama", "Hello", think=think, options=GREEDY)
        assert (bool(reply.thinking), bool(reply.response)) == (bool(think), not think)


def test_embed(server, client):
    texts = ["one", "two words"]
    expected = server.client.embeddings.create(model="llama", input=texts, encoding_format="float")
    answer = client.embed("llama", texts)
    np.testing.assert_allclose(answer.embeddings, [item.embedding for item in expected.data], rtol=1e-6)
    assert answer.prompt_eval_count == expected.usage.prompt_tokens


def test_tags_show_and_version(server, client, smollm2_q8_0):
    first, second = client.list().models
    assert (first.model, first.size, second.model) == (server.model, smollm2_q8_0.stat().st_size, "llama")
    details = first.details
    assert (details.family, details.parameter_size, details.quantization_level) == ("llama", "134.52M", "Q8_0")
    shown = client.show(server.model)
    assert (shown.modelinfo["llama.context_length"], shown.modelinfo["llama.block_count"]) == (512, 30)
    assert (shown.capabilities, "<|im_start|>" in shown.template) == (["completion", "tools"], True)
    assert "thinking" in client.show("llama").capabilities
    assert json.loads(server.fetch("/api/version").text)["version"].count(".") == 2


@pytest.mark.parametrize(("keep_alive", "seconds"), [("1.5h", 5400), ("1h30m", 5400), ("20m", 1200), (900, 900)])
def test_keep_alive_sets_when_a_model_expires(client, keep_alive, seconds):
    before = datetime.datetime.now(datetime.UTC)
    assert client.generate("llama", keep_alive=keep_alive).done_reason == "load"
    (expires_at,) = [model.expires_at for model in client.ps().models if model.model == "llama"]
    assert before <= expires_at - datetime.timedelta(seconds=seconds - 0.01) <= before + datetime.timedelta(minutes=5)


def test_a_model_is_unloaded_and_loads_again(server, client):
    def loaded():
        return [model.model for model in client.ps().models]

    expected = client.generate("llama", "Hello", options=GREEDY, keep_alive=-1).thinking
    assert loaded() == [server.model, "llama"]
    assert client.generate("llama", keep_alive=0).done_reason == "unload"
    assert loaded() == [server.model]
    assert client.generate("llama", "Hello", options=GREEDY, keep_alive="100ms").thinking == expected
    deadline = time.monotonic() + PATIENCE
    while loaded() != [server.model]:
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("call", "status", "words"),
    [
        (lambda client: client.chat("other", ASK), 404, "These are: SmolLM2"),
        (lambda client: client.show("other"), 404, "These are: SmolLM2"),
        (lambda client: client.pull("other"), 404, "packwise serve"),
        (lambda client: client.chat("llama", ASK, options={"mirostat": 2}), 400, "mirostat is not supported"),
        (lambda client: client.chat("llama", ASK, keep_alive="soon"), 400, "keep_alive must be"),
        (lambda client: client.chat("llama", [ASK[0] | {"images": [b"png"]}]), 400, "cannot see images"),
        (lambda client: client.generate("llama", "a", suffix="b"), 400, "suffix is not supported"),
        (lambda client: list(client.generate("llama", "a", context=[1], stream=True)), 400, "use /api/chat"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_have_ollamas_form(client, call, status, words):
    with pytest.raises(ollama.ResponseError, match=words) as refusal:
        call(client)
    assert refusal.value.status_code == status
