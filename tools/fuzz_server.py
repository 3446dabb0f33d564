#!/usr/bin/env python3
"""Fuzz the request bodies of `packwise serve`: send valid requests to every route with parts of them changed.

Each must be served, or refused with a status below 500 in its API's own form. A failure prints its seed and request.
"""

import argparse
import collections
import copy
import json
import random
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import local_server
from local_server import LocalServer

CONTEXT = 2048
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "maxLength": 3, "pattern": "^[a-c]+$"},
        "b": {"type": "array", "items": {"$ref": "#/$defs/n"}, "minItems": 1},
        "c": {"anyOf": [{"enum": ["x", 1]}, {"allOf": [{"type": "number", "multipleOf": 2}]}]},
    },
    "required": ["a"],
    "additionalProperties": False,
    "$defs": {"n": {"type": "integer", "minimum": 0, "maximum": 9}},
}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "repeat_penalty": 1.1, "stop": ["z"]}
USER = {"role": "user", "content": "Hi"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "b"}'}}
MESSAGES = [
    {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
    USER,
    {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "7"},
]
BLOCKS = [
    USER,
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "packwise:SG0u"},
            {"type": "tool_use", "id": "1", "name": "f", "input": {"a": "b"}},
        ],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "7", "is_error": False}]},
]
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": BLOCKS,
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 1},
}
ITEMS = [
    USER,
    {"type": "reasoning", "summary": [{"text": "Hm."}]},
    {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "7"},
]
RESPONSES_TOOLS = [
    {"type": "namespace", "name": "n", "description": "d", "tools": [{"type": "function", **FUNCTION}]},
    {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}},
]
GRAMMAR = 'root ::= ("a" | [b-d^]){1,3} rest? # comment\nrest ::= "\\u00e9" . root'
REQUESTS: list[tuple[str, dict[str, Any]]] = [
    ("/v1/chat/completions", SAMPLING | {"messages": MESSAGES, "tools": TOOLS, "tool_choice": "required", "n": 2}),
    ("/v1/chat/completions", {"messages": MESSAGES, "tools": TOOLS, "logprobs": True, "top_logprobs": 2}),
    ("/v1/chat/completions", {"messages": [USER], "response_format": {"type": "json_schema", "schema": SCHEMA}}),
    ("/v1/chat/completions", {"messages": [USER], "grammar": GRAMMAR, "thinking_budget_tokens": 0}),
    ("/v1/chat/completions", {"messages": [USER, USER | {"role": "assistant"}], "continue_final_message": True}),
    ("/v1/completions", SAMPLING | {"prompt": ["Hi", [1, 2]], "echo": True, "logprobs": 1, "logit_bias": {"1": 2}}),
    ("/v1/completions", {"prompt": "Hi", "json_schema": SCHEMA}),
    ("/v1/responses", {"input": ITEMS, "tools": RESPONSES_TOOLS, "tool_choice": "required", "truncation": "auto"}),
    ("/v1/responses", {"input": "Hi", "instructions": "Be brief.", "reasoning": {"effort": "low"}}),
    ("/v1/embeddings", {"input": ["Hi", "there"], "dimensions": 4, "encoding_format": "base64"}),
    ("/v1/embeddings", {"input": [[5, 6]], "add_special_tokens": False, "truncate_prompt_tokens": 1}),
    ("/v1/messages", ANTHROPIC | {"stop_sequences": ["z"]}),
    ("/v1/messages/count_tokens", ANTHROPIC),
    ("/api/chat", {"messages": MESSAGES, "tools": TOOLS, "think": True, "keep_alive": "5m"}),
    ("/api/generate", {"prompt": "Hi", "system": "Be brief.", "format": SCHEMA, "raw": False}),
    ("/api/embed", {"input": ["Hi"], "truncate": True}),
    ("/api/show", {"model": ""}),
    ("/tokenize", {"content": "Hi", "with_pieces": True, "add_special": True}),
    ("/detokenize", {"tokens": [1, 2, 300]}),
]
ODD_NUMBERS = [0, 1, -1, 0.5, 1e-45, 1e39, -1e308, 2**31, 2**32, 2**63, 2**64, -(2**63), 10**40]
ODD_TEXTS = ["", " ", "\0", "é🦀", "\ud800", "#", "#/$defs/n", "{{ x }}", "<|im_end|>", '"\\\n', "(", "a" * 3000]
ODD_SHAPES: list[Any] = [None, True, False, [], [[]], [None], {}, {"type": None}, {"$ref": "#"}]
ODD_VALUES = [*ODD_SHAPES, *ODD_NUMBERS, *ODD_TEXTS]


def places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each object or list in a value, with each of its keys or indices."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def change_text(text: str, rng: random.Random) -> str:
    start = rng.randint(0, len(text))
    return text[:start] + rng.choice([*ODD_TEXTS, text]) + text[rng.randint(start, len(text)) :]


def mutate(body: dict[str, Any], rng: random.Random) -> None:
    parent, key = rng.choice(list(places(body)) or [(body, "model")])
    donor, donor_key = rng.choice(list(places(rng.choice(REQUESTS)[1])))
    match rng.choice(["odd", "odd", "same type", "same type", "delete", "borrow", "add"]), parent[key]:
        case "same type", str(text):
            parent[key] = change_text(text, rng)
        case "same type", int() | float():
            parent[key] = rng.choice(ODD_NUMBERS)
        case "delete", _ if len(parent) > 1:
            del parent[key]
        case "borrow", _:
            parent[key] = copy.deepcopy(donor[donor_key])
        case "add", dict(fields):
            fields[str(donor_key)] = copy.deepcopy(donor[donor_key])
        case _:
            parent[key] = copy.deepcopy(rng.choice(ODD_VALUES))


def request(seed: int) -> tuple[str, bytes]:
    rng = random.Random(seed)
    path, valid = rng.choice(REQUESTS)
    body = json.loads(json.dumps(valid))
    body |= {"stream": rng.random() < 0.5, "options": SAMPLING | {"stop": ["z"], "num_ctx": CONTEXT}}
    for _ in range(rng.randint(1, 3)):
        mutate(body, rng)
    # These stay, or a request would generate to the end of the context.
    body["max_tokens"] = rng.randint(0, 8)
    body["options"] = (body["options"] if isinstance(body.get("options"), dict) else {}) | {"num_predict": 8}
    data = bytearray(json.dumps(body).encode())
    if rng.random() < 0.05:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return path, bytes(data)


def check(server: LocalServer, seed: int) -> int:
    """Send the request for this seed, and return the status."""
    path, body = request(seed)
    response = server.fetch(path, body)
    failure = f"seed {seed}: {path} {body[:3000]!r} gave {response.status} {response.text[-1000:]}"
    assert response.status in {200, 400, 404}, failure
    lines = [line.removeprefix("data: ") for line in response.text.split("\n")]
    values = [json.loads(line) for line in lines if line.startswith("{")]
    assert values, failure
    if response.status == 200:
        # A stream may still refuse a grammar, but never for a fault of the server's.
        assert not re.search('"(server|api)_error"', response.text), failure
    else:
        error = values[0]["error"]
        assert isinstance(error if path.startswith("/api/") else error["message"], str), failure
    return response.status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a tiny one with a chat template, such as shaped_model.py's tiny-llama")
    parser.add_argument("--binary", default="target/release/packwise")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0, help="the first")
    args = parser.parse_args()
    statuses: collections.Counter[int] = collections.Counter()
    flags = [args.model, "--quiet", "--threads", 1, "--ctx", CONTEXT]
    with local_server.start(args.binary, flags) as server, ThreadPoolExecutor(4) as pool:
        deadline = time.monotonic() + args.seconds
        while time.monotonic() < deadline:
            first = args.seed + statuses.total()
            statuses.update(pool.map(lambda seed: check(server, seed), range(first, first + 100)))
        print(f"{statuses.total()} requests, by status {dict(statuses)}; peak {server.memory('VmHWM') / 1e6:.0f} MB")
    assert server.log == [], "".join(server.log)


if __name__ == "__main__":
    main()
