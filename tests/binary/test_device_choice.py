"""`--device auto`, the trial and the loss of a device, on a driver that claims to be a card and misbehaves as told."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import families, gpu, logits, mean_kl, packwise, tools
from support.paths import ROOT
from support.server import serve

pytestmark = tools.on_linux
IDS = list(range(3, 100, 9))
VARIANTS = ["subgroups", "int8", "rows8", "lanes32", "lanes128", "tiled-attention", "f16", "cooperative", "tile64"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return gpu.converted(families.CASES["llama"], tmp_path_factory.mktemp("model"), "Q8_0")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    # lavapipe has cooperative matrices only with vectors of 256 bits.
    return gpu.faulty_driver(tmp_path_factory.mktemp("driver")) | {"LP_NATIVE_VECTOR_WIDTH": 256}


@pytest.fixture(scope="module")
def report(model, driver, tmp_path_factory):
    """What `bench --report` prints, and the cache that then holds its verdict."""
    cache = tmp_path_factory.mktemp("cache")
    arguments = ("bench", model, "--report", "-p", 12, "-n", 2, "-r", 1)
    return gpu.run(*arguments, device="auto", HF_ASSETS_CACHE=cache, **driver), cache


@pytest.fixture
def card(driver, tmp_path):
    """The variables for a card that has never been tried."""
    return driver | {"HF_ASSETS_CACHE": tmp_path / "cache"}


@pytest.fixture
def fast_card(card, report):
    """The variables for a card that is remembered as right, with fake timings that make it the faster."""
    shutil.copytree(report[1], card["HF_ASSETS_CACHE"])
    (path,) = card["HF_ASSETS_CACHE"].rglob("*.json")
    verdict = json.loads(path.read_text())
    best = [attempt for attempt in verdict["attempts"] if attempt["is_kept"]][-1]
    best["tuning"] = "basic"
    verdict["cpu"]["times"] = {"prefill": 10 * best["times"]["prefill"], "decode": 3 * best["times"]["decode"]}
    path.write_text(json.dumps(verdict))
    return card


def auto(model, *flags, **settings):
    """Whether the logits are the CPU's, and the log."""
    ours, log = gpu.logits_and_log(model, IDS, *flags, device="auto", **settings)
    assert mean_kl(logits(model, IDS, "--exact"), ours) < 1e-2
    return np.array_equal(ours, logits(model, IDS, *flags)), log


def test_the_report_has_the_machine_every_variant_and_the_rates(report):
    text = report[0].stdout
    for label in ["packwise", "processor", "model", "GPU", "driver", "running on", "because", "prefill", "decode"]:
        assert re.search(rf"^{label} +\S", text, re.MULTILINE), label
    rows = re.findall(r"^ +[\d.]+ +[\d.]+ +(\de|\d\.\de)-\d+  (kept|no faster) +(\S+)$", text, re.MULTILINE)
    assert len(rows) == 1 + len(VARIANTS), text
    assert all(variant in kernels.split(",") for variant, (*_, kernels) in zip(["basic", *VARIANTS], rows, strict=True))


def test_a_card_that_is_right_but_slower_is_not_used_and_is_not_tried_again(model, driver, report):
    assert "trying llvmpipe" in report[0].stderr
    is_cpu, log = auto(model, HF_ASSETS_CACHE=report[1], **driver)
    assert is_cpu
    assert re.fullmatch(r"running on the CPU: llvmpipe .* was right in its trial but no faster, with .*\n", log)


def test_a_card_that_is_right_and_faster_is_used_without_any_flag(model, fast_card, monkeypatch):
    is_cpu, log = auto(model, **fast_card)
    assert not is_cpu
    assert re.fullmatch(r"running on llvmpipe .*right, with 3.00 times .* decoding and 10.00 at prefill\n", log)
    monkeypatch.delenv("PACKWISE_DEVICE")
    # Through Python, whose own program is not the command.
    command = [sys.executable, "-m", "packwise", "run", model, "Once", "--raw", "-n", "2"]
    for name, value in (gpu.environment(**fast_card) | {"PYTHONPATH": ROOT / "python"}).items():
        monkeypatch.setenv(name, str(value))
    assert "running on llvmpipe" in subprocess.run(command, capture_output=True, check=True).stderr.decode(
        errors="replace"
    )


def test_exact_stays_on_the_cpu_and_so_does_a_model_that_no_longer_fits(model, fast_card):
    assert auto(model, "--exact", **fast_card) == (True, "running on the CPU: --exact does not use the GPU\n")
    is_cpu, log = auto(model, PACKWISE_GPU_MEMORY="10KB", **fast_card)
    assert is_cpu
    assert re.fullmatch(r"warning: the model runs on the CPU after all: the GPU is out of memory.*\n", log)


def test_another_driver_or_other_kernels_need_another_trial_and_a_crash_in_it_is_survived(model, fast_card):
    crashing = fast_card | {"FAULTY_FAULT": "crash"}
    for flags, settings in [((), {"FAULTY_VERSION": "next"}), (("--kv-type", "f32"), {})]:
        for is_first in [True, False]:
            is_cpu, log = auto(model, *flags, **crashing, **settings)
            assert is_cpu
            assert "failed its trial: the driver crashed (signal: 9" in log
            assert ("trying" in log) == is_first


def test_trained_weights_pass_the_trial_even_if_some_layers_stay_on_the_cpu(smollm2_q8_0):
    """This asks the trial's process itself, since trying every variant would take minutes."""
    requests = [{"Open": {"exact": False, "lora": []}}, {"Check": "basic"}]
    stdin, env = (
        "".join(json.dumps(request) + "\n" for request in requests),
        gpu.environment(PACKWISE_GPU_MEMORY="46MB"),
    )
    assert "29 of 30 layers" in gpu.logits_and_log(smollm2_q8_0, [1], PACKWISE_GPU_MEMORY="46MB")[1]
    answer = json.loads(packwise("gpu-trial", smollm2_q8_0, stdin=stdin, env=env).stdout.split()[-1])["Ok"]
    assert answer["is_right"]
    assert answer["error"] < 1e-3


def test_a_damaged_verdict_means_another_trial(model, fast_card):
    (path,) = fast_card["HF_ASSETS_CACHE"].rglob("*.json")
    path.write_text(path.read_text()[:100])
    assert "trying" in auto(model, FAULTY_FAULT="crash", **fast_card)[1]


def test_a_wrong_kernel_is_found_and_then_even_a_gpu_that_is_asked_for_is_refused(model, card):
    is_cpu, log = auto(model, FAULTY_FAULT="wrong", **card)
    assert is_cpu
    assert "gave wrong results in its trial" in log
    assert "gave wrong results" in gpu.run("run", model, "Once", code=1, FAULTY_FAULT="wrong", **card).stderr


@pytest.mark.parametrize(
    ("fault", "first", "later"),
    [
        ("hang", "failed its trial: the driver did not answer", "failed its trial"),
        ("hang-at-start", "looking for a GPU failed: the driver did not answer", "left alone for a day"),
        ("crash-at-start", "looking for a GPU failed: the driver crashed", "the driver crashed"),
    ],
)
def test_a_driver_that_hangs_or_crashes_leaves_the_command_on_the_cpu(fault, first, later, model, card):
    for expected in [first, later]:
        is_cpu, log = auto(model, FAULTY_FAULT=fault, PACKWISE_GPU_TIMEOUT=2, **card)
        assert is_cpu
        assert expected in log
    assert later in gpu.run("run", model, "Once", code=1, FAULTY_FAULT=fault, **card).stderr


def test_the_report_survives_the_driver(model, card):
    done = gpu.run("bench", model, "--report", "-p", 0, "-n", 1, "-r", 1, FAULTY_FAULT="crash", **card)
    assert re.search(r"running on +the CPU\n.*FAILED +basic: the driver crashed.*\ndecode", done.stdout, re.DOTALL)


def test_the_server_says_why_it_chose_and_keeps_a_disk_cache_on_the_cpu(model, fast_card, tmp_path, monkeypatch):
    for name, value in gpu.environment(**fast_card).items():
        monkeypatch.setenv(name, str(value))
    with serve(model, "--device", "auto", "--disk-cache", tmp_path / "prompts") as server:
        assert "runs on the CPU: --disk-cache" in server.greeting
    with serve(model, "--device", "auto", threads=None) as server:
        assert re.search(r"runs on llvmpipe .*: in its trial it was right", server.greeting)


@pytest.mark.parametrize(("losses", "device"), [(1, "llvmpipe"), (2, "the CPU")])
def test_requests_go_on_after_the_device_is_lost(losses, device, model, card, monkeypatch):
    prompts, request = ["Once upon a time", "In a hole in the ground"], {"max_tokens": 24, "temperature": 0}
    flags = ("--exact", "--speculate", "ngram")
    expected = [packwise("run", model, prompt, "--raw", "--temp", 0, "-n", 24, *flags).stdout for prompt in prompts]
    settings = {"FAULTY_FAULT": "lose", "FAULTY_LOSSES": losses, "FAULTY_AFTER": 120, "PACKWISE_GPU_TUNING": "basic"}
    for name, value in gpu.environment(**card, **settings).items():
        monkeypatch.setenv(name, str(value))
    with serve(model, "--device", "gpu", *flags, logs=True) as server, ThreadPoolExecutor() as pool:
        answers = pool.map(lambda prompt: server.fetch("/v1/completions", request | {"prompt": prompt}), prompts)
        texts = [json.loads(answer.text)["choices"][0]["text"] for answer in answers]
        assert [text.strip() for text in texts] == [text.strip() for text in expected]
        assert json.loads(server.fetch("/api/ps").text)["models"][0]["device"].startswith(device)
    assert sum("loaded again" in line for line in server.log) == losses


def test_a_kv_cache_that_outgrows_the_gpu_is_made_smaller(model, monkeypatch):
    """Each prompt's pages stay in the prefix cache, which by its own limit could take far more."""
    for name, value in gpu.environment(PACKWISE_GPU_MEMORY="400KB").items():
        monkeypatch.setenv(name, str(value))
    with serve(model, "--device", "gpu", logs=True) as server:
        for letter in "abcdefghijklmnopqrst":
            assert server.fetch("/v1/completions", {"prompt": letter * 8, "max_tokens": 1}).status == 200
        assert json.loads(server.fetch("/api/ps").text)["models"][0]["device"] != "the CPU"
    assert any(re.search(r"loaded again on llvmpipe.*out of memory", line) for line in server.log)
