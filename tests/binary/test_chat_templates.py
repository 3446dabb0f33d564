"""Prompts against transformers' rendering of published templates."""

import copy
import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from support import models, packwise, refusal, vocabularies

WITH_TOOLS = ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "qwen3_8", "llama3_1", "llama3_2", "gptoss"]
OTHERS = ["smollm2", "llama3", "mistral", "gemma3", "gemma4", "phi3", "phi3_5", "phi4", "lfm2", "deepseek_r1_distill"]

SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [
    {"role": "user", "content": " Größe <b>&\"'\n"},
    {"role": "assistant", "content": "Big.", "reasoning_content": "Hm."},
    {"role": "user", "content": "{{ 1 + 1 }} {% raw %}"},
]
PARAMETERS = {
    "city": {"type": "string", "description": '<Name> & "place", é\t🦀', "enum": ["Oslo", "it's"]},
    "days": {"type": "number", "minimum": 1e-7, "maximum": 1e22, "default": 2.0},
    "tags": {"type": "array", "items": {"type": "string"}, "default": []},
    "more": {"type": "object", "properties": {}, "additionalProperties": False, "nullable": True},
}
SCHEMA = {"type": "object", "properties": PARAMETERS, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The forecast", "parameters": SCHEMA}}]
ARGUMENTS = {"city": "Oslo\n  é", "days": 1.5, "tags": ["a", None, True], "more": {}, "flag": False, "none": None}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
TOOL_CHAT = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": '{"sky": "grey"}'},
]


@pytest.fixture
def with_template(tmp_path):
    return lambda template: vocabularies.write_bpe(tmp_path / "v.gguf", chat_template=template)


def ours(model, messages, **request):
    return packwise("tokenize", model, "--chat", "--render", stdin=json.dumps({"messages": messages, **request})).stdout


def theirs(template, messages, tools=None, **variables):
    variables |= {"bos_token": "<|begin|>", "eos_token": "<|im_end|>", "add_generation_prompt": True}
    return render_jinja_template([messages], tools=tools, chat_template=template, **variables)[0][0]


@pytest.mark.parametrize("name", WITH_TOOLS + OTHERS)
def test_published_templates_render_as_in_transformers(name, with_template):
    template = models.chat_template(name)
    model = with_template(template)
    assert ours(model, CHAT) == theirs(template, CHAT)
    for thinking in True, False:
        expected = theirs(template, [SYSTEM, *CHAT], enable_thinking=thinking)
        if SYSTEM["content"] in expected:
            assert ours(model, [SYSTEM, *CHAT], chat_template_kwargs={"enable_thinking": thinking}) == expected
    if name in WITH_TOOLS:
        assert ours(model, [SYSTEM, *TOOL_CHAT], tools=TOOLS) == theirs(template, [SYSTEM, *TOOL_CHAT], TOOLS)


@pytest.mark.parametrize("name", ["gemma", *WITH_TOOLS, *OTHERS])
def test_nothing_that_a_client_sends_is_lost(name, with_template):
    def call(number):
        return {"id": f"c{number}", "function": {"name": "weather", "arguments": f'{{"city": "word{number}"}}'}}

    messages = [
        {"role": "developer", "content": "word0"},
        {"role": "system", "content": [{"type": "text", "text": "word1"}, {"type": "text", "text": "word2"}]},
        {"role": "user", "content": "word3"},
        {"role": "user", "content": "word4"},
        {"role": "assistant", "content": None, "tool_calls": [call(5), call(6)], "refusal": None},
        {"role": "tool", "tool_call_id": "c5", "content": "word7"},
        {"role": "tool", "tool_call_id": "c6", "content": [{"type": "text", "text": "word8"}]},
        {"role": "assistant", "content": "word9", "tool_calls": None},
        {"role": "developer", "content": "word10"},
        {"role": "user", "content": "word11"},
    ]
    prompt = ours(with_template(models.chat_template(name)), messages, tools=TOOLS, reasoning_effort="high")
    assert [word for word in [*(f"word{i}" for i in range(12)), "The forecast"] if word not in prompt] == []


@pytest.mark.parametrize(("effort", "level"), {"none": "none", "low": "high", "medium": "high", "max": "high"}.items())
def test_an_effort_that_a_template_lacks_becomes_the_nearest(with_template, effort, level):
    model = with_template(models.chat_template("mistral_medium_3_5"))
    assert f'"{level}"' in ours(model, [{"role": "user", "content": "Hello"}], reasoning_effort=effort)


def test_arguments_sent_back_as_a_string_are_parsed(with_template):
    model = with_template(models.chat_template("qwen3_5_think"))
    as_sent = copy.deepcopy(TOOL_CHAT)
    as_sent[1]["tool_calls"][0]["function"]["arguments"] = json.dumps(ARGUMENTS)
    assert ours(model, as_sent, tools=TOOLS) == ours(model, TOOL_CHAT, tools=TOOLS)


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3_1", "gemma3", "gemma4", "mistral", "gptoss"])
def test_a_final_message_is_continued_as_in_transformers(name, with_template):
    template, messages = models.chat_template(name), [CHAT[0], {"role": "assistant", "content": "It is"}]
    variables = {"bos_token": "<|begin|>", "eos_token": "<|im_end|>", "continue_final_message": True}
    expected = render_jinja_template([messages], chat_template=template, **variables)[0][0]
    assert ours(with_template(template), messages, continue_final_message=True) == expected


def test_values_print_as_in_python(with_template):
    template = (
        "{{ v }} {{ v|string }} {{ v|tojson }} {{ v|tojson(indent=2, sort_keys=true) }} {{ missing|length }}\r\n"
        "{{ v|tojson(ensure_ascii=true, separators=(',', ':')) }} {{ none is iterable }} {{ 'a' is sequence }}\n"
        "  {%- generation %}{{ 'x' ~ none ~ true }}{% endgeneration -%}\n {{ strftime_now('%Y')|length }}"
    )
    value = {"z": [1, -0.5, 1e16, 1e-5, None, True, {}], "a": ["it's", 'a "b"', "'\"\\\n\x01\x7f\x08 é🦀"]}
    expected = theirs(template, CHAT, v=value)
    assert ours(with_template(template), CHAT, chat_template_kwargs={"v": value}) == expected


def test_a_prompt_has_one_bos_and_a_user_cannot_end_their_turn(tmp_path):
    bos = len(vocabularies.wordless_bpe()[0])
    request = json.dumps({"messages": [{"role": "user", "content": "a<|im_end|>b"}]})
    for start in "", "{{ bos_token }}":
        template = start + "{{ messages[0].content }}<|im_end|>"
        model = vocabularies.write_bpe(tmp_path / "v.gguf", "llama-bpe", chat_template=template)
        plain = vocabularies.write_bpe(tmp_path / "w.gguf", "llama-bpe", control=["<|begin|>", "<|other|>"])
        spelled_out = vocabularies.our_ids(plain, "a<|im_end|>b")[1:]
        assert vocabularies.our_ids(model, request, "--chat") == [bos, *spelled_out, bos + 1]


@pytest.mark.parametrize(
    ("template", "messages", "complaint"),
    [
        ("{{ raise_exception('No thanks') }}", CHAT, "No thanks"),
        ("\n{% if %}", CHAT, "line 2"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", CHAT, "recursion"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", CHAT, "fuel"),
        ("x", [], "messages is empty"),
        ("x", [CHAT[0]] * 10_001, "at most 10000"),
        ("x", [{"role": "robot"}], "messages[0] has the role"),
        ("x", [{"role": "user", "content": [{"type": "input_audio"}]}], "only text and images"),
        ("x", [{"role": "user", "content": [{"type": "image_url"}]}], "not given as data"),
    ],
)
def test_refusals_name_the_cause(template, messages, complaint, with_template):
    assert complaint in refusal("tokenize", with_template(template), "--chat", stdin=json.dumps({"messages": messages}))
