"""The request fields of llama.cpp and vLLM, which are honoured or refused; /tokenize; the log and the histograms."""

import json
import re

import jsonschema
import pytest

from support.server import serve
from support.vocabularies import our_ids

QUESTION = "What is the capital of France?"
ASK = [{"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module")
def server(smollm2_q8_0, tiny):
    with serve(smollm2_q8_0, tiny()) as running:
        yield running


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= "yes" | "no"', "yes|no"),
        ('root ::= [0-9]{2,3} ("." [^\\x00-y{-\\U0010FFFF])? # A comment\n', r"\d{2,3}(\.z)?"),
        # A lexer that took the longest run of letters would leave none for the last.
        ('root ::= [a-c]{1,4} "a" end\nend ::= "é🦀\\n" |\n  "\\""', '[a-c]{1,4}a(é🦀\n|")'),
        ('root ::= (\n  "(" ")"\n  | "[" item{0,2} "]"\n)\nitem ::= [x\\]-]', r"\(\)|\[[x\]-]{0,2}\]"),
    ],
)
def test_a_gbnf_grammar_is_enforced(server, grammar, pattern):
    request = {"model": "llama", "temperature": 2, "seed": 0, "n": 8, "max_tokens": 50}
    extra = {"grammar": grammar, "enable_thinking": False}
    texts = [choice.message.content for choice in server.chat("Hi", extra_body=extra, **request).choices]
    texts += [choice.text for choice in server.complete("Hi", extra_body=extra, **request).choices]
    assert [text for text in texts if not re.fullmatch(pattern, text)] == []
    assert len(set(texts)) > 1


SCHEMA = {
    "type": "object",
    "properties": {"sure": {"type": "boolean"}},
    "required": ["sure"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "extra", [{"json_schema": SCHEMA}, {"response_format": {"type": "json_object", "schema": SCHEMA}}]
)
def test_a_schema_is_enforced_wherever_llama_cpp_takes_one(server, extra):
    jsonschema.validate(json.loads(server.chat(QUESTION, extra_body=extra).choices[0].message.content), SCHEMA)
    jsonschema.validate(json.loads(server.complete("A", max_tokens=50, extra_body=extra).choices[0].text), SCHEMA)


def test_n_predict_and_continue_final_message(server):
    assert server.chat(QUESTION, extra_body={"n_predict": 2}).usage.completion_tokens == 2
    assert server.chat(QUESTION, extra_body={"n_predict": -1}).choices[0].finish_reason == "stop"
    begun = [*ASK, {"role": "assistant", "content": "The capital of France is"}]
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    assert server.chat(begun, max_tokens=1, extra_body=extra).choices[0].message.content == " Paris"


@pytest.mark.parametrize("budget", [0, 7])
@pytest.mark.parametrize("constraint", [{}, {"json_schema": SCHEMA}], ids=["free", "schema"])
def test_a_thinking_budget_ends_the_thinking(server, budget, constraint):
    """This model would never end it."""
    extra = {"thinking_budget_tokens": budget, "logit_bias": {"1023": -100}} | constraint
    message = server.chat("Hi", model="llama", max_tokens=300, extra_body=extra).choices[0].message
    unlimited = server.chat("Hi", model="llama", max_tokens=budget, extra_body=constraint).choices[0].message
    assert getattr(message, "reasoning_content", "") == getattr(unlimited, "reasoning_content", "")
    assert message.content
    if constraint:
        jsonschema.validate(json.loads(message.content), SCHEMA)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"mirostat": 2}, "mirostat is not supported"),
        ({"typical_p": 0.9}, "typical_p is not supported"),
        ({"dry_multiplier": 0.8}, "dry_multiplier is not supported"),
        ({"min_tokens": 5}, "min_tokens is not supported"),
        ({"stop_token_ids": [5]}, "stop_token_ids is not supported"),
        ({"guided_choice": ["a"]}, "guided_choice is not supported"),
        ({"skip_special_tokens": False}, "skip_special_tokens is not supported"),
        ({"functions": [{"name": "f"}]}, "send tools"),
        ({"continue_final_message": True}, "needs a last message with the role assistant"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "json_schema and grammar both set the format"),
        ({"grammar": 'root ::= "a"\nb ::= ("c"'}, "line 2 of the grammar: expected )"),
        ({"grammar": "root ::= other"}, 'does not define the rule "other"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, words):
    response = server.fetch("/v1/chat/completions", {"messages": ASK} | fields)
    error = json.loads(response.text)["error"]
    assert (response.status, error["param"] in fields, words in error["message"]) == (400, True, True)


def test_fields_that_change_nothing_are_accepted(server):
    neutral = {"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "stop_token_ids": [], "skip_special_tokens": True}
    neutral |= {"grammar": "", "lora": None, "cache_prompt": True, "user": "me"}
    assert server.chat(QUESTION, extra_body=neutral).choices == server.chat(QUESTION).choices


def test_tokenize_and_detokenize(server, smollm2_q8_0):
    def post(path, body):
        return json.loads(server.fetch(path, body).text)

    text = "The crab 🦀 walks.<|im_end|>"
    ids = list(our_ids(smollm2_q8_0, text))
    assert post("/tokenize", {"content": text})["tokens"] == post("/tokenize", {"prompt": text})["tokens"] == ids
    assert post("/detokenize", {"tokens": ids})["content"] == text
    pieces = [token["piece"] for token in post("/tokenize", {"content": text, "with_pieces": True})["tokens"]]
    assert b"".join(piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces) == text.encode()
    assert post("/tokenize", {"messages": ASK})["count"] == server.chat(QUESTION, max_tokens=1).usage.prompt_tokens
    assert "the token id 49152" in post("/detokenize", {"tokens": [49152]})["error"]["message"]


def test_each_request_is_logged_without_its_text_and_timed(tiny):
    with serve(tiny(), logs=True) as server:
        usage = server.chat("A secret", max_tokens=3).usage
        server.fetch("/v1/chat/completions", {"messages": [{"role": "secret"}]})
        server.fetch("/v1/models/%1B[2J?secret")
        for name in "time_to_first_token", "time_per_output_token", "e2e_request_latency":
            assert server.metric(f"{name}_seconds_count") == 1
            assert server.metric(f"{name}_seconds_bucket") >= 1
    _, served, refused, unknown, *_ = server.log
    counts = f"prompt={usage.prompt_tokens} cached=0 generated=3"
    line = rf"127.0.0.1 POST /v1/chat/completions 200 model=llama {counts} first_token=\S+s finish=length time=\S+s\n"
    assert re.fullmatch(line, served)
    assert " 400 model=llama error=invalid_value " in refused
    assert " 404 " in unknown
    assert not re.search("secret|\x1b", "".join(server.log))
