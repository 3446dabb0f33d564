"""The names that people paste: URLs, short names, checkpoints with a type, and Ollama's models."""

import json
import re
from urllib.parse import quote

import pytest

from support import packwise, refusal
from support.hub import FILES, REPO, files_in, gguf_named, listed, opened, pull
from support.ollama_store import add_blob, add_manifest, add_model, manifest
from support.server import write_parrot, write_parrot_adapter

CHECKPOINT = "someone/Wide"


def suggestions(*arguments, **options):
    return refusal(*arguments, **options).partition("Did you mean:\n")[2].split()


@pytest.mark.parametrize(
    ("url", "file"),
    [
        (f"https://huggingface.co/{REPO}?local-app=ollama", FILES[4]),
        (f"huggingface.co/{REPO}/tree/main", FILES[4]),
        (f"hf.co/{REPO}:latest", FILES[4]),
        (f"https://hf.co/{REPO}/blob/main/{FILES[2]}", FILES[2]),
        (f"https://huggingface.co/{REPO}/resolve/main/{quote(FILES[3])}?download=true", FILES[3]),
        (f"https://huggingface.co/{REPO}/blob/refs%2Fpr%2F7/{FILES[2]}", "from the pull request"),
    ],
)
def test_a_url_fetches_the_file_that_it_shows(hub, url, file):
    hub.revisions[REPO] = {"refs/pr/7": {FILES[2]: gguf_named("from the pull request")}}
    assert (opened(url), len(hub.downloads())) == (file, 1)


def test_a_short_name_opens_what_was_pulled(hub):
    assert "no such file" in refusal("inspect", "Tiny-GGUF")
    pull(f"{REPO}:Q8_0")
    hub.requests.clear()
    assert [opened(name) for name in ("Tiny-GGUF", "tiny", "TINY:q8_0")] == [FILES[2]] * 3
    assert not hub.requests
    assert opened("tiny:Q4_K_M") == opened("tiny") == FILES[4]

    hub.repositories["other/Tiny-GGUF"] = hub.repositories[REPO]
    pull("other/Tiny-GGUF")
    assert refusal("inspect", "tiny").split()[-2:] == ["other/Tiny-GGUF", REPO]


def test_near_misses_are_suggested(hub, tmp_path):
    pull()
    for typed in ("Tiyn-GGUF", "someone/Tini-GGUF", "nobody/Tiny-GGUF", "tin"):
        assert suggestions("inspect", typed) == suggestions("rm", typed) == [f"{REPO}:Q4_K_M"]
    assert suggestions("inspect", "unrelated") == []
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "llama.gguf").touch()
    for typed in ("models/lama.gguf", "modles/llama.gguf"):
        assert suggestions("inspect", typed, cwd=tmp_path) == ["models/llama.gguf"]


def test_a_folder_of_several_models_says_which_is_used(tmp_path):
    for name in ("a-Q4_K_M.gguf", "b-Q8_0.gguf"):
        (tmp_path / name).write_bytes(gguf_named(name))
    assert f"holds 2 models; using {tmp_path}/a-Q4_K_M.gguf" in packwise("inspect", tmp_path).stderr


def test_a_checkpoint_is_converted_once_to_the_type_in_its_name(hub, wide, tmp_path):
    hub.repositories[CHECKPOINT] = files_in(wide / "checkpoint")
    assert "cannot be converted to Q4_KM: the types are F32" in refusal("pull", f"{CHECKPOINT}:Q4_KM")
    assert not hub.downloads()
    converted, default = pull(f"{CHECKPOINT}:Q4_K_M"), pull(CHECKPOINT)
    packwise("convert", CHECKPOINT, "--type", "Q4_K_M", "-o", tmp_path / "expected.gguf")
    assert converted.read_bytes() == (tmp_path / "expected.gguf").read_bytes() != default.read_bytes()

    hub.requests.clear()
    again = packwise("inspect", "wide:q4_k_m", "--json")
    assert (json.loads(again.stdout)["files"], again.stderr, hub.requests) == ([str(converted)], "", [])

    def perplexity(model):
        return packwise("perplexity", model, "-f", wide / "text.txt", "--ctx", 16, "--chunks", 1, "--json").stdout

    assert perplexity(f"{CHECKPOINT}:Q4_K_M") == perplexity(converted) != perplexity(CHECKPOINT)


@pytest.fixture
def store(hub, tmp_path):
    return tmp_path / "ollama"


def test_ollamas_models_are_found_by_its_names(hub, store, tmp_path):
    names = {
        "manifests/registry.ollama.ai/library/llama3.2/latest": ["llama3.2:latest", "Llama3.2", "library/llama3.2"],
        "manifests-v2/ollama.com/library/llama3.2/1b": ["llama3.2:1b", "https://ollama.com/library/llama3.2:1b"],
        "manifests/registry.ollama.ai/someone/tuned/v1": ["someone/tuned:v1"],
        f"manifests/hf.co/{REPO}/Q8_0": [f"hf.co/{REPO}:Q8_0"],
    }
    add_model(store, "llama3.2:1b", model=gguf_named("superseded"))
    for path, spellings in names.items():
        add_manifest(store, path, manifest(store, model=gguf_named(path)))
        assert {opened(name) for name in spellings} == {path}
    assert not hub.requests
    assert {name: model["origin"] for name, model in listed().items()} == {n[0]: "ollama" for n in names.values()}
    assert suggestions("inspect", "llama3.2:3b") == ["llama3.2:1b", "llama3.2:latest"]

    before = sorted(store.rglob("*"))
    assert "ollama rm" in refusal("rm", "llama3.2", "--yes")
    assert sorted(store.rglob("*")) == before

    (tmp_path / ".ollama").mkdir()
    store.rename(tmp_path / ".ollama" / "models")
    assert "llama3.2/1b" in opened("llama3.2:1b", env={"HOME": tmp_path, "OLLAMA_MODELS": ""})


def test_of_a_list_of_manifests_the_gguf_one_is_taken(store):
    children = [add_blob(store, manifest(store, **layer)) for layer in ({"tensor": b""}, {"model": gguf_named("it")})]
    both = {"mediaType": "application/vnd.ollama.manifest.list.v2+json", "manifests": children}
    add_manifest(store, "manifests-v2/ollama.com/library/both/latest", both)
    assert opened("both") == "it"


def test_an_unusable_model_of_ollamas_is_explained(store):
    add_model(store, "cloud:latest")
    assert "has no GGUF layer" in refusal("inspect", "cloud")
    add_model(store, "cut:latest", model=b"gone")
    next(blob for blob in (store / "blobs").iterdir() if blob.read_bytes() == b"gone").unlink()
    assert "lacks its model layer" in refusal("inspect", "cut")
    (store / "manifests/registry.ollama.ai/library/cut/latest").write_text("{")
    assert "manifest that cannot be read" in refusal("inspect", "cut")
    assert listed() == {}


def test_ollamas_layers_are_used_or_named(store, tmp_path):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    write_parrot(tmp_path / "m.gguf", template, [["one", " two", " three"]])
    params = {"stop": [" three"], "temperature": 0, "num_ctx": 30, "mirostat": 1}
    layers = {"system": "Be brief.", "params": params, "template": "{{ .Prompt }}", "license": "MIT"}
    add_model(store, "parrot:latest", model=(tmp_path / "m.gguf").read_bytes(), **layers)

    done = packwise("run", "parrot", "Hi", "-v")
    assert (done.stdout, re.search(r"read (\d+)", done.stderr)[1]) == ("one two\n", str(len("Be brief.Hi")))
    assert "not used: template, parameter mirostat;" in done.stderr
    assert "the context holds 30" in refusal("run", "parrot", "x" * 30)
    assert "read 31 tokens" in packwise("run", "parrot", "x" * 30, "-v", "--ctx", 99, "--system", "y").stderr
    assert "not used: system, params, template;" in packwise("tokenize", "parrot", "Hi").stderr


def test_ollamas_adapter_is_applied(store, tmp_path):
    write_parrot(tmp_path / "m.gguf", "{{ messages[0].content }}", [["plain"], ["tuned"]])
    write_parrot_adapter(tmp_path / "lora.gguf", 259, 257, 9)
    model, adapter = ((tmp_path / name).read_bytes() for name in ("m.gguf", "lora.gguf"))
    add_model(store, "m:plain", model=model)
    add_model(store, "m:tuned", model=model, adapter=adapter)
    assert [packwise("run", f"m:{tag}", "Hi").stdout for tag in ("plain", "tuned")] == ["plain\n", "tuned\n"]


def test_ollamas_projector_is_used(store, seeing):
    tiny = seeing("qwen3_5")
    projector = tiny.packed.with_name(f"mmproj-{tiny.packed.name}")
    add_model(store, "seeing:latest", model=tiny.packed.read_bytes(), projector=projector.read_bytes())
    question = ["What?", *tiny.image_flags, "--temp", 0, "-n", 4]
    assert packwise("run", "seeing", *question).stdout == packwise("run", tiny.packed, *question).stdout
