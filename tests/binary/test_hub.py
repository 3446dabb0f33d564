"""Model names and downloads, against a mock Hub and the real huggingface_hub client."""

import json
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest

from support import packwise, refusal
from support.hub import MockHub

REPO = "someone/Tiny-GGUF"
FILES = ("README.md", "mmproj-Q4_K_M.gguf", "tiny-Q8_0.gguf", "older/tiny #2 größer.gguf", "tiny-Q4_K_M.gguf")


def gguf_named(name):
    """A file with one key and no tensors, padded so that a download can be cut in the middle."""
    key, value = (struct.pack("<Q", len(text)) + text for text in (b"general.name", name.encode()))
    return (b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + key + struct.pack("<I", 8) + value).ljust(100_000, b"\1")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    mock = MockHub()
    mock.repositories[REPO] = {path: gguf_named(path) for path in FILES}
    for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", mock.endpoint)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield mock
    mock.close()


def opened(model, **options):
    return json.loads(packwise("inspect", model, "--json", **options).stdout)["name"]


def pull(model=REPO, **options):
    return Path(packwise("pull", model, **options).stdout.strip())


@pytest.mark.parametrize(
    ("selector", "file"),
    [("", FILES[4]), (":q8_0", FILES[2]), (":tiny-Q8_0.gguf", FILES[2]), (f":{FILES[3]}", FILES[3])],
)
def test_each_form_of_name_fetches_only_its_file(hub, selector, file):
    assert opened(REPO + selector) == file
    assert len(hub.downloads()) == 1


def test_without_a_default_the_choices_are_listed(hub):
    del hub.repositories[REPO]["tiny-Q4_K_M.gguf"]
    message = refusal("pull", REPO)
    assert f"{REPO}:tiny-Q8_0.gguf" in message
    assert "mmproj" not in message
    assert not hub.downloads()


def test_a_folder_is_searched_like_a_repository(tmp_path):
    for name in ("a-Q8_0.gguf", "a-Q4_K_M.gguf"):
        (tmp_path / name).write_bytes(gguf_named(name))
    assert (opened(tmp_path), opened(f"{tmp_path}:Q8_0")) == ("a-Q4_K_M.gguf", "a-Q8_0.gguf")


def test_unknown_names_are_explained(hub):
    assert "no such file" in refusal("pull", "models/mistyped.gguf")
    assert not hub.requests
    assert "neither a local path nor a repository" in refusal("pull", "someone/absent")


def test_python_finds_what_we_fetched(hub, tmp_path):
    ours = pull(f"{REPO}:{FILES[3]}")
    for offline in (True, False):
        options = {"cache_dir": tmp_path / "hub", "endpoint": hub.endpoint, "local_files_only": offline}
        assert Path(huggingface_hub.hf_hub_download(REPO, FILES[3], **options)) == ours
    assert len(hub.downloads()) == 1
    scan = huggingface_hub.scan_cache_dir(tmp_path / "hub")
    assert ([repo.repo_id for repo in scan.repos], scan.warnings) == ([REPO], [])


def test_we_find_what_python_fetched(hub, tmp_path):
    cache = tmp_path / "elsewhere"
    theirs = Path(huggingface_hub.hf_hub_download(REPO, FILES[4], cache_dir=cache, endpoint=hub.endpoint))
    assert pull(env={"HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": 1}) == pull(env={"HF_HUB_CACHE": cache}) == theirs
    assert len(hub.downloads()) == 1


def test_a_cached_model_opens_without_a_request_and_pull_updates_it(hub):
    pull()
    hub.requests.clear()
    hub.repositories[REPO][FILES[4]] = gguf_named("new")
    assert (opened(REPO), hub.requests) == (FILES[4], [])
    pull()
    assert opened(REPO) == "new"


def test_another_cached_type_is_not_taken_for_the_default(hub):
    pull(f"{REPO}:Q8_0")
    assert opened(REPO) == FILES[4]


def test_offline_mode_makes_no_request(hub):
    assert "HF_HUB_OFFLINE" in refusal("inspect", REPO, env={"HF_HUB_OFFLINE": "true"})
    assert not hub.requests


def test_a_hub_that_is_down_is_named_and_the_cache_still_serves(hub, tmp_path):
    huggingface_hub.hf_hub_download(REPO, FILES[4], cache_dir=tmp_path / "hub", endpoint=hub.endpoint)
    hub.close()
    assert opened(REPO) == FILES[4]
    assert f"cannot reach {hub.endpoint}" in refusal("inspect", f"{REPO}:Q8_0")


@pytest.mark.parametrize("saved", [False, True])
def test_the_token_goes_to_the_hub_and_nowhere_else(hub, tmp_path, saved):
    hub.token = "hf_mock"
    assert "HF_TOKEN" in refusal("pull", REPO)
    if saved:
        (tmp_path / "token").write_bytes(b"\xef\xbb\xbfhf_mock\r\n")
    pull(env={} if saved else {"HF_TOKEN": hub.token})
    assert [headers["Authorization"] for server, _, _, headers in hub.requests if server == "storage"] == [None]


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        (["cut", "cut"], [None, "bytes=50000-", "bytes=75000-"]),
        (["cut", "no-range"], [None, "bytes=50000-"]),
        (["stall"], [None, "bytes=50000-"]),
        ([503], [None, None]),
    ],
)
def test_a_broken_transfer_is_resumed(hub, faults, ranges):
    hub.faults = list(faults)
    assert pull(env={"HF_HUB_DOWNLOAD_TIMEOUT": 2 if "stall" in faults else 60}).read_bytes() == gguf_named(FILES[4])
    assert hub.downloads() == ranges


def test_a_file_of_several_pages_is_resumed_within_one(hub):
    content = gguf_named(FILES[4]) + random.Random(0).randbytes(6_900_000)
    hub.repositories[REPO][FILES[4]], hub.faults = content, ["cut"]
    assert pull().read_bytes() == content
    assert hub.downloads() == [None, "bytes=3500000-"]


@pytest.mark.parametrize("spoiled", [False, True])
def test_the_next_run_resumes(hub, tmp_path, spoiled):
    hub.faults = ["cut", 404]
    refusal("pull", REPO)
    (partial,) = tmp_path.rglob("*.incomplete")
    if spoiled:
        partial.write_bytes(bytes(50_000))
    assert pull().read_bytes() == gguf_named(FILES[4])
    assert hub.downloads()[2:] == ["bytes=50000-", *[None] * spoiled]


def test_a_damaged_download_is_discarded(hub, tmp_path):
    hub.faults = ["corrupt"]
    assert "hash" in refusal("pull", REPO)
    assert not list(tmp_path.glob("hub/models*/blobs/*"))
    assert opened(REPO) == FILES[4]


def test_processes_share_one_download(hub):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(opened, [REPO] * 4)) == {FILES[4]}
    assert len(hub.downloads()) == 1


def test_a_listed_path_cannot_leave_the_snapshot(hub, tmp_path):
    hub.repositories[REPO] = {"../../../../out-Q4_K_M.gguf": gguf_named("outside")}
    assert "holds no model" in refusal("pull", REPO)
    assert not list(tmp_path.rglob("*.gguf"))
