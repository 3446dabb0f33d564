"""Which models stay loaded: `--memory`, `--idle-unload`, Ollama's `keep_alive`, and `packwise ps`."""

import concurrent.futures
import contextlib
import datetime
import json
import shutil
import socket
import sys

import openai
import pytest

from support import shaped_model
from support.binary import packwise, refusal
from support.server import serve, wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
MIB = 1 << 20
TOKEN_BYTES = 256 << 10
ENDLESS = {"prompt": "a", "stream": True, "max_tokens": 10**6, "ignore_eos": True}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Three files of 9 MB, whose KV caches take TOKEN_BYTES for each token."""
    paths = [tmp_path_factory.mktemp("wide") / f"{name}.gguf" for name in "abc"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(shaped_model.SHAPES, "wide", shaped_model.Shape("llama", 32, 8, 32, 32, 256, 32, 1024))
        shaped_model.write("wide", str(paths[0]), "Q8_0", 0)
    for path in paths[1:]:
        shutil.copy(paths[0], path)
    return paths


def loaded(server):
    return {model.model: model for model in server.ollama().ps().models}


def use(server, model, tokens=2, first=3):
    return server.complete([first] * tokens, model=model, max_tokens=1).choices[0].text


def ps(server, *flags, **options):
    lines = packwise("ps", "--port", server.port, *flags, **options).stdout.splitlines()
    return [[cell.strip() for cell in line.split("  ") if cell] for line in lines]


@contextlib.contextmanager
def kept_busy(server, model):
    connection = server.send("/v1/completions", ENDLESS | {"model": model})
    with contextlib.closing(connection), contextlib.closing(connection.getresponse()) as response:
        assert response.readline().startswith((b"data:", b":"))
        yield


def test_the_least_recently_used_model_makes_room(wide):
    size = wide[0].stat().st_size
    bound = 2 * size + 64 * TOKEN_BYTES
    with serve(*wide, "--ctx", 32, "--memory", bound) as server:
        expected = use(server, "a")
        for model, stay in ("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc"), ("a", "ab"):
            assert use(server, model) == expected
            models = loaded(server)
            assert "".join(models) == stay
            assert 2 * size < sum(model.size for model in models.values()) <= bound


def test_an_idle_model_gives_way_when_a_kv_cache_grows(wide):
    size = wide[0].stat().st_size
    with serve(*wide[:2], "--ctx", 128, "--memory", size + 128 * TOKEN_BYTES) as server:
        use(server, "b")
        use(server, "a", 20)
        assert list(loaded(server)) == ["a", "b"]
        use(server, "a", 127)
        assert {name: model.size for name, model in loaded(server).items()} == {"a": size + 128 * TOKEN_BYTES}


@linux_only
def test_many_clients_of_three_models_stay_within_the_bound(wide):
    """Without the bound, the saved prompts would take 300 MB. The margin is for activations and the program itself."""
    bound = 2 * wide[0].stat().st_size + 128 * TOKEN_BYTES
    with serve(*wide, "--ctx", 64, "--memory", bound) as server:
        before = server.memory("VmRSS")

        def ask(number):
            return server.complete([3 + number // 3] * 30, model="abc"[number % 3], max_tokens=4).choices[0].text

        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            texts = list(pool.map(ask, range(18)))
        assert texts[0::3] == texts[1::3] == texts[2::3]
        assert server.memory("VmHWM") - before < bound + 40 * MIB


def test_a_request_waits_for_a_busy_model_within_the_queue(tiny):
    """The bound holds either model with a long context, and never both."""
    flags = ["--memory", "100MB", "--ctx", 10**6, "--parallel", 1, "--queue", 2]
    with serve(tiny(), tiny("qwen35"), *flags, logs=True) as server, concurrent.futures.ThreadPoolExecutor() as pool:
        with kept_busy(server, "llama"):
            with contextlib.closing(server.send("/v1/completions", {"model": "qwen35", "prompt": "a"})):
                server.wait_for("free_places", 1)
            server.wait_for("free_places", 2)
            waiting = []
            # The second could run at once, but then the first might wait for ever.
            for model, free in ("qwen35", 1), ("llama", 0):
                waiting.append(pool.submit(use, server, model))
                server.wait_for("free_places", free)
            with pytest.raises(openai.RateLimitError):
                use(server, "qwen35")
            assert not any(request.done() for request in waiting)
            assert ps(server)[1][4] == "busy with 1 request"
        assert all(isinstance(request.result(), str) for request in waiting)
    assert any("--memory leaves qwen35 a context of" in line for line in server.log)


def test_a_model_that_can_never_fit_is_refused_with_the_numbers(wide, tiny):
    weights = f"its weights take {wide[0].stat().st_size / 1e6:.2f} MB"
    assert f"{weights}, and --memory is 8.00 MB" in refusal("serve", wide[0], "--port", 0, "--memory", "8MB")
    with serve(tiny(), wide[0], "--ctx", 512, "--memory", "20MB") as server:
        with pytest.raises(openai.BadRequestError) as refused:
            use(server, "a")
        assert refused.value.code == "model_too_large"
        assert f"{weights} and a KV cache of 512 tokens 134.22 MB, and --memory is 20.00 MB" in refused.value.message
        assert list(loaded(server)) == ["llama"]


def test_projectors_and_draft_models_count(wide, tmp_path):
    model, projector = tmp_path / "m.gguf", tmp_path / "mmproj-m.gguf"
    shutil.copy(wide[0], model)
    shutil.copy(wide[0], projector)
    both = model.stat().st_size + projector.stat().st_size
    assert f"{both / 1e6:.2f} MB" in refusal("serve", model, "--port", 0, "--memory", both)
    with serve(model, "--ctx", 64, "--memory", "1GB") as server:
        assert loaded(server)["m"].size == both

    size, flags = wide[0].stat().st_size, ["--speculate", wide[1], "--ctx", 64]
    assert f"{2 * size / 1e6:.2f} MB" in refusal("serve", wide[0], *flags, "--port", 0, "--memory", 2 * size)
    with serve(wide[0], *flags, "--memory", "1GB") as server:
        use(server, "a")
        assert loaded(server)["a"].size == 2 * size + (32 + 64 // 2) * TOKEN_BYTES


@linux_only
def test_unloading_returns_the_memory(tmp_path, monkeypatch):
    """Two models take turns, so their KV cache pages, which are small, lie mixed on the heap."""
    monkeypatch.setitem(shaped_model.SHAPES, "narrow", shaped_model.Shape("llama", 32, 1, 3, 3, 256, 32, 200_000))
    shaped_model.write("narrow", str(path := tmp_path / "a.gguf"), "Q8_0", 0)
    with serve(path, shutil.copy(path, tmp_path / "b.gguf")) as server:
        for first in range(3, 33):
            for model in "ab":
                use(server, model, 256, first)
        cache, weights = server.metric("cache_bytes") / 2, path.stat().st_size
        heap, mapped = server.memory("RssAnon"), server.memory("RssFile") + server.memory("RssShmem")
        assert cache > 20 * MIB
        server.ollama().generate("a", keep_alive=0)
        wait_until(lambda: server.memory("RssAnon") < heap - 0.9 * cache)
        assert server.memory("RssFile") + server.memory("RssShmem") < mapped - weights // 2


def test_idle_unload_and_keep_alive(tiny):
    with serve(tiny(), "--idle-unload", "50ms") as server:
        client = server.ollama()
        wait_until(lambda: not loaded(server))
        with kept_busy(server, "llama"):
            assert client.generate("llama", keep_alive=0).done_reason == "unload"
            assert list(loaded(server)) == ["llama"]
        wait_until(lambda: not loaded(server))
        client.generate("llama", keep_alive=-1)
        assert ps(server)[1][4] == "idle"

    with serve(tiny(), "--idle-unload", 7200) as server:
        client = server.ollama()
        client.generate("llama", "a", options={"num_predict": 1}, keep_alive=0)
        assert not loaded(server)
        # What a request asked for has ended with the unloading.
        use(server, "llama")
        left = loaded(server)["llama"].expires_at - datetime.datetime.now(datetime.UTC)
        assert datetime.timedelta(hours=1.9) < left <= datetime.timedelta(hours=2)
        assert ps(server)[1][4] == "idle, unloads in 2 hours"
    assert "such as 90s" in packwise("serve", tiny(), "--idle-unload", "soon", code=2).stderr


def test_ps(tiny, tmp_path):
    odd = shutil.copy(tiny(), tmp_path / "red\x1b[31m.gguf")
    with serve(odd, tiny("qwen35"), "--ctx", 300, "--api-key", "secret", key="secret") as server:
        size = f"{odd.stat().st_size / 1e6:.2f} MB"
        header, (name, *cells) = ps(server, env={"PACKWISE_API_KEY": "secret", "HTTP_PROXY": "nonsense://"})
        assert header == ["NAME", "MEMORY", "CONTEXT", "DEVICE", "STATE"]
        assert (name.startswith("red"), name.isprintable(), cells) == (True, True, [size, "300", "CPU", "idle"])
        listed = json.loads(packwise("ps", "--port", server.port, "--api-key", "secret", "--json").stdout)
        assert [(model["name"], model["requests"]) for model in listed] == [(odd.stem, 0)]
        assert "needs its key" in refusal("ps", "--port", server.port)
        assert "another key" in refusal("ps", "--port", server.port, "--api-key", "wrong")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        port = silent.getsockname()[1]
        assert f"no server answers at 127.0.0.1:{port}; start one" in refusal("ps", "--port", port)
