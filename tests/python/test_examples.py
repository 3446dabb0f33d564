"""The programs in examples/, run as their docstrings say."""

import json
import os
import re
import runpy
import subprocess
import sys
import time
from importlib import resources

import psutil
import pytest
import safetensors.torch
import torch

import packwise
from support import ROOT, door, tools

EXAMPLES = ROOT / "examples"


@pytest.fixture
def command_line(monkeypatch):
    """Sets the arguments of an example that runs in this process, which saves importing torch again."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    yield lambda *arguments: monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
    packwise.disable()


@pytest.fixture
def example(command_line, capsys):
    """Runs an example, and gives the lines that it printed."""

    def run(name, *arguments):
        command_line(*arguments)
        capsys.readouterr()
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def test_inspect_activations(example, smollm2_q4_1):
    lines = example("inspect_activations", smollm2_q4_1)
    assert re.fullmatch(r"layer 29 .* predicts ' Paris'", lines[29])
    assert "Paris" not in lines[0]
    shares = {line.split("'")[1]: float(line.split()[1].rstrip("%")) for line in lines[30:]}
    assert "".join(shares) == "The capital of France is"
    assert shares[" France"] > shares[" of"] > 0


def test_evaluate_choices(example, smollm2_q4_1, tmp_path):
    choices = ["Buenos Aires", "Paris"]
    questions = [
        {"prompt": "The capital of Argentina is", "choices": choices, "answer": "Buenos Aires"},
        {"prompt": "The capital of France is", "choices": choices, "answer": "Paris"},
        {"prompt": "The capital of France is", "choices": choices, "answer": "Buenos Aires"},
    ]
    (tmp_path / "questions.jsonl").write_text("\r\n".join(map(json.dumps, questions)), "utf-8-sig")
    assert example("evaluate_choices", smollm2_q4_1, tmp_path / "questions.jsonl")[-1] == "accuracy 2/3"


def test_custom_decoding(example, smollm2_q4_1):
    assert "Lyon" in example("custom_decoding", smollm2_q4_1, "-n", 3)[0]


def test_pack_vision(example):
    lines = example("pack_vision", resources.files("skimage.data") / "coffee.png")
    assert lines[0].startswith("Packed 73 as Q4_K")
    assert "coffee.png: espresso" in lines[-1]


def test_pack_speech(example, tmp_path):
    sentence, path = "My sister is learning to play the piano.", tmp_path / "speech.wav"
    subprocess.run([tools.program("espeak-ng"), "-v", "en-us", "-s", "140", "-w", path, sentence], check=True)
    lines = example("pack_speech", path)
    assert lines[0].startswith("Packed 66 as Q8_0")
    assert lines[-1] == f"{path}: {sentence}"


def test_two_processes_under_torchrun_train_the_adapter_that_one_does(example, shaped, tmp_path):
    one, two, steps = tmp_path / "one", tmp_path / "two", ("--steps", 4)
    example("train_with_torchrun", shaped("tiny-llama"), one, *steps)
    # torch's own meeting place listens on every interface. These processes meet in files, and talk over loopback.
    private = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--local-addr", "127.0.0.1"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file", "--rdzv-endpoint", tmp_path / "agents"]
    program = [EXAMPLES / "train_with_torchrun.py", shaped("tiny-llama"), two, *steps]
    program += ["--init-method", (tmp_path / "workers").as_uri()]
    subprocess.run(list(map(str, torchrun + program)), env=os.environ | private, check=True, timeout=900)

    def losses(folder):
        history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
        return [entry["loss"] for entry in history if "loss" in entry]

    def learned(folder):
        """The matrices that began as zeros."""
        tensors = safetensors.torch.load_file(folder / "adapter_model.safetensors")
        return torch.cat([tensors[name].flatten() for name in sorted(tensors) if "lora_B" in name])

    assert losses(one)[-1] < losses(one)[0] - 0.3
    assert losses(two) == pytest.approx(losses(one), rel=1e-3)
    assert (learned(two) - learned(one)).norm() < 0.03 * learned(one).norm()


def test_two_ray_workers_map_the_file_and_give_the_result_of_one_process(command_line, shaped, tmp_path, capsys):
    path, main = shaped("tiny-llama"), runpy.run_path(str(EXAMPLES / "infer_with_ray.py"))["main"]
    completer, prompts = main.__globals__["Completer"], main.__globals__["PROMPTS"]

    class Watched(completer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            completions = self({"prompt": prompts})["completion"]
            [mapping] = [each for each in psutil.Process().memory_maps() if each.path == str(path)]
            (tmp_path / f"{os.getpid()}.json").write_text(json.dumps(mapping._asdict() | {"completions": completions}))
            # Otherwise the first worker could finish the job before the second has started.
            deadline = time.monotonic() + 600
            while len(list(tmp_path.glob("*.json"))) < 2 and time.monotonic() < deadline:
                time.sleep(0.1)

    main.__globals__["Completer"] = Watched
    command_line(path, "--workers", 2)
    main()
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith('{"prompt"')]

    tokenizer = door.tokenizer(path)
    tokenizer.pad_token = tokenizer.eos_token
    alone = completer(door.load(path), tokenizer, 8, torch.get_num_threads())
    assert rows == [{"prompt": each, "completion": alone({"prompt": [each]})["completion"][0]} for each in prompts]
    assert len({row["completion"] for row in rows}) > 1
    accounts = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
    assert [each["completions"] for each in accounts] == [[row["completion"] for row in rows]] * 2
    # Pages that are resident and not anonymous are the system's one copy of the file.
    assert all(each["rss"] > 0.9 * path.stat().st_size and each["anonymous"] == 0 for each in accounts)
