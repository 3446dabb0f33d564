"""Anthropic's Messages API, through the official client."""

import anthropic
import pydantic
import pytest

from support.server import serve

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "The weather in a city", "input_schema": SCHEMA}]
ASK = [{"role": "user", "content": "How is Oslo?"}]
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(scope="module")
def messages(agent):
    with agent.anthropic() as client:
        yield client.messages


def settings(**fields):
    return {"model": "agent", "max_tokens": 2000, "messages": ASK, "tools": TOOLS, "thinking": THINKING} | fields


def test_two_turns_with_thinking_and_a_tool(agent, messages):
    first = messages.create(**settings())
    thought, text, call = first.content
    assert (thought.thinking, text.text, call.name, call.input) == ("Hm.", "Wait.", "weather", {"city": "Oslo"})
    assert first.stop_reason == "tool_use"

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "-3"}]}
    history = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = messages.create(**settings(messages=history), extra_body=agent.answers)
    assert ([block.text for block in second.content], second.stop_reason) == (["Cold."], "end_turn")
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens - 1

    # The same conversation as chat messages makes the same prompt, which is therefore cached.
    calls = [{"id": call.id, "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]
    chat = [
        *ASK,
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call.id, "content": "-3"},
    ]
    function = {"name": "weather", "description": TOOLS[0]["description"], "parameters": SCHEMA}
    usage = agent.chat(chat, tools=[{"type": "function", "function": function}], max_tokens=1).usage
    counted = messages.count_tokens(model="agent", messages=history, tools=TOOLS, thinking=THINKING).input_tokens
    assert usage.prompt_tokens_details.cached_tokens + 1 == usage.prompt_tokens == counted
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted


def test_a_stream_builds_the_same_message_and_streams_the_arguments(messages):
    with messages.stream(**settings()) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        message = stream.get_final_message()
    assert len(pieces) > 1
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use"]
    assert (message.content[0].thinking, message.content[2].input) == ("Hm.", {"city": "Oslo"})
    assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", 12)


def test_omitted_thinking_comes_back_through_its_signature(messages):
    def count(first):
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "-3"}
        history = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        return messages.count_tokens(model="agent", messages=history, thinking=THINKING).input_tokens

    hidden = messages.create(**settings(thinking=THINKING | {"display": "omitted"}))
    assert hidden.content[0].thinking == ""
    assert count(hidden) == count(messages.create(**settings()))


def test_the_billing_line_does_not_defeat_the_prefix_cache(messages):
    def usage(stamp):
        line = f"x-anthropic-billing-header: cc_version=2.1.358.{stamp}; cc_entrypoint=cli; cch={stamp};"
        system = [{"type": "text", "text": line}, {"type": "text", "text": "You are an agent. " * 20}]
        return messages.create(**settings(system=system, max_tokens=1)).usage

    assert usage("0a1").input_tokens > 360
    assert usage("f3e").input_tokens == 1


def test_why_a_reply_stopped(agent, messages):
    stopped = messages.create(**settings(stop_sequences=["Hm", "ait"]))
    assert [block.type for block in stopped.content] == ["thinking", "text"]
    assert (stopped.content[1].text, stopped.stop_reason, stopped.stop_sequence) == ("W", "stop_sequence", "ait")
    assert messages.create(**settings(max_tokens=2)).stop_reason == "max_tokens"

    empty = messages.count_tokens(model="agent", messages=[{"role": "user", "content": ""}], thinking=THINKING)
    nearly_full = [{"role": "user", "content": "a" * (4094 - empty.input_tokens)}]
    assert messages.create(**settings(messages=nearly_full, tools=[])).stop_reason == "model_context_window_exceeded"


def test_a_deferred_tool_is_offered_once_it_is_referred_to(messages):
    def count(tools, content):
        return messages.count_tokens(model="agent", messages=[{"role": "user", "content": content}], tools=tools)

    deferred = [TOOLS[0] | {"defer_loading": True}]
    found = [
        {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
    ]
    assert count(deferred, "Hi") == count([], "Hi")
    assert count(deferred, found) == count(TOOLS, found) != count([], found)


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"model": "claude-opus-5"}, anthropic.NotFoundError, "These are: agent"),
        ({"messages": [{"role": "user", "content": "a" * 5000}]}, anthropic.BadRequestError, "prompt is too long: "),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, anthropic.BadRequestError, "cannot see images"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, anthropic.BadRequestError, "bash_20250124"),
        ({"tool_choice": {"type": "tool", "name": "other"}}, anthropic.BadRequestError, "not in tools"),
        ({"container": "c"}, anthropic.BadRequestError, "container is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_errors_have_anthropics_form(messages, fields, error, words, stream):
    with pytest.raises(error, match=words) as refusal:
        messages.create(**settings(**fields), stream=stream)
    kind = "not_found_error" if error is anthropic.NotFoundError else "invalid_request_error"
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", kind)


class Capital(pydantic.BaseModel):
    city: str


def test_a_trained_model_behind_a_key(smollm2_q8_0):
    with serve(smollm2_q8_0, "--api-key", "sesame", key="sesame") as server, server.anthropic("sesame") as client:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        request = {"model": server.model, "max_tokens": 30, "extra_body": {"temperature": 0}}
        answer = client.messages.create(messages=question, **request).content[0].text
        assert answer == server.chat(question, max_tokens=30).choices[0].message.content
        begun = [*question, {"role": "assistant", "content": "The capital of France is"}]
        assert client.messages.create(messages=begun, **request).content[0].text.startswith(" Paris")
        parsed = client.messages.parse(messages=question, output_format=Capital, **request).parsed_output
        assert parsed == Capital(city="Paris")
        with server.anthropic("wrong") as stranger, pytest.raises(anthropic.AuthenticationError) as refusal:
            stranger.messages.create(messages=question, **request)
        assert refusal.value.body["error"]["type"] == "authentication_error"
