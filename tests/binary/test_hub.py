"""Model names and downloads, against a mock Hub and the real huggingface_hub client."""

import re
import subprocess
from pathlib import Path

import huggingface_hub
import pytest

from support import packwise, refusal
from support.hub import FILES, REPO, files_in, gguf_named, opened, pull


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
    assert "no revision v1 of someone/absent" in refusal("pull", "someone/absent@v1")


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


def test_a_listed_path_cannot_leave_the_snapshot(hub, tmp_path):
    hub.repositories[REPO] = {"../../../../out-Q4_K_M.gguf": gguf_named("outside")}
    assert "holds no model" in refusal("pull", REPO)
    assert not list(tmp_path.rglob("*.gguf"))


def test_drafts_are_not_taken_for_the_model(hub, tmp_path):
    names = [
        "gpt-oss-120b-MXFP4.gguf",
        *(f"{kind}-gpt-oss-120b-Q4_K_M.gguf" for kind in ("eagle3", "dflash", "dspark")),
    ]
    hub.repositories[REPO] = {name: gguf_named(name) for name in names}
    for name in names:
        (tmp_path / name).write_bytes(gguf_named(name))
    for place in (REPO, tmp_path):
        assert (opened(place), opened(f"{place}:{names[1]}")) == (names[0], names[1])


@pytest.mark.parametrize("suffixes", [(".part1of2", ".part2of2"), ("-split-a", "-split-b")])
def test_raw_parts_get_commands_that_join_them(hub, tmp_path, suffixes):
    name, whole = "it's $(a) model.Q8_0.gguf", gguf_named("joined")
    parts = {name + suffixes[0]: whole[:40], name + suffixes[1]: whole[40:]}
    hub.repositories[REPO] |= parts
    del hub.repositories[REPO]["tiny-Q8_0.gguf"]
    *_, download, join = refusal("pull", f"{REPO}:Q8_0").splitlines()
    assert not any("/resolve/" in path for _, _, path, _ in hub.requests)

    # The shell expands the words of the first command, and the real client takes them.
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {download}"], text=True).splitlines()
    assert words[:4] + words[5:] == ["hf", "download", REPO, "--include", "--local-dir", "."]
    folder = tmp_path / "parts"
    huggingface_hub.snapshot_download(REPO, allow_patterns=words[4], local_dir=folder, endpoint=hub.endpoint)
    for part in parts:
        assert refusal("inspect", part, cwd=folder).splitlines()[-1] == join
    assert "join the parts" in refusal("inspect", folder)
    subprocess.run(["sh", "-c", join], cwd=folder, check=True)
    assert (pull(folder), (folder / name).read_bytes()) == (folder / name, whole)


REVISIONS = ("4.0bpw", "quants/8_0", "refs/pr/7", "refs/tags/v1.0")


@pytest.fixture
def branches(hub):
    hub.revisions[REPO] = {ref: {file: gguf_named(f"{ref} {file}") for file in FILES[2::2]} for ref in REVISIONS}


@pytest.mark.usefixtures("branches")
@pytest.mark.parametrize("first", ["packwise", "python"])
def test_revisions_are_shared_with_python(hub, tmp_path, first):
    commit = hub.commit(REPO, REVISIONS[0])
    names = {ref.removeprefix("refs/tags/"): ref for ref in REVISIONS} | dict.fromkeys(
        [commit, commit[:7]], REVISIONS[0]
    )
    for revision, ref in names.items():
        options = {"revision": revision, "cache_dir": tmp_path / "hub", "endpoint": hub.endpoint}
        if first == "packwise":
            pull(f"{REPO}@{revision}:Q8_0")
        theirs = huggingface_hub.hf_hub_download(REPO, FILES[2], local_files_only=first == "packwise", **options)
        assert pull(f"{REPO}@{revision}:{FILES[2]}", env={"HF_HUB_OFFLINE": 1}) == Path(theirs)
        assert Path(theirs).read_bytes() == gguf_named(f"{ref} {FILES[2]}")
    assert len(hub.downloads()) == len(REVISIONS)
    scan = huggingface_hub.scan_cache_dir(tmp_path / "hub")
    assert ([set(repo.refs) for repo in scan.repos], scan.warnings) == ([set(names) - {commit}], [])


@pytest.mark.usefixtures("branches")
def test_one_revision_never_stands_in_for_another(hub):
    offline = {"env": {"HF_HUB_OFFLINE": 1}}
    assert opened(f"{REPO}@4.0bpw") == f"4.0bpw {FILES[4]}"
    assert "not in the cache" in refusal("inspect", REPO, **offline)
    pull(f"{REPO}:Q8_0")
    for absent in (f"{REPO}:Q4_K_M", f"{REPO}@4.0bpw:Q8_0", f"{REPO}@v1.0"):
        assert f"{absent} is not in the cache" in refusal("inspect", absent, **offline)
    hub.requests.clear()
    assert (opened(f"{REPO}@4.0bpw"), opened(f"{REPO}@main:Q8_0"), hub.requests) == (f"4.0bpw {FILES[4]}", FILES[2], [])


@pytest.mark.usefixtures("branches")
def test_a_wrong_revision_gets_the_list_of_right_ones(hub):
    def offered(model):
        return set(re.findall(f"^  {REPO}@(.*)$", refusal("pull", model), re.MULTILINE))

    refs = huggingface_hub.HfApi(hub.endpoint).list_repo_refs(REPO)
    assert offered(f"{REPO}@4bpw") == {ref.name for ref in refs.branches + refs.tags}
    hub.repositories[REPO] = {"README.md": b"", "measurement.json": b"{}"}
    assert offered(REPO) == offered(f"{REPO}:4.0bpw") == {"4.0bpw", "quants/8_0"}


def test_each_branch_keeps_its_own_conversion(hub, wide):
    files = files_in(wide / "checkpoint")
    hub.repositories[REPO], hub.revisions[REPO] = files, {"other": files | {"README.md": b"one"}}
    main, old = pull(), pull(f"{REPO}@other")
    hub.revisions[REPO]["other"]["modules.json"] = b"[]"
    new = pull(f"{REPO}@other")
    assert (main.exists(), old.exists(), new.exists()) == (True, False, True)


def test_converting_a_repository_warns_once(hub, wide, tmp_path):
    files = files_in(wide / "checkpoint")
    hub.repositories[REPO] = files | {"generation_config.json": b'{"no_repeat_ngram_size": 3}'}
    result = packwise("convert", REPO, "-o", tmp_path / "model.gguf")
    assert result.stderr.count("left out: no_repeat_ngram_size") == 1
