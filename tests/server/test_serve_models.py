"""Which models `packwise serve` offers, and under what names: folders, conversions, and what has been pulled."""

import shutil
import subprocess

import openai
import pytest

from support.binary import BINARY, packwise
from support.hub import MockHub, files_in, gguf_named, pull
from support.ollama_store import add_model
from support.server import serve, write_parrot

TEMPLATE = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock Hub, an empty cache and an empty store of Ollama's."""
    mock = MockHub()
    for name in "HF_TOKEN", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_ASSETS_CACHE", "HF_HUB_OFFLINE":
        monkeypatch.delenv(name, raising=False)
    for name, value in ("HF_ENDPOINT", mock.endpoint), ("HF_HOME", tmp_path / "hf"), ("NO_PROXY", "127.0.0.1"):
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    yield mock
    mock.close()


@pytest.fixture
def checkpoint(wide):
    return files_in(wide / "checkpoint")


def parrot(path, *words, template=TEMPLATE):
    path.parent.mkdir(exist_ok=True)
    write_parrot(path, template, [words])
    return path


def names(server):
    listed = [model.id for model in server.client.models.list()]
    assert listed == [model.model for model in server.ollama().list().models]
    return listed


def says(server, model):
    return server.chat("Hi", model=model).choices[0].message.content


def test_a_folder_serves_each_of_its_models(tmp_path):
    folder = tmp_path / "models"
    for name, word in ("a-Q8_0", "Eight"), ("b-Q4_K_M", "Four"), ("more/a-Q8_0", "Inner"), ("more/c", "Third"):
        parrot(folder / f"{name}.gguf", word)
    (folder / "notes.gguf").write_bytes(gguf_named("no model"))
    (folder / "mmproj-other.gguf").write_bytes(gguf_named("a projector"))
    with serve(folder) as server:
        words = {name: says(server, name) for name in names(server)}
        twins = {str(folder / "a-Q8_0.gguf"): "Eight", str(folder / "more/a-Q8_0.gguf"): "Inner"}
        assert words == {"b-Q4_K_M": "Four", "c": "Third"} | twins
        assert [says(server, name) for name in ("", "models", str(folder))] == ["Four"] * 3
        with pytest.raises(openai.NotFoundError):
            says(server, "a-Q8_0")


def test_a_conversion_is_served_under_its_repositorys_name(hub, checkpoint, tmp_path):
    hub.repositories["someone/Wide"] = checkpoint
    converted, (snapshot,) = pull("someone/Wide"), (tmp_path / "hf").glob("hub/*/snapshots/*")
    for path in converted, snapshot:
        with serve(path) as server:
            assert names(server) == ["Wide"]
            assert server.complete("a", model=path.stem, max_tokens=1).usage.completion_tokens == 1


def test_with_no_model_those_that_were_pulled_are_served(hub, checkpoint, tmp_path):
    assert "none has been pulled" in packwise("serve", code=2).stderr
    hub.repositories = {
        "someone/One-GGUF": {
            "one-Q4_K_M.gguf": parrot(tmp_path / "one.gguf", "One").read_bytes(),
            "mmproj-one.gguf": gguf_named("a projector"),
        },
        "someone/Two-GGUF": {"two-Q8_0.gguf": parrot(tmp_path / "two.gguf", "Two").read_bytes()},
        "someone/Odd-GGUF": {"odd.gguf": gguf_named("no model")},
        "someone/Wide": checkpoint,
    }
    pull("someone/One-GGUF")
    pull("someone/Odd-GGUF")
    converted = pull("someone/Wide")
    converted.unlink()
    hub.requests.clear()
    with serve(logs=True) as server:
        client = server.ollama()
        assert names(server) == ["someone/One-GGUF:Q4_K_M", "someone/Wide"]
        assert client.show("someone/Wide").details.format == "safetensors"
        # The chat page picks models by these.
        assert client.show("someone/Wide").capabilities == ["completion", "tools"]
        assert "vision" in client.show("One-GGUF").capabilities
        assert (client.ps().models, converted.exists()) == ([], False)
        assert says(server, "someone/One-GGUF") == "One"
        assert server.complete("a", model="Wide", max_tokens=1).usage.completion_tokens == 1
        assert (len(client.ps().models), converted.exists(), hub.requests) == (2, True, [])

        pull("someone/Two-GGUF")
        assert says(server, "Two-GGUF") == "Two"
        packwise("rm", "someone/One-GGUF", "--yes")
        assert names(server) == ["someone/Wide", "someone/Two-GGUF:Q8_0"]
        with pytest.raises(openai.InternalServerError, match="cannot load someone/Odd-GGUF"):
            says(server, "Odd-GGUF")

    # Older versions of huggingface_hub keep no listing, which must not be fetched either.
    for listings in (tmp_path / "hf").glob("hub/*/trees"):
        shutil.rmtree(listings)
    hub.requests.clear()
    with serve() as server:
        assert (says(server, "Two-GGUF"), hub.requests) == ("Two", [])


def test_a_model_of_ollamas_keeps_its_system_prompt_and_parameters(hub, tmp_path):
    model = parrot(tmp_path / "model.gguf", "One", " two").read_bytes()
    params = {"stop": [" two"], "num_ctx": 99, "mirostat": 2}
    add_model(tmp_path / "ollama", "mario:latest", model=model, system="You are Mario.", params=params)
    for arguments, context in ([], 99), (["mario", "--ctx", 64], 64):
        with serve(*arguments) as server:
            reply = server.chat("Hi", model="mario")
            assert (names(server), reply.choices[0].message.content) == (["mario:latest"], "One")
            assert reply.usage.prompt_tokens == len("[system]You are Mario.[user]Hi")
            assert server.client.models.retrieve("mario").max_model_len == context


def test_escape_codes_do_not_reach_the_terminal(tmp_path):
    codes = "\x1b]0;title\x07\x9b31m\r\nforged"
    path = parrot(tmp_path / "models" / f"a{codes}.gguf", "One", template=f"{{{{ raise_exception('{codes}') }}}}")
    (tmp_path / "models" / f"b{codes}.gguf").write_bytes(b"GGUF")
    command = [BINARY, "serve", path.parent, "--port", "0", "--memory", "1MB"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        banner = b""
        while b"Chat at" not in banner and (line := process.stderr.readline()):
            banner += line
        process.terminate()
    with serve(path, logs=True) as server:
        assert server.fetch("/api/chat", {"messages": [{"role": "user", "content": "Hi"}]}).status == 400
        path.write_bytes(b"GGUF")
        assert server.fetch("/v1/completions", {"prompt": "a"}).status == 500
    lines = [*banner.decode().split("\n"), *(line.rstrip("\n") for line in server.log)]
    assert sum("forged" in line for line in lines) == 5, lines
    assert all(line.isprintable() and not line.startswith("forged") for line in lines), lines
