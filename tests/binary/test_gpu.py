"""`--device gpu`: packed files on a GPU, and its limits. test_architectures.py has every family."""

import dataclasses
import json
import re
import sys

import gguf
import numpy as np
import pytest

from support import door, families, gpu, logits, mean_kl, packwise, tools, tuned

IDS = list(range(3, 1000, 27))
NO_DRIVER = {"VK_DRIVER_FILES": "/nonexistent.json", "LD_LIBRARY_PATH": "", "WGPU_BACKEND": "vulkan"}


def refusal(path, folder, *flags, **settings):
    message = gpu.run("logits", path, "--ids", "1,2", "-o", folder / "out.npy", *flags, code=1, **settings).stderr
    assert not (folder / "out.npy").exists()
    return message


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-qwen35moe"])
def test_k_quants_give_the_float32_logits(name, shaped):
    ours = gpu.logits(shaped(name), IDS, "--exact", "--step", len(IDS) - 2)
    assert mean_kl(logits(shaped(name), IDS, "--exact"), ours) < 1e-8


@pytest.mark.parametrize(("kind", "bound"), [("f16", 1e-6), ("q8_0", 2e-4), ("q4_0", 3e-2)])
def test_cache_types_cost_no_more_than_on_the_cpu(kind, bound, shaped):
    path, ids = shaped("tiny-llama"), IDS[:12]
    assert 0 < mean_kl(logits(path, ids, "--exact"), gpu.logits(path, ids, "--kv-type", kind)) < bound


def test_no_kernel_depends_on_the_size_of_a_subgroup(shaped):
    """lavapipe's subgroups are as wide as its vectors: four lanes in the other tests, and eight here."""
    arguments = (shaped("tiny-llama"), IDS[:3], "--exact")
    assert mean_kl(logits(*arguments), gpu.logits_and_log(*arguments, LP_NATIVE_VECTOR_WIDTH=256)[0]) < 1e-8


def test_generation_writes_the_same_text_as_the_cpu(shaped):
    arguments = ("run", shaped("tiny-qwen35moe"), "Once upon a time", "--raw", "--exact", "-n", 5, "--seed", 1)
    # The device sends only the largest logits, and a penalty needs more of them.
    for sampling in [("--temp", 0), ("--temp", 2, "--top-k", 3, "--repeat-penalty", 3)]:
        assert gpu.run(*arguments, *sampling).stdout == packwise(*arguments, *sampling).stdout != ""


def test_an_encoder_embeds_as_on_the_cpu(tmp_path):
    arguments = (gpu.converted(families.ENCODER, tmp_path), range(40), "--embedding", "--exact")
    np.testing.assert_allclose(gpu.logits(*arguments), logits(*arguments), atol=1e-4)


def test_side_inputs_cross_to_the_gpu_and_layers_that_share_a_cache_stay_together(tmp_path):
    path, ids = gpu.converted(families.CASES["gemma4"], tmp_path), range(9)
    # A quarter of the limit is held back, and the table of side inputs has 147 kB.
    roomy, tight = (int((path.stat().st_size - missing) / 0.75) for missing in (100_000, 250_000))
    ours, log = gpu.logits_and_log(path, ids, "--exact", PACKWISE_GPU_MEMORY=roomy)
    assert "the embedding and 0 of 4 layers" in log
    assert mean_kl(logits(path, ids, "--exact"), ours) < 1e-8
    assert "out of memory" in refusal(path, tmp_path, PACKWISE_GPU_MEMORY=tight)


def test_layers_that_do_not_fit_stay_on_the_cpu(shaped):
    path = shaped("tiny-qwen35moe")
    flags, memory = ("--exact", "--step", 7), int(0.9 * path.stat().st_size)
    ours, log = gpu.logits_and_log(path, IDS[:15], *flags, PACKWISE_GPU_MEMORY=memory)
    assert "the embedding and 2 of 4 layers left on the CPU" in log
    assert mean_kl(logits(path, IDS[:15], "--exact"), ours) < 1e-8


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "targets", "settings"),
    [
        ("qwen3", ["embed_tokens", "lm_head"], {}),
        ("qwen35moe", ["lm_head"], {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_lora_gives_the_logits_of_peft_even_across_a_split(name, targets, settings, tmp_path):
    base = tuned.base(name, tmp_path)
    model, ids = tuned.with_lora(base.load(), *targets, **settings), base.ids[:21]
    model.save_pretrained(tmp_path / "peft")
    expected, flags = door.run(model, ids), ("--exact", "--lora", tmp_path / "peft", "--step", len(ids) - 1)
    assert mean_kl(expected, gpu.logits(base.file, ids, *flags)) < 1e-8
    memory = int(1.4 * base.file.stat().st_size)
    ours, log = gpu.logits_and_log(base.file, ids, *flags, PACKWISE_GPU_MEMORY=memory)
    assert re.search(r"[12] of \d layers left on the CPU", log)
    assert mean_kl(expected, ours) < 1e-8


def test_exhausted_memory_is_an_error(shaped, tmp_path):
    path = shaped("tiny-llama")
    assert "before it holds the last layer" in refusal(path, tmp_path, PACKWISE_GPU_MEMORY="100KB")
    assert "such as 512MB" in refusal(path, tmp_path, PACKWISE_GPU_MEMORY="lots")
    long = ",".join("7" * 256)
    done = gpu.run("logits", path, "--ids", long, "-o", tmp_path / "out.npy", code=1, PACKWISE_GPU_MEMORY="2MB")
    assert re.search(r"out of memory with [\d.]+ MB in use", done.stderr)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(gpu.ON_CARD or sys.platform != "linux", reason="this needs lavapipe")
def test_auto_never_takes_a_software_adapter(shaped):
    ours, log = gpu.logits_and_log(shaped("tiny-llama"), IDS, device="auto")
    assert log == "running on the CPU: the only GPU is a software adapter\n"
    assert np.array_equal(ours, logits(shaped("tiny-llama"), IDS, "--device", "cpu"))


def test_a_decode_step_takes_few_dispatches_and_reads_the_weights_once(shaped):
    path = shaped("tiny-llama")
    one, four = (
        json.loads(gpu.run("bench", path, "-p", 0, "-n", width, "--width", width, "-r", 1, "--json").stdout)
        for width in [1, 4]
    )
    # Six for each of the four layers, and five for the embedding, the head and the count of passes.
    assert one["gpu_dispatches"] == four["gpu_dispatches"] == 6 * 4 + 5
    matrices = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2)
    assert one["gpu_weight_bytes"] == four["gpu_weight_bytes"] == matrices


def test_variants_of_the_kernels_can_be_pinned(shaped, tmp_path):
    path, tuning = shaped("tiny-llama"), "subgroups,int8,tiled-attention,f16"
    exact, flags = logits(path, IDS[:13], "--exact"), ("--step", 12)
    ours, _ = gpu.logits_and_log(path, IDS[:13], *flags, PACKWISE_GPU_TUNING=tuning)
    assert 1e-8 < mean_kl(exact, ours) < mean_kl(exact, logits(path, IDS[:13]))
    assert "any of mapped, subgroups" in refusal(path, tmp_path, PACKWISE_GPU_TUNING="fastest")


def test_a_gpu_is_chosen_by_name(shaped, tmp_path):
    path = shaped("tiny-llama")
    found = re.search("choose from: (.{8})", refusal(path, tmp_path, PACKWISE_GPU="no such card"))[1]
    done = gpu.run("bench", path, "-p", 0, "-n", 1, "-r", 1, "--json", PACKWISE_GPU=found.upper())
    assert f"running on {found}" in done.stderr
    assert json.loads(done.stdout)["decode_tok_s"] > 0
    if sys.platform == "linux":
        assert ("software adapter" in done.stderr) != gpu.ON_CARD


@tools.on_linux
def test_without_a_driver_only_the_gpu_is_refused(shaped, tmp_path):
    assert "no GPU was found" in refusal(shaped("tiny-llama"), tmp_path, **NO_DRIVER)
    ours, _ = gpu.logits_and_log(shaped("tiny-llama"), IDS, device="auto", **NO_DRIVER)
    assert np.array_equal(ours, logits(shaped("tiny-llama"), IDS))


def test_rows_and_heads_need_not_be_multiples_of_sixteen(tmp_path):
    case, sizes = families.CASES["llama"], {"hidden_size": 60, "intermediate_size": 41, "head_dim": 24}
    arguments = (
        gpu.converted(dataclasses.replace(case, settings=case.settings | sizes), tmp_path),
        range(12),
        "--exact",
    )
    assert mean_kl(logits(*arguments), gpu.logits(*arguments, "--step", 11)) < 1e-8


def test_a_shape_without_a_kernel_is_refused(tmp_path):
    case = families.CASES["qwen35"]
    path = gpu.converted(dataclasses.replace(case, settings=case.settings | {"linear_value_head_dim": 8}), tmp_path)
    assert re.search(r"a delta net whose keys and values are multiples .* and 8; use", refusal(path, tmp_path))
