"""On a Mac, packwise chooses every kernel that transformers' own GGUF loader does.

No Mac is involved. MPS claims to be there, tensors that are sent to it stay on the CPU, and the Hub's kernels are
stand-ins that record their use.
"""

from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.integrations.gguf import kernels
from transformers.quantizers import quantizer_gguf

import packwise
from packwise._integrations import hf
from support import door, families, gpu, mean_kl
from support.devices import DEVICE, running_as

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the stand-in takes CPU tensors")

IDS = list(range(3, 288, 24))


@pytest.fixture
def mac(monkeypatch):
    seen = SimpleNamespace(devices=[], layers=[], attention=[])
    set_attention = transformers.PreTrainedModel.set_attn_implementation

    def plan(model, device_map, *_):
        seen.devices.append(str(device_map[""]))
        return {"": "cpu"}

    def choose_attention(model, name, *args, **kwargs):
        seen.attention.append(name)
        set_attention(model, "sdpa" if name.startswith("ggml-org/") else name, *args, **kwargs)
        model.config._attn_implementation_internal = name

    with running_as("mps") as seen.library:
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        monkeypatch.setattr(quantizer_gguf, "is_torch_mps_available", lambda: True)
        monkeypatch.setattr(kernels, "_gguf_kernel", seen.library)
        monkeypatch.setattr(kernels, "kernel_can_read", lambda _: True)
        monkeypatch.setattr(kernels, "kernelize_ggml_layers", lambda model: seen.layers.append(type(model)))
        monkeypatch.setattr(transformers.modeling_utils, "_get_device_map", plan)
        monkeypatch.setattr(transformers.PreTrainedModel, "set_attn_implementation", choose_attention)
        sdpa = transformers.AttentionInterface()["sdpa"]
        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "ggml-org/ggml-attn", sdpa)
        mask = transformers.AttentionMaskInterface()["sdpa"]
        monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "ggml-org/ggml-attn", mask)
        yield seen


def launches(mac, model, tokens):
    mac.library.calls.clear()
    return door.run(model, IDS[:tokens]), dict(mac.library.calls)


@pytest.mark.parametrize("weights", ["uint8", "float"])
@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_the_device_layers_attention_and_launches_are_those_of_stock_transformers(family_gguf, mac, name, weights):
    path = family_gguf(name)
    stock = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)
    ours = door.load(path, weights=weights)
    assert mac.devices == ["mps", "mps"]
    assert mac.layers == [type(stock), type(ours)]
    assert ours.config._attn_implementation == stock.config._attn_implementation == "ggml-org/ggml-attn"
    assert ours.use_kernels == stock.use_kernels
    assert not any(type(module.forward).__module__.startswith("packwise") for module in ours.modules())

    (logits, calls), (expected, stock_calls) = launches(mac, ours, 1), launches(mac, stock, 1)
    assert calls == stock_calls
    assert mean_kl(expected, logits) < 1e-8
    # For a prompt, stock unpacks each matrix, where the library has a GEMM on blocks.
    logits, prefill_calls = launches(mac, ours, 12)
    assert prefill_calls == calls
    assert mean_kl(door.run(door.load(path, dense=True), IDS), logits) < 1e-8
    assert all(getattr(module, "output_order", None) is None for module in ours.modules())


def test_training_and_exactness_do_without_the_kernels_that_cannot_serve_them(family_gguf, mac):
    model = door.load(family_gguf("qwen35"))
    assert model.train().config._attn_implementation == "packwise"
    assert model.eval().config._attn_implementation == "ggml-org/ggml-attn"
    packwise.set_exact(model)
    assert "mul_mat_vec" not in launches(mac, model, 12)[1]
    assert door.load(family_gguf("qwen35"), exact=True).config._attn_implementation == "packwise"


def test_a_type_without_a_kernel_is_dense_as_in_stock_transformers(mac, tmp_path):
    model = door.load(gpu.converted(families.CASES["qwen3"], tmp_path, "Q5_0"))
    assert door.packed_names(model) == {"model.embed_tokens", "lm_head"}, "these are Q8_0"


def test_without_the_library_or_on_request_the_model_stays_on_the_cpu(family_gguf, mac, monkeypatch):
    door.load(family_gguf("qwen35"), device_map="cpu")
    monkeypatch.setattr(hf, "metal_kernels", lambda: (False, 8))
    assert door.packed_names(door.load(family_gguf("qwen35")))
    assert (mac.devices, mac.layers) == (["cpu"], [])
    with pytest.warns(UserWarning, match="on MPS the model is dense"):
        assert not door.packed_names(door.load(family_gguf("qwen35"), device_map="mps"))
