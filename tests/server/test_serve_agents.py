"""What coding agents need of OpenAI's protocols: Codex's kinds of tools and its events, and calls that can be trusted."""

import contextlib
import json

import jsonschema
import openai
import pytest

from support import models
from support.server import serve, write_parrot

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


def parrot(tmp_path, *script):
    write_parrot(tmp_path / "m.gguf", models.chat_template("qwen3"), [script], ["<tool_call>", "</tool_call>"])
    return tmp_path / "m.gguf"


def test_tools_in_a_namespace_and_custom_tools(tmp_path):
    calls = ['\n{"name": "mcp__maps__weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n<tool_call>']
    calls += ['\n{"name": "apply_patch", "arguments": {"input": "*** Begin\\n+é\\n"}}\n']
    function = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
    tools = [
        {"type": "namespace", "name": "mcp__maps", "description": "Maps", "tools": [function]},
        {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "syntax": "lark", "definition": "x"}},
        {"type": "web_search"},
    ]
    with serve(parrot(tmp_path, "<tool_call>", *calls, "</tool_call>"), logs=True) as server:
        request = {"model": server.model, "tools": tools, "temperature": 0}
        items = [{"role": "user", "content": "Go."}]
        with server.client.responses.stream(input=items, **request) as stream:
            done = [event.item for event in stream if event.type == "response.output_item.done"]
            first = stream.get_final_response()
        call, patch = done
        assert (call.type, call.namespace, call.name) == ("function_call", "mcp__maps", "weather")
        assert json.loads(call.arguments) == {"city": "Oslo"}
        assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", "*** Begin\n+é\n")

        items += [*done, {"type": "function_call_output", "call_id": call.call_id, "output": "-3"}]
        items += [{"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"}]
        second = server.client.responses.create(input=items, max_output_tokens=1, **request)
        assert second.usage.input_tokens > first.usage.input_tokens + len("".join(calls))
    assert "tools_left_out=web_search" in server.log[-1]


def test_overflow_in_a_responses_stream_is_an_event(agent):
    request = {"model": "agent", "input": "a" * 5000}
    text = agent.fetch("/v1/responses", request | {"stream": True}).text
    last = json.loads(text.rsplit("data: ", 1)[1])
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        agent.client.responses.create(**request)


@pytest.mark.parametrize(
    ("path", "event", "count"), [("/v1/responses", "response.in_progress", 2), ("/v1/messages", "ping", 1)]
)
def test_a_waiting_stream_is_kept_alive_by_events(tiny, path, event, count):
    endless = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}
    waiting = {"input": "a", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "stream": True}
    with serve(tiny(), "--parallel", 1) as server, contextlib.closing(server.send("/v1/completions", endless)):
        server.wait_for("running_sequences", 1)
        with contextlib.closing(server.send(path, waiting)) as connection, connection.getresponse() as response:
            events = (line for line in response if line == f"event: {event}\n".encode())
            assert all(next(events) for _ in range(count))
            assert server.metric("generated_tokens_total") == 0


def test_arguments_are_streamed(agent):
    chunks = agent.chat("Go.", tools=TOOLS, stream=True)
    first, *rest = [call.function for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert (first.name, first.arguments, len(rest) > 1) == ("weather", "", True)
    assert json.loads("".join(function.arguments for function in rest)) == {"city": "Oslo"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_has_begun_fits_its_schema(agent, stream):
    """The model would write a string."""
    schema = SCHEMA | {"properties": {"city": {"enum": [1, 2]}}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    reply = agent.chat("Go.", tools=tools, parallel_tool_calls=False, max_tokens=100, stream=stream)
    messages = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    arguments = "".join(call.function.arguments for message in messages for call in message.tool_calls or [])
    jsonschema.validate(json.loads(arguments), schema)


def test_tool_choice_none_keeps_the_prompt_and_forbids_calls(agent):
    free = agent.chat("Say.", tools=TOOLS)
    forbidden = agent.chat("Say.", tools=TOOLS, tool_choice="none", max_tokens=20)
    assert forbidden.usage.prompt_tokens_details.cached_tokens + 1 == free.usage.prompt_tokens
    message = forbidden.choices[0].message
    assert (message.tool_calls, "<tool_call>" in message.content) == (None, False)


def test_long_integers_keep_their_digits(tmp_path):
    arguments = '{"id":123456789012345678901234567890}'
    model = parrot(tmp_path, "<tool_call>", f'{{"name": "find", "arguments": {arguments}}}', "</tool_call>")
    schema = {"type": "object", "properties": {"id": {"type": "integer"}}}
    with serve(model) as server:
        reply = server.chat("Go.", tools=[{"type": "function", "function": {"name": "find", "parameters": schema}}])
        assert reply.choices[0].message.tool_calls[0].function.arguments == arguments
        request = {"messages": [{"role": "user", "content": "Go."}], "max_tokens": 9}
        assert (
            arguments
            in server.fetch("/v1/messages", request | {"tools": [{"name": "find", "input_schema": schema}]}).text
        )


def test_broken_arguments_in_the_history_do_not_block_the_chat(agent):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Os'}}
    history = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "That is not JSON."},
    ]
    assert agent.chat(history, tools=TOOLS, **agent.answers).choices[0].message.content == "Cold."
