"""`python -m packwise.launch`, with other projects' own command lines."""

import json
import os
import subprocess
import sys

import pytest
import torch

from support import ROOT, door


def launch(*arguments, cwd, code=0, paths=()):
    settings = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT / "python", *paths])), "HF_HUB_OFFLINE": "1"}
    settings["HF_DATASETS_CACHE"] = str(cwd / "datasets")
    command = [sys.executable, "-m", "packwise.launch", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | settings, capture_output=True, text=True, check=False)
    assert done.returncode == code, done.stderr[-3000:]
    return done


def test_scripts_and_modules_get_their_arguments_and_exit_codes_and_import_no_more(tmp_path):
    (tmp_path / "tool.py").write_text("import sys; print(sys.argv[1:], sys.theirs, 'torch' in sys.modules); exit(3)")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.theirs = 'kept'")
    for target in ("tool.py", "tool"):
        done = launch(target, "--exact", "a b", "-h", cwd=tmp_path, code=3, paths=[tmp_path / "site"])
        assert done.stdout.strip() == "['--exact', 'a b', '-h'] kept False"
    assert "'missing.py' is not a script" in launch("missing.py", cwd=tmp_path, code=1).stderr


def test_accelerates_child_process_trains_packed_with_trls_script(family_gguf, tmp_path):
    """The child's first import is of a library that packwise patches, and which imports transformers halfway."""
    path = family_gguf("qwen3")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.jsonl").write_text('{"text": "Locker 3 opens with 11."}\n' * 2)
    door.load(path).save_pretrained(tmp_path / "packed")
    (tmp_path / "train.py").write_text("""
import peft, transformers
assert hasattr(peft.tuners.tuners_utils.BaseTuner.merge_adapter, "__wrapped__")
print("checkpoint", transformers.AutoModelForCausalLM.from_pretrained("packed").lm_head.kind)
stock = transformers.Trainer.train
def train(trainer, *args, **kwargs):
    head = trainer.model.lm_head
    print("head", head.kind, head.exact, head.weight.dtype)
    return stock(trainer, *args, **kwargs)
transformers.Trainer.train = train
import runpy
runpy.run_module("trl.scripts.sft", run_name="__main__")
""")
    training = ["--model_name_or_path", path, "--dataset_name", "data", "--use_peft", "--output_dir", "adapter"]
    training += ["--max_steps", 1, "--use_cpu", "--bf16", "false"]
    done = launch("--exact", "accelerate", "launch", "--cpu", "train.py", *training, cwd=tmp_path)
    assert "checkpoint Q8_0" in done.stdout
    assert "head Q8_0 True torch.float32" in done.stdout
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        path
    )


def test_lm_eval_gives_the_dense_models_likelihoods(family_gguf, tmp_path):
    path, question = family_gguf("qwen3"), {"text": "Bees make", "choices": ["milk", "honey"], "answer": 1}
    (tmp_path / "questions.json").write_text(json.dumps([question]))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "questions.json"}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    model = ["--model", "hf", "--model_args", f"pretrained={path}", "--device", "cpu"]
    launch("--exact", "lm_eval", *model, "--tasks", "local.yaml", "--log_samples", "-o", "out", cwd=tmp_path)
    [samples] = tmp_path.glob("out/**/samples_*.jsonl")
    found = [float(response[0]) for response in json.loads(samples.read_text())["filtered_resps"]]

    dense, tokenizer, expected = door.load(path, dense=True), door.tokenizer(path), []
    for choice in question["choices"]:
        ids, start = tokenizer.encode(f"Bees make {choice}"), len(tokenizer.encode("Bees make"))
        logprobs = torch.tensor(door.run(dense, ids)).log_softmax(-1)
        expected.append(logprobs[range(start - 1, len(ids) - 1), ids[start:]].sum().item())
    assert found == pytest.approx(expected, abs=1e-3)
