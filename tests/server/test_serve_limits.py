"""Requests, clients and files that must not stop the server or its other clients."""

import contextlib
import json
import os
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import costly_requests
import fuzz_server
from costly_requests import ENDLESS
from support import awkward_files, shaped_model
from support.server import PATIENCE, serve, wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="memory is measured and limited as on Linux")


@pytest.fixture(scope="module")
def capped(tiny):
    with serve(tiny(), "--ctx", 2048, address_space=costly_requests.ADDRESS_SPACE) as server:
        yield server


@linux_only
@pytest.mark.parametrize("name", costly_requests.CASES)
def test_a_costly_request_is_served_or_refused_in_little_memory(capped, name):
    case = costly_requests.CASES[name]
    with costly_requests.other_stream(capped) as times, costly_requests.memory_growth(capped) as growth:
        response = capped.fetch(case.path, case.body() | {"enable_thinking": False})
        assert (response.status, case.words in response.text) == (case.status, True), response.text[:500]
        assert growth() < 100e6
        tokens = len(times)
        wait_until(lambda: len(times) > tokens)


@linux_only
def test_many_large_bodies_at_once_are_refused(capped):
    body = json.dumps(costly_requests.messages(9000, "word " * 300)).encode()
    with ThreadPoolExecutor(32) as pool, costly_requests.memory_growth(capped) as growth:
        statuses = set(pool.map(lambda _: capped.fetch("/v1/chat/completions", body).status, range(32)))
        assert statuses <= {400, 429}
        assert growth() < 500e6


def test_fuzzed_bodies(tiny):
    with serve(tiny(), "--ctx", fuzz_server.CONTEXT) as server:
        statuses = [fuzz_server.check(server, seed) for seed in range(400)]
    assert min(statuses.count(200), statuses.count(400)) > 80


def unread_stream(server):
    """A client with a small receive buffer, which has asked for an endless stream of large chunks."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", server.port))
    body = json.dumps(ENDLESS | {"logprobs": 20, "n": 4}).encode()
    client.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )
    return client


def test_a_stream_that_is_not_read_pauses_and_times_out(tiny):
    with serve(tiny(), "--timeout", 3, "--parallel", 4, "--queue", 1) as server, unread_stream(server):
        server.wait_for("free_places", 1)
        # Its four sequences fill the batch, until they pause.
        assert server.complete("a", max_tokens=3, extra_body={"ignore_eos": True}).usage.completion_tokens == 3
        server.client.close()
        server.wait_for("free_places", 5)
        assert server.metric("generated_tokens_total") < 20_000


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"", b""),
        (b"POST /v1/completions HTTP/1.1\r\nHost: loc", b""),
        (b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{", b"HTTP/1.1 408"),
        (b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n", b"HTTP/1.1 200"),
    ],
    ids=["silent", "half a header", "half a body", "idle after a response"],
)
def test_slow_and_idle_clients_are_disconnected(tiny, sent, answer):
    with (
        serve(tiny(), "--timeout", 1) as server,
        socket.create_connection(("127.0.0.1", server.port), PATIENCE) as client,
    ):
        client.sendall(sent)
        with client.makefile("rb") as received:
            assert received.read()[:12] == answer


def test_embeddings_take_turns_with_streams_and_stop_when_their_client_leaves(tiny):
    texts = {"model": "qwen35", "input": [[5] * 2000] * 2000, "add_special_tokens": False}
    with serve(tiny(), tiny("qwen35"), "--cached-prompts", 0, "--body-limit", "200MB") as server:
        with costly_requests.other_stream(server) as times:
            with contextlib.closing(server.send("/v1/embeddings", texts)):
                wait_until(lambda: server.metric("cache_states") > 0)
                tokens = len(times)
                wait_until(lambda: len(times) > tokens + 20)
            server.wait_for("cache_states", 0)
        assert server.metric("embedding_tokens_total") == 0


def test_only_local_names_are_answered_without_a_key(tiny):
    with serve(tiny(), "--allow-host", "proxy.test") as server:
        for headers, status in [
            ({"Host": "foreign.example"}, 403),
            ({"Host": "localhost.foreign.example:8000"}, 403),
            ({"Host": "foreign.example", "Origin": "null"}, 403),
            ({"Origin": "null"}, 403),
            ({"Host": "Proxy.test:443"}, 200),
            ({"Host": "[::1]:8000"}, 200),
            ({"Host": "app.localhost"}, 200),
        ]:
            for path in "/v1/models", "/api/tags", "/metrics":
                assert server.fetch(path, None, headers).status == status, (path, headers)
    with serve(tiny(), "--api-key", "sesame", key="sesame") as server:
        assert server.fetch("/v1/models", None, {"Host": "foreign.example", "x-api-key": "sesame"}).status == 200
        for path in "/v1/messages", "/v1/messages/count_tokens", "/api/chat", "/api/pull", "/tokenize", "/detokenize":
            assert server.fetch(path, {}).status == 401, path


def test_nan_is_an_error_on_every_route(tiny, tmp_path):
    def spoil(tensors):
        tensors["output_norm.weight"][0][3] = np.nan

    awkward_files.rewrite(tiny(), tmp_path / "nan.gguf", edit=spoil)
    hello = {"messages": costly_requests.HELLO, "max_tokens": 1}
    with serve(tmp_path / "nan.gguf") as server:
        for path, body in [
            ("/v1/embeddings", {"input": "a"}),
            ("/v1/completions", {"prompt": "abc", "echo": True, "logprobs": 1, "max_tokens": 0}),
            ("/v1/chat/completions", hello),
            ("/v1/messages", hello),
            ("/api/embed", {"input": "a"}),
        ]:
            response = server.fetch(path, body)
            assert (response.status, "damaged" in response.text) == (500, True), (path, response.text)
        with pytest.raises(openai.APIError, match="damaged"):
            list(server.chat("Hi", stream=True))


def test_a_truncated_file_stops_only_its_own_model(tiny, tmp_path):
    path = shutil.copy(tiny("qwen35"), tmp_path / "victim.gguf")
    with serve(tiny(), path, logs=True) as server, costly_requests.other_stream(server) as times:
        expected = server.complete("a", model="victim").choices
        chunks = server.chat("a", model="victim", stream=True, extra_body={"ignore_eos": True})
        next(chunk for chunk in chunks if not chunk.choices[0].delta.role)
        os.truncate(path, 4096)
        with pytest.raises(openai.APIError, match=r"victim has stopped: .*victim\.gguf"):
            list(chunks)
        with pytest.raises(openai.InternalServerError, match="cannot load victim"):
            server.complete("a", model="victim")
        tokens = len(times)
        wait_until(lambda: len(times) > tokens)
        shutil.copy(tiny("qwen35"), path)
        assert server.complete("a", model="victim").choices == expected
    assert any("victim has stopped" in line for line in server.log)


@linux_only
def test_under_a_memory_cap_saved_prompts_are_evicted(tmp_path, monkeypatch):
    """A page of each model's KV cache takes 8 MiB. All the prompts would take twice the cap, which the flags allow."""
    monkeypatch.setitem(shaped_model.SHAPES, "wide", shaped_model.Shape("llama", 32, 8, 32, 32, 256, 32, 1024))
    for name in "one", "two":
        shaped_model.write("wide", str(tmp_path / f"{name}.gguf"), "Q8_0", 0)
    with serve(tmp_path / "one.gguf", tmp_path / "two.gguf", "--cached-prompts", 1000, address_space=10**9) as server:
        for model in "one", "two":
            for token in range(125):
                assert server.complete([token, token], model=model, max_tokens=1).usage.completion_tokens == 1
        assert 10 < server.metric("cached_prompts") < 100
