"""The mapped file is the model: what that means for memory, on a file of a real model's size, and `bench`."""

import json
import re
import resource
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from support import BINARY, door, logits, packwise, refusal, shaped_model, tools

MB = 10**6
KV_BYTES_PER_TOKEN = 16 * 2 * 8 * 64 * 2  # layers, keys and values, heads, head size, float16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("memory") / "llama-3.2-1b.gguf"
    shaped_model.write("llama-3.2-1b", str(path), "Q4_K_M", 0)
    yield path
    path.unlink()


def mapping(process, path):
    """The kernel's account, in bytes, of the process's mapping of the file."""
    assert process.poll() is None
    _, _, account = Path(f"/proc/{process.pid}/smaps").read_text().partition(f"{path}\n")
    sizes = re.findall(r"^(\w+): +(\d+) kB", account.partition("VmFlags")[0], re.MULTILINE)
    return {name: int(size) * 1024 for name, size in sizes}


@contextmanager
def running(path):
    """A process that has read all the weights, and goes on generating."""
    with subprocess.Popen([BINARY, "bench", path, "-p", "0", "-n", "30000", "-t", "1"]) as process:
        try:
            while mapping(process, path).get("Rss", 0) < 0.97 * path.stat().st_size:
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


@tools.on_linux
def test_peak_memory_is_the_file_and_the_cache_in_use(model):
    report = json.loads(packwise("bench", model, "-p", 256, "-n", 2, "-r", 1, "--json").stdout)
    assert report["kv_bytes"] == 256 * KV_BYTES_PER_TOKEN
    assert (
        0.97 * model.stat().st_size < report["peak_rss_bytes"] <= model.stat().st_size + report["kv_bytes"] + 150 * MB
    )
    assert all(report[key] > 0 for key in ["prefill_tok_s", "decode_tok_s", "first_token_s", "bandwidth_share"])


@tools.on_linux
def test_both_doors_ask_for_huge_pages(model):
    def flags(process_id):
        mappings = Path(f"/proc/{process_id}/smaps").read_text().split(f"{model}\n")[1:]
        return [re.search("VmFlags:(.*)", mapping)[1].split() for mapping in mappings]

    with running(model) as process:
        found = flags(process.pid)
    packed = door.load(model)
    found += flags("self")
    del packed
    assert len(found) >= 2
    assert all(("hg" in each) == Path("/sys/kernel/mm/transparent_hugepage").exists() for each in found)


@tools.on_linux
def test_two_processes_share_the_weights(model):
    with running(model) as first, running(model) as second:
        accounts = [mapping(process, model) for process in (first, second)]
    assert sum(account["Pss"] for account in accounts) < 1.01 * model.stat().st_size
    # Pages that are neither copied nor locked are ones that the system may drop and read again.
    assert all(account["Anonymous"] == account["Locked"] == 0 for account in accounts)


@tools.on_linux
def test_a_model_runs_with_a_tenth_of_its_size_to_itself(model, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (model.stat().st_size // 10,) * 2)

    command = [BINARY, "logits", model, "--ids", "1,2,3", "-t", "2", "-o", tmp_path / "out.npy"]
    subprocess.run(command, preexec_fn=limit, check=True)
    assert np.array_equal(np.load(tmp_path / "out.npy"), logits(model, [1, 2, 3]))


def test_bench_skips_phases_and_counts_depth_and_batch(tmp_path):
    shaped_model.write("tiny-llama", path := str(tmp_path / "tiny.gguf"), "Q4_K_M", 0)
    report = json.loads(packwise("bench", path, "-p", 0, "-n", 32, "-d", 64, "--batch", 3, "--json").stdout)
    assert "prefill_tok_s" not in report
    assert report["kv_bytes"] == 3 * (64 + 32) * (4 * 2 * 2 * 64 * 2)
    report = json.loads(packwise("bench", path, "-p", 0, "-n", 32, "--width", 5, "--json").stdout)
    assert report["kv_bytes"] == 64 * (4 * 2 * 2 * 64 * 2)
    table = packwise("bench", path, "-p", 8, "-n", 0).stdout
    assert "prefill" in table
    assert "decode" not in table
    assert re.search("40512 .* 32768", refusal("bench", path, "-d", 40000))
