"""Gradients through packed weights, and training on them."""

import os
import shutil

import psutil
import pytest
import torch
import transformers

from packwise import _native, _ops
from packwise._ops import heap
from support import door, mean_kl

IDS = torch.arange(3, 1000, 83)[None]


def train(model, folder, rows, steps):
    """The model with a LoRA adapter that stock peft and Trainer trained, and the loss at each step."""
    import peft

    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    settings = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=1e-2,
        activation_checkpointing=True,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train()
    return model.eval(), [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_lora_tracks_the_dense_run_and_reloads_onto_its_base(shaped, tmp_path):
    import peft

    path, rows = shaped("tiny-llama"), [list(range(start, start + 80, 10)) for start in (3, 500)]
    tuned, losses = train(door.load(path), tmp_path, rows, 12)
    _, dense_losses = train(door.load(path, dense=True), tmp_path, rows, 12)
    assert losses[-1] < 0.6 * losses[0]
    assert losses == pytest.approx(dense_losses, rel=0.03)

    tuned.save_pretrained(tmp_path / "adapter")
    reloaded = peft.PeftModel.from_pretrained(door.load(path), tmp_path / "adapter")
    assert (door.run(reloaded, rows[0]) == door.run(tuned, rows[0])).all()
    assert mean_kl(door.run(tuned, rows[0]), door.run(door.load(path), rows[0])) > 0.1


def test_what_takes_uint8_weights_for_values_says_what_to_do(shaped):
    import peft

    def tuned(**settings):
        return peft.get_peft_model(door.load(shaped("tiny-llama")), peft.LoraConfig(**settings))

    for attempt in (
        lambda: tuned(init_lora_weights=False).merge_and_unload(),
        lambda: tuned(use_dora=True),
        lambda: tuned(modules_to_save=["lm_head"]),
        lambda: tuned(trainable_token_indices=[3]),
        lambda: door.load(shaped("tiny-llama")).resize_token_embeddings(1100),
    ):
        with pytest.raises(RuntimeError, match='weights="float"'):
            attempt()


def input_gradient(model):
    embeddings = model.get_input_embeddings()(IDS).detach().requires_grad_()
    model(inputs_embeds=embeddings, labels=IDS).loss.backward()
    return embeddings.grad


@pytest.fixture(scope="module", params=["tiny-llama", "tiny-qwen35moe"])
def reference(request, shaped):
    """A file, and the input gradient of its dense model, which runs none of our code."""
    path = shaped(request.param)
    return path, input_gradient(door.load(path, dense=True, attn_implementation="eager"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_dense_models_input_gradient(reference, reentrant):
    path, expected = reference
    model = door.load(path, exact=True).train()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    runs = []
    model.model.layers[1].input_layernorm.register_forward_pre_hook(lambda *_: runs.append(1))
    assert (input_gradient(model) - expected).norm() < 1e-3 * expected.norm()
    assert len(runs) == 2


def test_the_backward_pass_holds_no_whole_dense_weight(reference, monkeypatch):
    (path, expected), slab, expanded, saved = reference, 4096, [], []
    model, dequantize = door.load(path, exact=True), _native.dequantize
    monkeypatch.setattr(_ops, "_CHUNK_VALUES", slab)
    monkeypatch.setattr(_native, "dequantize", lambda blocks, out: expanded.append(out) or dequantize(blocks, out))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        assert (input_gradient(model) - expected).norm() < 1e-3 * expected.norm()
    assert max(out.untyped_storage().nbytes() for out in expanded) == 4 * slab
    # What autograd keeps of a weight is its blocks, where they lie.
    homes = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    assert {x.untyped_storage().data_ptr() for x in saved if x.dtype == torch.uint8} & homes
    assert not {x.untyped_storage().data_ptr() for x in saved if x.dtype == torch.uint8} - homes


def test_eight_bit_activations_keep_the_gradients_direction(shaped):
    packed, dense = (input_gradient(door.load(shaped("tiny-llama"), dense=dense)) for dense in (False, True))
    assert torch.cosine_similarity(packed.flatten(), dense.flatten(), 0) > 0.995


@pytest.mark.parametrize("method", ["prompt", "embedding"])
def test_prompt_tuning_and_an_embeddings_adapter_get_the_dense_gradients(shaped, method):
    import peft

    gradients = []
    for options in ({"exact": True}, {"dense": True}):
        settings = peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
        if method == "embedding":
            settings = peft.LoraConfig(target_modules=["embed_tokens", "lm_head"], init_lora_weights=False)
        base = door.load(shaped("tiny-llama"), **options)
        torch.manual_seed(0)
        model = peft.get_peft_model(base, settings)
        model(input_ids=IDS, labels=IDS).loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()


def test_an_adapter_that_would_add_to_the_blocks_is_refused(shaped):
    import peft

    settings = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(door.load(shaped("tiny-qwen35moe")), settings)
    with pytest.raises(ValueError, match="Adapt only linear modules"):
        model(IDS)


def test_the_heap_is_trimmed_only_as_memory_grows(monkeypatch):
    sizes, trims = iter([900, 500, 540, 100, 600, 550]), []
    monkeypatch.setattr(heap, "_private_bytes", lambda: next(sizes) << 20)
    monkeypatch.setattr(heap, "_malloc_trim", trims.append)
    monkeypatch.setattr(heap, "_peak_needed", 0)
    blocks, x, counts = torch.zeros(1024, 34, dtype=torch.uint8), torch.ones(64, 32), []
    _ops.matmul(x, blocks, "Q8_0")
    for _ in range(4):
        _ops.matmul(x.requires_grad_(), blocks, "Q8_0")
        counts.append(len(trims))
    assert counts == [1, 1, 1, 2]


@pytest.mark.parametrize("weights", ["uint8", "float"])
def test_ddp_leaves_the_mapped_pages_shared(shaped, tmp_path, monkeypatch, weights):
    """Its first broadcast writes to every parameter that it takes, even in a group of one."""
    import peft

    path = shutil.copy(shaped("tiny-llama"), tmp_path / "model.gguf")
    model = peft.get_peft_model(door.load(path, weights=weights), peft.LoraConfig(target_modules="all-linear"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        torch.nn.parallel.DistributedDataParallel(model)(IDS, labels=IDS).loss.backward()
        if weights == "float":
            # This wrapper hides the list of what to leave out, so the weights are broadcast, and stay packed.
            torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(model))
            torch.distributed.broadcast(model.lm_head.weight.detach(), 0)
            assert model.get_memory_footprint() < 1.5 * os.path.getsize(path)
    finally:
        torch.distributed.destroy_process_group()
    [mapping] = [each for each in psutil.Process().memory_maps() if each.path == str(path)]
    assert mapping.anonymous == 0 < mapping.rss
