"""Thinking and tool calls in each form, with the published templates and a model that recites."""

import json

import jsonschema
import pytest

from support import models
from support.server import serve, write_parrot

PARAMETERS = {
    "type": "object",
    "properties": {"code": {"type": "string"}, "times": {"type": "integer"}},
    "required": ["code"],
}
TOOLS = [{"type": "function", "function": {"name": "run", "description": "Runs code", "parameters": PARAMETERS}}]
ARGUMENTS = {"code": "  if é:\n    7", "times": 2}
AS_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
XML = "\n<function=run>\n<parameter=code>\n  if é:\n    7\n</parameter>\n<parameter=times>\n2\n</parameter>\n</function>\n"
HERMES = ["<tool_call>", f'\n{{"name": "run", "arguments": {AS_JSON}}}\n', "</tool_call>"]
HARMONY = ["analysis", "<|message|>", "Hm.", "<|end|>", "<|start|>", "assistant"]

# For each template: the tokens of a call, and those of the answer that follows its result.
SCRIPTS = {
    "qwen3": (["<think>", "\nHm.\n", "</think>", "\n\n", *HERMES], ["Done."]),
    "qwen3_5_think": (["Hm.\n", "</think>", "\n\n", "<tool_call>", XML, "</tool_call>"], ["\n</think>\n\n", "Done."]),
    "llama3_2": (['{"name": "run", ', f'"parameters": {AS_JSON}}}'], ["Done."]),
    "gptoss": (
        [
            "<|channel|>",
            *HARMONY,
            "<|channel|>commentary to=functions.run ",
            "<|constrain|>",
            "json<|message|>",
            AS_JSON,
        ],
        ["<|channel|>final<|message|>", "Done."],
    ),
    "smollm2": (HERMES, ["Done."]),
}
CONTROL = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CONTROL += ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"]


@pytest.fixture(scope="module", params=SCRIPTS)
def server(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("parrot") / f"{request.param}.gguf"
    call, answer = SCRIPTS[request.param]
    # Unused, but it tells that <|end|> ends only a message and not the turn.
    others = [["<|return|>"]] if request.param == "gptoss" else []
    biases = write_parrot(path, models.chat_template(request.param), [call, answer, *others], CONTROL)
    with serve(path) as running:
        running.calls, running.answers = biases[:2]
        running.thought = "Hm." if any("Hm." in word for word in call) else None
        yield running


def test_two_turns_with_a_tool(server):
    messages = [{"role": "user", "content": "Run it."}]
    first = server.chat(messages, tools=TOOLS, logit_bias=server.calls)
    message = first.choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("run", ARGUMENTS)
    assert (message.content, first.choices[0].finish_reason) == (None, "tool_calls")
    assert getattr(message, "reasoning_content", None) == server.thought

    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "77"}]
    second = server.chat(messages, tools=TOOLS, logit_bias=server.answers)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Done.", "stop")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1


def test_a_streamed_call(server):
    request = {"model": server.model, "tools": TOOLS, "logit_bias": server.calls, "temperature": 0}
    with server.client.chat.completions.stream(messages=[{"role": "user", "content": "Run it."}], **request) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        choice = stream.get_final_completion().choices[0]
    assert {call.index for delta in deltas for call in delta.tool_calls or []} == {0}
    assert json.loads(choice.message.tool_calls[0].function.arguments) == ARGUMENTS
    assert getattr(choice.message, "reasoning_content", None) == server.thought
    assert (choice.message.content, choice.finish_reason) == ("", "tool_calls")


def test_two_turns_through_responses(server):
    tools = [{"type": "function", "strict": False, **TOOLS[0]["function"]}, {"type": "web_search"}]
    request = {"model": server.model, "tools": tools, "temperature": 0}
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Run it."}]}]
    with server.client.responses.stream(input=items, extra_body={"logit_bias": server.calls}, **request) as stream:
        *thoughts, call = stream.get_final_response().output
    assert [item.content[0].text for item in thoughts] == [server.thought] * bool(server.thought)
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "run", ARGUMENTS)

    items += [*thoughts, call, {"type": "function_call_output", "call_id": call.call_id, "output": "77"}]
    second = server.client.responses.create(input=items, extra_body={"logit_bias": server.answers}, **request)
    assert second.output_text == "Done."
    # The same conversation as chat messages makes the same prompt, which is therefore cached.
    calls = [{"id": call.call_id, "type": "function", "function": {"name": "run", "arguments": call.arguments}}]
    messages = [
        {"role": "user", "content": "Run it."},
        {"role": "assistant", "reasoning_content": server.thought, "tool_calls": calls},
        {"role": "tool", "tool_call_id": call.call_id, "content": "77"},
    ]
    as_chat = [{"type": "function", "function": {"strict": False, **TOOLS[0]["function"]}}]
    usage = server.chat(messages, tools=as_chat, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens + 1 == usage.prompt_tokens == second.usage.input_tokens


def test_a_forced_call_fits_the_schema_whatever_the_model_would_say(server):
    properties = {
        "unit": {"enum": ["°C", "12"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 3},
        "where": {"$ref": "#/$defs/flags"},
    }
    flags = {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}
    schema = {"properties": properties, "required": ["unit", "where"], "$defs": {"flags": flags}}
    schema |= {"type": "object", "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}, *TOOLS]
    request = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    for choice in server.chat("Hello", temperature=1, seed=0, n=6, max_tokens=500, **request).choices:
        (call,) = choice.message.tool_calls
        assert (call.function.name, choice.finish_reason) == ("weather", "tool_calls")
        jsonschema.validate(json.loads(call.function.arguments), schema)


def test_a_required_call_may_be_the_one_that_the_model_wanted(server):
    choice = server.chat("Run it.", tools=TOOLS, tool_choice="required", max_tokens=300).choices[0]
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [ARGUMENTS]


def test_thinking_is_controlled_per_request(tmp_path):
    write_parrot(tmp_path / "m.gguf", models.chat_template("qwen3_5_think"), [["Some", " words"]])
    with serve(tmp_path / "m.gguf") as server:
        for request, field in [
            ({}, "reasoning_content"),
            ({"reasoning_effort": "high"}, "reasoning_content"),
            ({"reasoning_effort": "none"}, "content"),
            ({"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, "content"),
        ]:
            completion = server.chat("Hello", **request)
            assert getattr(completion.choices[0].message, field) == "Some words"
            assert completion.usage.completion_tokens_details.reasoning_tokens == (field != "content") * 2
