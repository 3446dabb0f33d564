#!/usr/bin/env python3
"""Send `packwise serve` requests that are costly to check, while it streams to another client and has 3 GB in all.

For each, print the status, the time to the answer, the growth of the server's peak memory and the longest gap in the
other stream. Linux only.
"""

import argparse
import contextlib
import functools
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import local_server
from local_server import LocalServer

Json = dict[str, Any]
ADDRESS_SPACE = 3_000_000_000
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True, "stream": True, "logprobs": 0}


@dataclass
class Case:
    body: Callable[[], Json]
    status: int
    words: str = ""
    """What the refusal says."""
    path: str = "/v1/chat/completions"


def chain(length: int) -> Json:
    """Definitions of which each is an array of the next."""
    arrays = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": arrays | {f"d{length}": {"type": "integer"}}}


def record(properties: int, required: bool = True, prefix: str = "p") -> Json:
    names = [f"{prefix}{i}" for i in range(properties)]
    return {"type": "object", "properties": dict.fromkeys(names, {"type": "integer"}), "required": names * required}


def doubling(times: int) -> Json:
    """An intersection of unions, which expands to 2 to the power of `times` alternatives."""
    return {"allOf": [{"anyOf": [record(1, prefix=f"a{i}"), record(1, prefix=f"b{i}")]} for i in range(times)]}


def chat(**fields: object) -> Json:
    return {"messages": HELLO, "max_tokens": 2} | fields


def with_schema(schema: Json) -> Callable[[], Json]:
    return lambda: chat(response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})


def with_tools(count: int, schema: Json, choice: str) -> Callable[[], Json]:
    tools = [{"type": "function", "function": {"name": f"f{i}", "parameters": schema}} for i in range(count)]
    return lambda: chat(tools=tools, tool_choice=choice)


def messages(count: int, content: str) -> Json:
    return chat(messages=[{"role": "user", "content": content}] * count)


TOO_LONG = "maximum context length"
CASES = {
    "a chain of 300 $defs": Case(with_schema(chain(300)), 400, "nested more than 256 deep"),
    "a chain of 120 $defs": Case(with_schema(chain(120)), 200),
    "10,000 properties": Case(with_schema(record(10_000)), 400, "longer than 262144 bytes"),
    "5,000 properties": Case(with_schema(record(5000)), 400, "more than 1000 properties"),
    "1,000 properties": Case(with_schema(record(1000)), 200),
    "500 optional properties": Case(with_schema(record(500, required=False)), 400, "more than 200 optional"),
    "200 optional properties": Case(with_schema(record(200, required=False)), 200),
    "a $ref to itself": Case(with_schema({"$ref": "#"}), 400, "leads back to itself"),
    "an intersection of 30 unions": Case(with_schema(doubling(30)), 400, "intersections are expanded"),
    "an intersection of 8 unions": Case(with_schema(doubling(8)), 200),
    "9,000 enum values": Case(with_schema({"enum": [f"value {i * i}" for i in range(9000)]}), 200),
    "an array of a billion items": Case(with_schema({"type": "array", "minItems": 10**9}), 200),
    "a string of a billion letters": Case(with_schema({"type": "string", "minLength": 10**9}), 200),
    "a pattern with a huge automaton": Case(with_schema({"type": "string", "pattern": "^(.*a.{40}){9}$"}), 200),
    "2,000 tools": Case(with_tools(2000, record(1), "auto"), 400, "the limit is 1024"),
    "20 tools of 1,000 properties": Case(with_tools(20, record(1000), "required"), 400, TOO_LONG),
    "a grammar of nested repetitions": Case(lambda: chat(grammar='root ::= (("a"{2000}){2000}){2000}'), 200),
    "a grammar nested 10,000 deep": Case(lambda: chat(grammar="root ::= " + "(" * 10_000), 400, "nested more than"),
    "1,500 prompts of 10 kB, n: 128": Case(
        lambda: {"prompt": ["word " * 2000] * 1500, "n": 128}, 400, "192000 sequences", "/v1/completions"
    ),
    "400,000 messages": Case(lambda: messages(400_000, "a"), 413, "too many JSON values"),
    "20,000 messages": Case(lambda: messages(20_000, "a"), 400, "the limit is 10000"),
    "10,000 messages of 1 kB": Case(lambda: messages(10_000, "word " * 200), 400, TOO_LONG),
    "a message of 15 MB": Case(lambda: messages(1, "a" * 15_000_000), 400, TOO_LONG),
    "the same, for Ollama to truncate": Case(lambda: messages(1, "a" * 15_000_000), 400, TOO_LONG, "/api/chat"),
    "the same, to count": Case(
        lambda: messages(1, "a b" * 5_000_000), 400, "prompt is too long", "/v1/messages/count_tokens"
    ),
    "5 million token ids": Case(lambda: {"prompt": [1] * 5_000_000}, 413, "too many JSON values", "/v1/completions"),
    "a body of 30 MB": Case(lambda: messages(1, "a" * 30_000_000), 413, "--body-limit"),
}


@contextlib.contextmanager
def other_stream(server: LocalServer) -> Iterator[list[float]]:
    """Keeps a stream going, and gives the times at which its tokens have arrived."""
    times: list[float] = []
    has_begun, must_stop = threading.Event(), threading.Event()

    def read() -> None:
        while not must_stop.is_set():
            with contextlib.closing(server.send("/v1/completions", ENDLESS)) as connection:
                response = connection.getresponse()
                while not must_stop.is_set() and (line := response.readline()):
                    if line.startswith(b"data:"):
                        times.append(time.perf_counter())
                        has_begun.set()
                response.close()

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    assert has_begun.wait(local_server.PATIENCE)
    try:
        yield times
    finally:
        must_stop.set()
        reader.join()


@contextlib.contextmanager
def memory_growth(server: LocalServer) -> Iterator[Callable[[], int]]:
    """Gives a function that returns how far the server's resident memory has risen, at its peak, since entry."""
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    before = server.memory("VmRSS")
    yield lambda: server.memory("VmHWM") - before


def measure(server: LocalServer, name: str, work: Callable[[], object]) -> None:
    with other_stream(server) as times, memory_growth(server) as growth:
        start = time.perf_counter()
        outcome = work()
        seconds = time.perf_counter() - start
        # Work that goes on after its client has left would show here.
        time.sleep(1)
        gap = max(later - earlier for earlier, later in itertools.pairwise([*times, time.perf_counter()]))
        print(f"{name:45} {outcome!s:8} {seconds:6.2f} s {growth() / 1e6:6.0f} MB   gap {gap:.2f} s", flush=True)


def status(server: LocalServer, path: str, body: bytes) -> int:
    return server.fetch(path, body).status


def leave(server: LocalServer, path: str, body: Json, clients: int, seconds: float) -> str:
    """Several clients send the request, read nothing, and leave."""
    connections = [server.send(path, body) for _ in range(clients)]
    time.sleep(seconds)
    for connection in connections:
        connection.close()
    return "left"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--binary", default="target/release/packwise")
    parser.add_argument("--only", default="", help="the requests whose names contain this")
    args = parser.parse_args()
    texts = {"input": [f"{i} " + "word " * 2000 for i in range(8)]}
    abandoned = {
        "four large schemas, abandoned": ("/v1/chat/completions", with_schema(record(1000))(), 4, 0.05),
        "8 embeddings of 2,000 tokens, abandoned": ("/v1/embeddings", texts, 1, 0.5),
    }
    with local_server.start(args.binary, [args.model, "--quiet"], ADDRESS_SPACE) as server:
        # The first grammar builds a trie of the vocabulary.
        server.fetch("/v1/chat/completions", with_schema({})())
        for name, case in CASES.items():
            if args.only in name:
                measure(server, name, functools.partial(status, server, case.path, json.dumps(case.body()).encode()))
        for name, arguments in abandoned.items():
            if args.only in name:
                measure(server, name, functools.partial(leave, server, *arguments))


if __name__ == "__main__":
    main()
