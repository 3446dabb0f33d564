"""`packwise list` and `packwise rm`, on a cache that huggingface_hub shares."""

import hashlib
import shutil

import huggingface_hub
import pytest
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from support import packwise, refusal
from support.binary import terminal
from support.hub import FILES, REPO, files_in, gguf_named, listed, opened, pull

CHECKPOINT = "someone/Wide"
pytestmark = pytest.mark.usefixtures("hub")


def rm(*models):
    return packwise("rm", *models, "--yes")


def scanned(home):
    """The names of each repository's files, as huggingface_hub sees them. It must find nothing wrong."""
    scan = huggingface_hub.scan_cache_dir(home / "hub")
    assert scan.warnings == []
    return {r.repo_id: sorted(f.file_name for revision in r.revisions for f in revision.files) for r in scan.repos}


def stored_bytes(home):
    return sum(path.stat().st_size for path in home.rglob("*") if path.is_file() and not path.is_symlink())


def parts(model):
    return {part["what"]: part["bytes"] for part in model["parts"]}


@pytest.fixture
def checkpoint(hub, wide):
    hub.repositories[CHECKPOINT] = files_in(wide / "checkpoint")


@pytest.mark.usefixtures("checkpoint")
def test_a_checkpoint_is_listed_with_its_conversions_and_removed_with_them(hub, tmp_path):
    assert (listed(), packwise("list").stdout) == ({}, "")
    default, small = pull(CHECKPOINT), pull(f"{CHECKPOINT}:Q4_0")
    hub.requests.clear()
    weights = huggingface_hub.scan_cache_dir(tmp_path / "hub").size_on_disk
    models = listed()
    assert {name: (model["gguf"], parts(model)) for name, model in models.items()} == {
        CHECKPOINT: (str(default), {"safetensors": weights, "Q8_0 conversion": default.stat().st_size}),
        f"{CHECKPOINT}:Q4_0": (str(small), {"Q4_0 conversion": small.stat().st_size}),
    }
    assert f"safetensors {weights / 1e6:.2f} MB + Q8_0 conversion" in packwise("ls").stdout.splitlines()[1]

    rm(f"{CHECKPOINT}:q4_0")
    assert listed() == {CHECKPOINT: models[CHECKPOINT]}
    assert f"freeing {models[CHECKPOINT]['bytes'] / 1e6:.2f} MB" in rm("wide").stdout
    assert (listed(), scanned(tmp_path), stored_bytes(tmp_path), hub.requests) == ({}, {}, 0, [])
    assert not default.parent.exists()


def test_rm_shows_what_goes_and_asks(tmp_path):
    file = pull()
    message = refusal("rm", REPO, stdin="y\n")
    assert all(text in message for text in (str(file), "100.00 kB", "add --yes"))
    assert "not in the cache" in refusal("rm", REPO, "someone/absent", "--yes")
    for answer, code in [("", 1), ("no", 1), ("y", 0)]:
        assert file.exists()
        with terminal(REPO, command="rm", HF_HOME=tmp_path) as process:
            process.expect_exact("Delete 100.00 kB? [y/N] ")
            process.sendline(answer)
            process.read()
            assert process.wait() == code
    assert scanned(tmp_path) == {}


def test_one_quantization_goes_and_the_projector_goes_with_the_last(hub, tmp_path):
    shards = [f"F16/tiny-F16-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.repositories[REPO] |= {name: gguf_named(name) for name in shards}
    for file in [*shards, *FILES]:
        huggingface_hub.hf_hub_download(REPO, file, cache_dir=tmp_path / "hub", endpoint=hub.endpoint)
    sizes = {name.removeprefix(f"{REPO}:"): parts(model) for name, model in listed().items()}
    one, two = ({"GGUF": count * 100_000, "projector": 100_000} for count in (1, 2))
    assert sizes == {"F16": two, FILES[3]: one, "Q4_K_M": one, "Q8_0": one}

    rm(f"{REPO}:F16", f"https://huggingface.co/{REPO}/blob/main/{FILES[2]}")
    rm(f"{REPO}:{FILES[3]}")
    assert scanned(tmp_path) == {REPO: ["README.md", FILES[1], FILES[4]]}
    assert "not in the cache" in refusal("rm", f"{REPO}:Q8_0", "--yes")
    rm(f"{REPO}:Q4_K_M")
    assert scanned(tmp_path) == {REPO: ["README.md"]}
    assert 100_000 <= stored_bytes(tmp_path) < 101_000
    assert opened(REPO) == FILES[4]


def test_a_revision_goes_alone_and_leaves_the_blobs_of_others(hub, tmp_path):
    hub.revisions[REPO] = {"refs/pr/7": hub.repositories[REPO] | {FILES[2]: gguf_named("changed")}}
    names = [f"{REPO}:Q4_K_M", f"{REPO}@refs/pr/7:Q4_K_M", f"{REPO}@refs/pr/7:Q8_0"]
    for name in names:
        pull(name)
    assert list(listed()) == names
    assert "freeing 100.00 kB" in rm(f"{REPO}@refs/pr/7").stdout
    assert (scanned(tmp_path), opened(REPO, env={"HF_HUB_OFFLINE": 1})) == ({REPO: [FILES[4]]}, FILES[4])


def test_earlier_versions_and_unfinished_downloads_are_listed_and_freed(hub, tmp_path):
    blobs, old = pull().resolve().parent, hub.commit(REPO)
    hub.repositories[REPO][FILES[4]] = gguf_named("new")
    pull()
    (blobs / f"{'a' * 64}.incomplete").write_bytes(bytes(500))
    assert {name: parts(model) for name, model in listed().items()} == {
        REPO: {"unfinished download": 500},
        f"{REPO}:Q4_K_M": {"GGUF": 100_000},
        f"{REPO}@{old}:Q4_K_M": {"GGUF": 100_000},
    }
    rm(REPO)
    assert (scanned(tmp_path), stored_bytes(tmp_path)) == ({}, 0)


def test_a_blob_that_repositories_share_goes_with_the_last(hub, tmp_path):
    hub.repositories["other/Copy"] = hub.repositories[REPO]
    for repo in (REPO, "other/Copy"):
        where = {"blob_path": str(pull(repo).resolve()), "cache_dir": tmp_path / "hub"}
        assert publish_blob_to_shared_store(xet_hash="b" * 64, expected_size=100_000, **where)
    assert "freeing 0 B" in rm(REPO).stdout
    assert (scanned(tmp_path), opened("other/Copy")) == ({"other/Copy": [FILES[4]]}, FILES[4])
    assert "freeing 100.00 kB" in rm("other/Copy").stdout
    assert (scanned(tmp_path), list((tmp_path / "hub" / "blobs").glob(f"bb/{'b' * 64}"))) == ({}, [])


def test_a_users_own_files_are_never_deleted(wide, tmp_path):
    folder = shutil.copytree(wide / "checkpoint", tmp_path / "my tuned")
    own, snapshot = folder / "own.gguf", pull().parent
    own.write_bytes(gguf_named("own"))
    before = files_in(folder)
    for model in (own, folder, snapshot / FILES[4]):
        assert "deletes only its downloads and conversions" in refusal("rm", model, "--yes")

    conversion = pull(folder)
    assert (listed()[str(folder)]["origin"], pull("my tuned")) == ("folder", conversion)
    (snapshot / "linked.gguf").symlink_to(own)
    (snapshot / "linked").symlink_to(folder)
    saved = [shutil.copy(own, place) for place in (snapshot, conversion.parent)]
    assert f"was not downloaded, and stays: {saved[0]}" in rm(folder, REPO).stderr
    assert (files_in(folder), list(files_in(conversion.parent))) == (before, ["own.gguf"])
    assert scanned(tmp_path) == {REPO: ["own.gguf"]}


@pytest.mark.usefixtures("checkpoint")
def test_conversions_of_version_0_1_0_are_listed_and_removed(wide, tmp_path):
    def released_conversion(name, source):
        digest = hashlib.sha256(bytes(source.resolve())).hexdigest()[:16]
        folder = tmp_path / "assets" / "packwise" / "converted" / f"{name}-{digest}"
        folder.mkdir(parents=True)
        (folder / "lock").touch()
        (folder / "0123456789abcdef.gguf").write_bytes(bytes(700))

    packwise("convert", CHECKPOINT, "-o", tmp_path / "fetched.gguf")
    released_conversion("Wide", tmp_path / "hub" / "models--someone--Wide")
    released_conversion("checkpoint", wide / "checkpoint")
    released_conversion("gone", tmp_path / "gone")
    models = listed()
    assert (parts(models[CHECKPOINT])["outdated Q8_0 conversion"], models[CHECKPOINT]["gguf"]) == (700, None)
    assert [(models[name]["origin"], models[name]["bytes"]) for name in ("checkpoint", "gone")] == [
        ("unknown", 700)
    ] * 2
    assert "whose checkpoint is unknown" in refusal("inspect", "gone")
    rm(CHECKPOINT, wide / "checkpoint", "gone")
    assert list((tmp_path / "assets" / "packwise" / "converted").iterdir()) == []
