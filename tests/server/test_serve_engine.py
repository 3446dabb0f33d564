"""Batching, prefix reuse, memory limits and the server's life cycle, on tiny models with random weights."""

import collections
import contextlib
import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from support import refusal
from support.server import PATIENCE, serve

REPLY_HEADER = 20
"""The tokens after the last message, in a vocabulary that has about one for each character."""
ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}


def answer(server, messages, max_tokens=12):
    """The reply, its tokens with their exact log probabilities, and the usage."""
    completion = server.chat(messages, max_tokens=max_tokens, logprobs=True, extra_body={"ignore_eos": True})
    choice = completion.choices[0]
    return choice.message, [(score.bytes, score.logprob) for score in choice.logprobs.content], completion.usage


def prose(seed, words):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefgh", k=3)) for _ in range(words))


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_tokens_are_the_same_alone_batched_and_cached(tiny, name):
    system = {"role": "system", "content": prose(0, 40)}
    chats = [[system, {"role": "user", "content": prose(seed, 5 * seed)}] for seed in range(1, 7)]

    def all_at_once(server):
        with ThreadPoolExecutor(len(chats)) as pool:
            return list(pool.map(lambda chat: answer(server, chat, 200), chats))

    with serve(tiny(name), "--cached-prompts", 0) as server:
        alone = [answer(server, chat, 200)[1] for chat in chats]
        assert server.metric("cached_tokens_total") == server.metric("cache_bytes") == 0
    with serve(tiny(name)) as server:
        assert [tokens for _, tokens, _ in all_at_once(server)] == alone
        again = all_at_once(server)
        assert [tokens for _, tokens, _ in again] == alone
        assert all(
            usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens <= REPLY_HEADER for *_, usage in again
        )


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_preemption_changes_nothing(tiny, name):
    # The prompts of one request queue at once, so they are sure to outgrow the memory together.
    request = {"prompt": [[1, 2], [3, 4], [5, 6]], "max_tokens": 200, "temperature": 0, "ignore_eos": True}
    request |= {"echo": True, "logprobs": 0}
    with serve(tiny(name), "--cached-prompts", 1) as server:
        expected = json.loads(server.fetch("/v1/completions", request).text)["choices"]
        too_little_for_two = int(2 * server.metric("cache_bytes")) - 1
    with serve(tiny(name), "--cache-memory", too_little_for_two) as server:
        assert json.loads(server.fetch("/v1/completions", request).text)["choices"] == expected
        assert server.metric("preemptions_total") > 0
        assert server.metric("cache_bytes") <= too_little_for_two


def test_a_recurrent_model_never_reads_its_history_twice(tiny):
    with serve(tiny("qwen35")) as server, serve(tiny("qwen35"), "--cached-prompts", 0) as fresh:

        def check(messages, at_most_new):
            reply, tokens, usage = answer(server, messages)
            assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens <= at_most_new
            assert tokens == answer(fresh, messages)[1]
            return {"role": "assistant", "content": "Yes.", "reasoning_content": reply.reasoning_content}

        messages = [{"role": "system", "content": prose(0, 100)}, {"role": "user", "content": prose(1, 100)}]
        for turn in range(3):
            messages += [check(messages, 51 if turn else 1000), {"role": "user", "content": f"Turn {turn}"}]
        check(messages, 51)
        check(messages, REPLY_HEADER)  # Regenerated.
        check([*messages[:-1], {"role": "user", "content": "Edited"}], 34)
        check([messages[0], {"role": "user", "content": "Another chat"}], 40)

        request = {"messages": [*messages[:-1], {"role": "user", "content": "Cancelled"}], "stream": True} | ENDLESS
        with contextlib.closing(server.send("/v1/chat/completions", request)) as connection:
            response = connection.getresponse()
            while b"reasoning_content" not in response.readline():
                pass
            response.close()
        server.wait_for("running_sequences", 0)
        check(request["messages"], REPLY_HEADER)


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_refuses_and_a_disconnect_frees_it(tiny, stream):
    with serve(tiny(), "--parallel", 1, "--queue", 1, "--cached-prompts", 0) as server:
        connections = [server.send("/v1/completions", ENDLESS | {"stream": stream}) for _ in range(2)]
        server.wait_for("waiting_sequences", 1)
        server.wait_for("free_places", 0)
        with pytest.raises(openai.RateLimitError) as refused:
            server.complete("a")
        assert refused.value.response.headers["Retry-After"] == "1"
        if stream:
            # One of the two is silent while it waits.
            responses = [connection.getresponse() for connection in connections]
            assert b": keep-alive\n" in [response.readline() for response in responses]
            connections += responses
        for connection in connections:
            connection.close()
        server.wait_for("free_places", 2)
        assert server.metric("generated_tokens_total") < ENDLESS["max_tokens"]
        assert server.metric("cache_pages") == 0


def test_sigterm_lets_a_stream_finish(tiny):
    with serve(tiny()) as server:
        usage = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        chunks = server.chat("Hello", max_tokens=600, **usage)
        next(chunks)
        server.process.terminate()
        *_, last = chunks
        assert last.usage.completion_tokens == 600
        assert server.process.wait() == 0


def test_the_key_the_origins_and_the_body_limit(tiny):
    app, hello = "http://localhost:3000", {"prompt": "a", "max_tokens": 1}
    with serve(tiny(), "--api-key", "sesame", "--allow-origin", app, "--body-limit", "1KB", key="sesame") as server:
        for wrong in "", "Bearer sesam", "Bearer sesame2", "Basic sesame":
            assert server.fetch("/v1/completions", hello, {"Authorization": wrong}).status == 401
        assert [server.fetch(path).status for path in ("/metrics", "/v1/models", "/health", "/")] == [
            401,
            401,
            200,
            200,
        ]
        key = {"Authorization": "Bearer sesame"}
        assert server.fetch("/v1/completions", {"prompt": "a" * 1000}, key).status == 413

        asking = {"Origin": app, "Access-Control-Request-Headers": "authorization"}
        assert (
            server.fetch("/v1/completions", None, asking, "OPTIONS").headers["Access-Control-Allow-Headers"]
            == "authorization"
        )
        for origin, allowed in (app, app), ("http://localhost:3001", None):
            response = server.fetch("/v1/completions", hello, key | {"Origin": origin})
            assert response.headers["Access-Control-Allow-Origin"] == allowed

    with serve(tiny()) as server:
        for headers, status in [
            ({"Origin": "http://page.test", "Content-Type": "text/plain"}, 403),
            ({"Origin": "http://page.test:8000", "Host": "page.test:8000"}, 403),
            ({"Origin": "http://localhost:8000", "Host": "localhost:8000"}, 200),
            ({"Origin": "tauri://localhost"}, 200),
            ({"Content-Type": "application/x-www-form-urlencoded"}, 200),
        ]:
            assert server.fetch("/v1/completions", hello, headers).status == status, headers


def test_start_up_refusals(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "see --host and --port" in refusal("serve", tiny(), "--port", taken.getsockname()[1])
    assert "raise --cache-memory" in refusal("serve", tiny(), "--port", 0, "--cache-memory", 100)


def test_soak(tiny):
    """2,000 mixed requests from more clients than there are slots."""
    prompts = [prose(seed, 1 + seed) for seed in range(12)]
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {"type": "boolean"}}}}}
    odd_values = [None, -1, 1e99, "", "é" * 9, [], [[]], [None], {}, {"type": 3}, True]
    refused = set()

    def one(seed):
        rng = random.Random(seed)
        text = rng.choice(prompts)
        messages = [{"role": "user", "content": text}]
        path, body = rng.choice(
            [
                ("chat/completions", {"messages": messages, "n": rng.randint(1, 2), "logprobs": True}),
                ("chat/completions", {"messages": messages, "response_format": {"type": "json_object"}}),
                (
                    "chat/completions",
                    {"messages": messages, "tools": [tool], "tool_choice": rng.choice(["none"] * 30 + ["required"])},
                ),
                ("completions", {"prompt": text, "echo": True, "logprobs": 2, "stop": ["a"]}),
                ("responses", {"input": text, "max_output_tokens": 3}),
                ("embeddings", {"input": [text, "b"]}),
            ]
        )
        body |= {
            "model": rng.choice(["llama", "qwen35"]),
            "max_tokens": rng.randint(0, 4),
            "stream": rng.random() < 0.5,
        }
        fault = rng.choice(["none"] * 5 + ["odd value", "cut body", "disconnect"])
        if fault == "odd value":
            body[rng.choice([key for key in body if not key.startswith("max_")])] = rng.choice(odd_values)
        elif fault == "cut body":
            body = json.dumps(body).encode()[: rng.randrange(20)]
        elif fault == "disconnect":
            with contextlib.closing(server.send(f"/v1/{path}", body | {"max_tokens": 30_000})):
                time.sleep(rng.random() / 100)
            return "disconnected"
        deadline = time.monotonic() + PATIENCE
        while (response := server.fetch(f"/v1/{path}", body)).status == 429 and time.monotonic() < deadline:
            refused.add(seed)
            time.sleep(0.03)
        assert response.status in ({200} if fault == "none" else {200, 400, 404}), response.text
        assert response.status != 200 or '"error":{' not in response.text
        return response.status

    flags = ["--parallel", 4, "--queue", 2, "--cached-prompts", 4, "--cache-memory", "6MB"]
    with serve(tiny(), tiny("qwen35"), *flags) as server, ThreadPoolExecutor(8) as pool:
        outcomes, memory = [], []
        for half in range(1000), range(1000, 2000):
            outcomes += pool.map(one, half)
            server.wait_for("free_places", 6)
            memory.append(psutil.Process(server.process.pid).memory_info().rss)
        print(f"outcomes {collections.Counter(outcomes)}, {len(refused)} refused at first, resident bytes {memory}")
        assert set(outcomes) >= {200, 400, "disconnected"}
        assert refused, "the queue never overflowed"
        assert outcomes.count(200) > 1000
        assert memory[1] - memory[0] < 8e6
        # Four new prompts of one page each push out all that was kept. Anything more has leaked.
        for model in "llama", "qwen35":
            server.complete([[token] for token in range(4)], model=model, max_tokens=1)
        counts = ["cache_pages", "cache_states", "running_sequences", "waiting_sequences"]
        assert [server.metric(name) for name in counts] == [8, 4, 0, 0]
