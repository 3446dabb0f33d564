"""Tokens, retries, proxies and locks, against a mock Hub."""

import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest

from support import BINARY, packwise, refusal, tools
from support.hub import FILES, REPO, SocksProxy, etag, gguf_named, opened, pull


@pytest.mark.parametrize("saved", [None, "utf-8-sig", "utf-16"])
def test_the_token_goes_to_the_hub_and_nowhere_else(hub, tmp_path, saved):
    hub.token = "hf_mock"
    assert "HF_TOKEN" in refusal("pull", REPO)
    if saved:
        (tmp_path / "token").write_bytes("hf_mock\r\n".encode(saved))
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


def test_a_stale_token_is_dropped_for_a_public_repository(hub):
    hub.stale_token = "hf_stale"
    assert packwise("pull", REPO, env={"HF_TOKEN": "hf_stale"}).stderr.count("going on without it") == 1
    assert sum("Authorization" in headers for *_, headers in hub.requests) == 1
    hub.token = "hf_mock"
    assert "token is valid" in refusal("pull", REPO, env={"HF_TOKEN": "hf_stale"})


def test_every_request_of_a_listing_is_retried(hub):
    hub.api_faults = [502, None, "cut", None, 429]
    assert (opened(REPO), hub.api_faults) == (FILES[4], [])


@pytest.mark.parametrize(
    ("faults", "fault"),
    [("api_faults", (429, {"RateLimit": '"api";r=0;t=0'})), ("faults", (503, {"Retry-After": "1"}))],
)
def test_the_hub_is_left_alone_for_as_long_as_it_asks(hub, faults, fault):
    pull(f"{REPO}:Q8_0")
    needed = len(hub.requests)
    hub.requests.clear()
    getattr(hub, faults).append(fault)
    assert "waiting 1 s" in packwise("pull", REPO).stderr
    assert len(hub.requests) - needed == (1 if faults == "api_faults" else 2)


def test_a_wait_over_the_limit_is_refused_at_once(hub):
    hub.api_faults = [(429, {"Retry-After": "3600"})]
    message = refusal("pull", REPO)
    assert all(fact in message for fact in ("3600 s", "360 s", "HF_TOKEN"))
    assert len(hub.requests) == 1


def test_a_socks_proxy_carries_every_request_and_resolves_names(hub):
    hub.endpoint = hub.endpoint.replace("127.0.0.1", "localhost")
    with SocksProxy(hub) as proxy:
        env = {"HF_ENDPOINT": hub.endpoint, "ALL_PROXY": f"socks5://me:p%40ss@{proxy.address}"}
        assert pull(env=env | {"no_proxy": "127.0.0.1, localhost"}).exists()
        assert not proxy.connections
        hub.requests.clear()
        assert pull(f"{REPO}:Q8_0", env=env).read_bytes() == gguf_named(FILES[2])
        proxy.shutdown()
    assert len(proxy.connections) == len(hub.requests)
    assert {each[:3] for each in proxy.connections} == {("me", "p@ss", "localhost"), ("me", "p@ss", "127.0.0.1")}


def test_a_proxy_that_cannot_be_used_is_not_bypassed(hub):
    assert "HTTP_PROXY is not usable" in refusal("pull", REPO, env={"http_proxy": "gopher://127.0.0.1"})
    assert not hub.requests


FLOCK = """
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
/* Fails as FLOCK_ERRNO says, or else where Windows does: on a file that is open only for appending. */
int flock(int file, int operation) {
    const char *error = getenv("FLOCK_ERRNO");
    errno = error ? atoi(error) : fcntl(file, F_GETFL) & O_APPEND ? EACCES : 0;
    return errno ? -1 : 0;
}
"""
ENOLCK, ENOSYS = 37, 38


@pytest.fixture(scope="module")
def other_flock(tmp_path_factory):
    """The environment in which the binary meets another system's locks."""
    library = tmp_path_factory.mktemp("flock") / "flock.so"
    subprocess.run(
        [tools.program("cc"), "-shared", "-fPIC", "-xc", "-", "-o", library], input=FLOCK, text=True, check=True
    )
    return {"LD_PRELOAD": str(library)}


@tools.on_linux
def test_a_failure_to_lock_is_reported(hub, other_flock):
    assert "cannot lock" in refusal("pull", REPO, env=other_flock | {"FLOCK_ERRNO": ENOLCK})
    assert not hub.downloads()
    assert pull(env=other_flock).exists()


@tools.on_linux
@pytest.mark.parametrize("has_locks", [True, False])
def test_pythons_lock_is_waited_for(hub, tmp_path, monkeypatch, other_flock, has_locks):
    path = tmp_path / "hub/.locks/models--someone--Tiny-GGUF" / f"{etag(FILES[4], gguf_named(FILES[4]))}.lock"
    lock = filelock.FileLock(path) if has_locks else filelock.SoftFileLock(f"{path}.soft")
    with lock, monkeypatch.context() as patch:
        for name, value in ({} if has_locks else other_flock | {"FLOCK_ERRNO": str(ENOSYS)}).items():
            patch.setenv(name, value)
        run = subprocess.Popen([BINARY, "pull", REPO], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        assert "waiting for another process" in run.stderr.readline()
        assert not hub.downloads()
    run.communicate()
    assert (run.returncode, len(hub.downloads()), list(tmp_path.rglob("*.soft"))) == (0, 1, [])
