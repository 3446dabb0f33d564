"""Every published template that can write a call: we read back what it writes, and our grammars accept that.

transformers renders the templates. tests/replies feeds the text to the parser and to llguidance, in place of a model.
"""

import itertools
import json
import os
import random
import re
import subprocess

import jinja2
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from support import BINARY, templates

PLACE = {"type": "object", "properties": {"label": {"type": "string"}, "lat": {"type": "number"}}, "required": ["lat"]}
PROPERTIES = {
    "city": {"type": "string"},
    "code": {"type": "string"},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "hours": {"type": "array", "items": {"type": "integer"}},
    "place": PLACE,
    "tags": {"type": "array", "items": {"type": "string"}},
    "unit": {"type": "string", "enum": ["C", "F"]},
}
SCHEMAS = {
    "weather": {"properties": {key: value | {"description": "A value"} for key, value in PROPERTIES.items()}},
    "search_web": {"properties": {"query": {"type": "string", "description": "Words"}}, "required": ["query"]},
    "search": {"properties": {}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool", "parameters": {"type": "object"} | schema}}
    for name, schema in SCHEMAS.items()
]
CALLS = [
    [("weather", {"unit": "C", "city": "Oslo"}), ("search_web", {"query": "rain"}), ("search", {})],
    [("weather", {"city": "123", "days": 123456789012345678901234567890123456789012, "exact": True})],
    [("weather", {"hours": [1, -2], "place": {"label": "é", "lat": 59.5}, "tags": ["a b", "7"]})],
    [("weather", {"code": 'if a < b:\n    print("hi" if c else [1, {2: 3}])  # it\'s <b>é🦀</b>', "days": 2})],
]
QUESTION = {"role": "user", "content": "Question?"}
RESULT = {"role": "tool", "tool_call_id": "call00000", "content": "Rain."}
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
TEACHING = "You can call these tools"
# Firefunction's template fails without the last two.
VARIABLES = {"enable_thinking": True, "functions": json.dumps(TOOLS), "datetime": "today"}

CONTROL_TOKEN = re.compile(r'(<\|[\w":]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\])')
END_OF_TURN = re.compile(
    r"</s>|</assistant>|<seed:eos>|<turn\|>|<sep>|<SPECIAL_12>|<end_of_sentence>|\[e~\[|<｜(end▁of▁sentence|hy_eos\S*)｜>"
    r"|<\|tool_response>|<\|(ifm\|)?im_end\|>|<\|end\|>\n|(?<=\})<\|message_sep\|>"
    r"|<\|(eot|eo[tm]_id|calls?|end_of_(text|msg)|role_end|END_OF_TURN_TOKEN|content_model_end_sampling)\|>"
)


def replies(cases):
    """What tests/replies makes of each case."""
    lines = "".join(json.dumps(case) + "\n" for case in cases)
    done = subprocess.run([BINARY.with_name("replies")], input=lines, stdout=subprocess.PIPE, text=True, check=True)
    return [json.loads(line) for line in done.stdout.split("\n")[:-1]]


def variables(template):
    return VARIABLES if "functools[" in template else {"enable_thinking": True}


def render(template, messages, prompt):
    """`None` if the template fails."""
    options = variables(template) | {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": prompt}
    try:
        return render_jinja_template([messages], tools=TOOLS, chat_template=template, **options)[0][0]
    except (jinja2.TemplateError, TypeError):
        return None


def assistant(calls, encode=dict, **fields):
    functions = [{"name": name, "arguments": encode(arguments)} for name, arguments in calls]
    tool_calls = [{"id": f"call{i:05}", "type": "function", "function": f} for i, f in enumerate(functions)]
    return {"role": "assistant", "tool_calls": tool_calls} | fields


def written(template, calls):
    """The reply that would make these calls, as the template has it. `None` if it cannot write them."""
    prompt, candidates = render(template, [QUESTION], prompt=True), []
    if prompt is None:
        return None
    start = prompt.split(QUESTION["content"])[-1]
    for encode, content, reasoning in itertools.product([dict, json.dumps], ["", None], ["Hm.", ""]):
        if encode is json.dumps and any(not as_text for as_text, *_ in candidates):
            break
        message = assistant(calls, encode, content=content, reasoning_content=reasoning)
        text = (render(template, [QUESTION, message], prompt=False) or "").split(QUESTION["content"])[-1]
        # Where the prompt and the history differ over reasoning, go back to the last tag or line that they share.
        shared = start if text.startswith(start) else re.match(r"(?s)(.*[>\n])?", os.path.commonprefix([start, text]))[0]
        reply = END_OF_TURN.split(text.removeprefix(shared))[0]
        if start.rstrip().endswith("<think>") and "</think>" not in reply:
            reply = "</think>" + reply
        if all(re.search(rf"\b{name}\b", reply) for name, _ in calls):
            candidates.append((encode is json.dumps, shared != start, not reasoning, len(reply), reply))
    return min(candidates)[-1] if candidates else None


def case(template, text, longest=1, messages=(QUESTION,), **request):
    """A case whose reply is cut into random tokens. Whatever looks like a control token is one."""
    request = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": variables(template)} | request
    rng, tokens = random.Random(text), []
    for index, part in enumerate(CONTROL_TOKEN.split(text)):
        while part:
            length = len(part) if index % 2 else rng.randint((longest + 1) // 2, longest)
            tokens.append(part[:length])
            part = part[length:]
    control = sorted(set(CONTROL_TOKEN.findall(template + text)))
    return {"template": template, "request": request, "tokens": tokens, "control": control}


def joined(deltas):
    """The reply's content and calls. Each call must be what its pieces add up to."""
    content, calls = "", []
    for kind, value in deltas:
        if kind == "content":
            content += value
        elif kind == "name":
            name, arguments = value, ""
        elif kind == "arguments":
            arguments += value
        elif kind == "call":
            assert value == {"name": name, "arguments": json.loads(arguments)}
            calls.append((name, value["arguments"]))
    return content, calls


@pytest.fixture(autouse=True)
def mutable_lists(monkeypatch):
    """Two of Kimi's templates append to a list, which transformers forbids and llama.cpp allows."""
    monkeypatch.setattr(jinja2.sandbox, "modifies_known_mutable", lambda *_: False)


def test_we_read_back_the_calls_that_a_template_writes():
    cases, expected = [], []
    for (name, template), calls in itertools.product(templates.published().items(), CALLS):
        # Some templates take only one call in a message.
        if reply := written(template, calls) or written(template, calls := calls[:1]):
            cases += [case(template, reply, 6) | {"constrain": True}, case(template, reply, 1000)]
            expected += [(name, reply, calls)] * 2

    faults = {}
    for (name, reply, calls), result in zip(expected, replies(cases), strict=True):
        if "error" in result:
            faults[name] = result["error"]
        elif not joined(result["parts"]) == joined(result["streamed"]) == ("", calls):
            faults[name] = f"{reply!r} was read as {joined(result['parts'])}"
        elif refusals := [text for text in [result["forced"], *result["begun"]] if text is not None]:
            faults[name] = f"{reply!r} was refused after {refusals}"
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())
    print(len({name for name, *_ in expected}), sorted(set(templates.published()) - {name for name, *_ in expected}))


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("smollm3", f"<tool_call>\n{OSLO}\n</tool_call>"),
        ("ibm-granite-granite-3.3-2B-Instruct", f"<|tool_call|>[{OSLO}]"),
        ("lfm2", '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>'),
        ("LFM2-8B-A1B", '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>'),
    ],
)
def test_a_template_that_lists_tools_and_writes_no_calls_keeps_its_format(name, reply):
    template = templates.published()[name]
    history = [QUESTION, assistant([("weather", {"city": "Oslo"})]), RESULT]
    first, second = replies([case(template, reply) | {"constrain": True}, case(template, "", messages=history)])
    assert joined(first["parts"]) == ("", [("weather", {"city": "Oslo"})])
    assert (first["forced"], first["begun"]) == (None, [None])
    assert reply in second["prompt"]
    assert "search_web" in first["prompt"] and TEACHING not in first["prompt"]


def test_a_model_without_a_format_is_taught_one_and_told_that_it_may_answer():
    template = templates.published()["smollm2"]
    (result,) = replies([case(template, "")])
    assert TEACHING in result["prompt"] and "answer the user in plain text" in result["prompt"]
    example = re.search(r"(?s)<tool_call>.*</tool_call>", result["prompt"])[0]
    (result,) = replies([case(template, example)])
    assert joined(result["parts"]) == ("", [("its_name", {"a_parameter": "its value"})])


def test_every_template_shows_tools_results_broken_arguments_and_long_integers():
    digits = "1234567890" * 5
    calls = [("weather", f'{{"days": {digits}}}'), ("weather", '{"city": "cut_off'), ("weather", '["no_object"]')]
    results = [RESULT | {"tool_call_id": f"call{i:05}", "content": f"result{i}"} for i in range(3)]
    history = [QUESTION, assistant(calls, encode=str), *results]
    wanted = ["search_web", digits, "cut_off", "no_object", "result0", "result1", "result2"]
    published = templates.published()
    faults = {}
    for name, result in zip(published, replies(case(t, "", messages=history) for t in published.values()), strict=True):
        if fault := result.get("error") or [word for word in wanted if word not in result["prompt"]]:
            faults[name] = fault
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())


def test_stop_strings_apply_only_to_the_answer():
    reply = f"<think>Oslo?</think><tool_call>{OSLO}</tool_call>Rain in Oslo. More."
    (result,) = replies([case(templates.published()["qwen3"], reply) | {"stop": ["Oslo"]}])
    assert "".join(text for kind, text in result["parts"] if kind == "reasoning") == "Oslo?"
    assert joined(result["parts"]) == ("Rain in ", [("weather", {"city": "Oslo"})])
