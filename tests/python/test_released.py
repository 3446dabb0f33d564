"""What was released keeps working: the public API, and the pickles in `released`."""

import importlib
import inspect
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import packwise
from packwise import _compat
from packwise._modules import PackedLinear
from support import ROOT, door, mean_kl

RELEASED = Path(__file__).parent / "released"
IDS = list(range(100, 124))
# The stored logits are rounded to float16, and kernels have changed their rounding since.
TOLERANCE = 1e-4

SIGNATURES = {
    "enable": lambda *, exact=False: None,
    "disable": lambda: None,
    "pack": lambda model, kind="Q4_K", *, exact=False, skip=(): None,
    "PackConfig": lambda kind="Q4_K", *, exact=False, skip=(), quant_method="packwise": None,
    "save_gguf": lambda model, tokenizer, path, *, adapter=False, kind=None: None,
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_released_call_still_binds(name):
    released = inspect.signature(SIGNATURES[name]).parameters
    present = inspect.signature(getattr(packwise, name)).parameters
    assert name in packwise.__all__
    kept = [each.replace(annotation=each.empty) for each in present.values() if each.name in released]
    assert kept == list(released.values())
    for added in (each for each in present.values() if each.name not in released):
        assert (added.kind, added.default is added.empty) == (added.KEYWORD_ONLY, False)


def test_the_released_operators_and_module_attributes():
    model = torch.nn.Sequential(torch.nn.Linear(64, 32))
    report = packwise.pack(model, "Q8_0")
    assert {"packed", "skipped", "bytes_before", "bytes_after"} <= vars(report).keys()
    assert (model[0].weight.dtype, model[0].kind, model[0].dequantize().shape) == (torch.uint8, "Q8_0", (32, 64))
    schemas = [str(getattr(torch.ops.packwise, name).default._schema) for name in ("matmul", "gather", "dequantize")]
    assert schemas == [
        "packwise::matmul(Tensor x, Tensor blocks, str kind, bool exact=False) -> Tensor",
        "packwise::gather(Tensor blocks, str kind, Tensor indices) -> Tensor",
        "packwise::dequantize(Tensor blocks, str kind) -> Tensor",
    ]


def test_every_stored_name_is_found():
    for module, names in _compat.STORED_NAMES.items():
        for name in names:
            assert callable(getattr(importlib.import_module(f"packwise.{module}"), name))


@pytest.mark.parametrize("name", ["by-value.pt", "by-reference.pt"])
def test_a_stored_llama_runs_fused_and_pickles_again(name, monkeypatch):
    monkeypatch.chdir(RELEASED)
    stored = torch.load(name, weights_only=False)
    with door.calls_of(PackedLinear) as calls:
        logits = door.run(stored["model"], IDS)
    assert len(calls) <= 1, "only the head runs outside the fused layers"
    assert mean_kl(torch.as_tensor(stored["logits"]).reshape(len(IDS), -1), logits) < TOLERANCE
    assert (door.run(pickle.loads(pickle.dumps(stored["model"])), IDS) == logits).all()


@pytest.mark.filterwarnings("ignore:.*was moved or changed")
def test_stored_experts_adapters_caches_configs_and_reports():
    stored = torch.load(RELEASED / "others.pt", weights_only=False)
    for name, model in stored["models"].items():
        assert mean_kl(stored["logits"][name], door.run(model, IDS)[-4:]) < TOLERANCE, name
    with torch.no_grad():
        step = stored["models"]["hybrid experts"](torch.tensor([IDS[-1:]]), cache=stored["cache"]).logits[0]
    assert mean_kl(stored["logits"]["hybrid experts"][-1:], step) < TOLERANCE

    tuned = stored["models"]["scaled embedding with LoRA"]
    tuned(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.backward()
    assert all(each.grad.any() for each in tuned.parameters() if each.requires_grad)
    assert any(name.endswith("embed_tokens.weight") for name in tuned._ddp_params_and_buffers_to_ignore)

    assert stored["config"].to_dict() == packwise.PackConfig("Q6_K", exact=True, skip="lm_head").to_dict()
    assert str(stored["models"]["PackConfig"].packing_report).startswith("Packed 4 as Q4_0")
    assert str(stored["saved"]).endswith("tensors and wrote none.")


def test_a_process_that_has_not_imported_packwise_loads_them():
    script = """
import torch
for name in ["others.pt", "by-value.pt", "by-reference.pt"]:
    stored = torch.load(name, weights_only=False)
    for model in stored.get("models", {"": stored.get("model")}).values():
        print(model.generate(torch.tensor([[100, 101]]), min_new_tokens=2, max_new_tokens=2).shape[1])
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=RELEASED, env=environment, capture_output=True, text=True, check=False
    )
    assert done.stdout.split() == ["4"] * 5, done.stderr
