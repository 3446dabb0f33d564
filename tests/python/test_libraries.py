"""peft, TRL and sentence-transformers on a packed model with float weights, each against the dense model."""

import numpy as np
import peft
import pytest
import torch
import transformers

import packwise
from support import awkward_files, door, logits, mean_kl, models, tuned
from support import packwise as command

IDS = list(range(3, 280, 23))

pytestmark = pytest.mark.filterwarnings("error:.*rounds activations")


def gradients(model):
    model(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ADAPTERS = {
    "dora": ("llama", {"use_dora": True}),
    "dora on conv1d": ("gpt2", {"use_dora": True, "fan_in_fan_out": True}),
    "modules_to_save": ("llama", {"modules_to_save": ["lm_head", "embed_tokens"]}),
    "trainable tokens": ("gemma3", {"trainable_token_indices": [3, 26]}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "experts": ("qwen35moe", EXPERTS),
    "interleaved experts": ("gpt-oss", EXPERTS),
}


@pytest.mark.filterwarnings("ignore:packwise unpacked")
@pytest.mark.parametrize("case", ADAPTERS)
def test_peft_trains_saves_and_merges_as_on_the_dense_model(family_gguf, case, tmp_path):
    path, settings = family_gguf(ADAPTERS[case][0]), ADAPTERS[case][1]
    bases = door.pair(path)
    footprint = bases[0].get_memory_footprint()
    ours, dense = (tuned.with_lora(model, **settings) for model in bases)
    expected, gradient = door.run(dense, IDS), gradients(dense)
    assert mean_kl(expected, door.run(ours, IDS)) < 1e-8
    assert (gradients(ours) - gradient).norm() < 1e-3 * gradient.norm()
    trained = sum(each.nbytes for each in ours.parameters() if each.requires_grad)
    assert ours.get_memory_footprint() < footprint + 1.1 * trained, "the base is still packed"

    ours.save_pretrained(tmp_path / "adapter")
    with door.enabled(exact=True, weights="float"):
        assert mean_kl(expected, door.run(peft.AutoPeftModel.from_pretrained(tmp_path / "adapter"), IDS)) < 1e-8
    packwise.save_gguf(ours, None, tmp_path / "merged.gguf")
    effect = mean_kl(expected, logits(path, IDS, "--exact"))
    assert mean_kl(expected, logits(tmp_path / "merged.gguf", IDS, "--exact")) < 0.02 * effect
    assert mean_kl(expected, door.run(ours.merge_and_unload(), IDS)) < 1e-8


@pytest.mark.filterwarnings("ignore:packwise unpacked", "ignore:Setting `save_embedding_layers`")
def test_an_adapter_keeps_the_rows_of_added_tokens(family_gguf, tmp_path):
    tokenizer = door.tokenizer(family_gguf("llama"))
    with door.enabled(exact=True, weights="float"):
        model = transformers.AutoModelForCausalLM.from_pretrained(family_gguf("llama"))
        tokenizer.add_tokens([f"<{number}>" for number in range(12)])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        for each in (model := tuned.with_lora(model), tokenizer):
            each.save_pretrained(tmp_path)
        loaded = peft.AutoPeftModel.from_pretrained(tmp_path)
    assert mean_kl(door.run(model, [299, *IDS]), door.run(loaded, [299, *IDS])) < 1e-8


def test_an_adapter_names_its_gguf_base_and_a_uint8_model_keeps_the_name_that_it_was_given(family_gguf, tmp_path):
    path = family_gguf("llama")
    model = door.load(path, exact=True)
    assert model.name_or_path == model.config.name_or_path == str(path.parent)
    (model := tuned.with_lora(model)).save_pretrained(tmp_path)
    with door.enabled(exact=True):
        loaded = peft.AutoPeftModel.from_pretrained(tmp_path)
    assert mean_kl(door.run(model, IDS), door.run(loaded, IDS)) < 1e-8


def test_transformers_own_adapter_methods_save_beside_packed_embeddings(family_gguf, tmp_path):
    model = door.load(family_gguf("llama"), exact=True, weights="float")
    model.add_adapter(peft.LoraConfig(target_modules=["embed_tokens", "lm_head"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    with door.enabled(exact=True, weights="float"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert len(door.packed_names(loaded)) == len(door.packed_names(model))
    assert mean_kl(door.run(model, IDS), door.run(loaded, IDS)) < 1e-8


def test_lora_on_experts_keeps_them_packed_and_runs_in_the_binary(family_gguf, tmp_path):
    path = family_gguf("qwen35moe")
    model = tuned.with_lora(door.load(path, exact=True, weights="float"), **EXPERTS)
    with door.never_dequantizing():
        assert gradients(model).any()
    packwise.save_gguf(model, None, tmp_path / "adapter.gguf", adapter=True)
    assert mean_kl(door.run(model, IDS), logits(path, IDS, "--exact", "--lora", tmp_path / "adapter.gguf")) < 1e-8


def test_an_adapter_of_a_multimodal_class_applies_to_its_language_model(family_gguf, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
    text = door.load(family_gguf("qwen35"), dense=True)
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text.config.to_dict(), vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).requires_grad_(False)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model = tuned.with_lora(model, "patch_embed.proj")
    model.save_pretrained(tmp_path / "peft")
    with pytest.warns(UserWarning, match=r"adapter on model\.visual.* is left out"):
        packwise.save_gguf(model, None, tmp_path / "adapter.gguf", adapter=True)
    for adapter in ("peft", "adapter.gguf"):
        ours = logits(family_gguf("qwen35"), IDS, "--exact", "--lora", tmp_path / adapter)
        assert mean_kl(door.run(model, IDS), ours) < 1e-8


SENTENCES = [f"Locker {number} opens with {number * 37 % 100}." for number in range(4)]


def trl_losses(method, model, path, folder, steps=3, resume=None):
    import datasets
    import trl

    rows = [{"text": text} for text in SENTENCES]
    if method == "DPO":
        rows = [{"prompt": text[:9], "chosen": text[9:], "rejected": "is empty."} for text in SENTENCES]
    settings = getattr(trl, f"{method}Config")(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=4,
        learning_rate=5e-3,
        logging_steps=1,
        save_steps=2,
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    trainer = getattr(trl, f"{method}Trainer")(
        model,
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=door.tokenizer(path),
        peft_config=peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train(resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl_gives_the_dense_losses_and_resumes(family_gguf, method, tmp_path):
    path = family_gguf("qwen3")
    ours, dense = door.pair(path)
    with door.never_dequantizing():
        losses = trl_losses(method, ours, path, tmp_path / "ours")
    assert losses[-1] < 0.97 * losses[0]
    assert losses == pytest.approx(trl_losses(method, dense, path, tmp_path / "dense"), rel=2e-3)
    again = door.load(path, exact=True, weights="float")
    resumed = trl_losses(method, again, path, tmp_path / "again", resume=str(tmp_path / "ours" / "checkpoint-2"))
    assert resumed == pytest.approx(losses, rel=1e-4)
    fast = trl_losses(method, door.load(path, weights="float"), path, tmp_path / "fast")
    assert fast == pytest.approx(losses, rel=0.05)


@pytest.fixture(scope="module")
def minilm():
    return models.checkpoint("sentence-transformers/all-MiniLM-L6-v2")


def sentence_model(source, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(source), device="cpu", local_files_only=True, **options)


def assert_same_embeddings(ours, expected, least=0.999):
    assert (
        torch.cosine_similarity(*(each.encode(SENTENCES, convert_to_tensor=True) for each in (ours, expected))).min()
        > least
    )


@pytest.mark.parametrize("weights", ["uint8", "float"])
def test_sentence_transformers_packs_saves_and_loads(minilm, weights, tmp_path):
    from sentence_transformers.sentence_transformer.modules import Dense

    model = sentence_model(minilm).append(Dense(384, 64))
    expected = sentence_model(minilm).append(model[-1])
    assert packwise.pack(model, "Q8_0", weights=weights).bytes_after < 26e6
    assert_same_embeddings(model, expected)
    model.save(str(tmp_path), create_model_card=False)
    loaded = sentence_model(tmp_path)
    assert door.packed_names(loaded) == door.packed_names(model)
    np.testing.assert_array_equal(loaded.encode(SENTENCES), model.encode(SENTENCES))


@pytest.mark.parametrize("weights", ["uint8", "float"])
def test_sentence_transformers_takes_a_pack_config(minilm, weights):
    model = sentence_model(minilm, model_kwargs={"quantization_config": packwise.PackConfig("Q8_0", weights=weights)})
    assert len(door.packed_names(model)) == 38
    assert_same_embeddings(model, sentence_model(minilm))


def test_sentence_transformers_takes_one_gguf_file_and_its_pooling(minilm, tmp_path):
    command("convert", minilm, "-o", tmp_path / "mean.gguf", "--type", "Q8_0")
    awkward_files.rewrite(tmp_path / "mean.gguf", tmp_path / "cls.gguf", {"bert.pooling_type": awkward_files.u32(2)})
    dense = sentence_model(minilm)
    with door.enabled(weights="float"):
        mean = sentence_model(tmp_path, model_kwargs={"gguf_file": "mean.gguf"})
        first = sentence_model(tmp_path / "cls.gguf")
    assert door.packed_names(mean)
    assert_same_embeddings(mean, dense)
    dense[1] = type(dense[1])(384, "cls")
    assert_same_embeddings(first, dense)

    pair = ("Where is it?", "In the locker.")
    assert dict(door.tokenizer(tmp_path / "mean.gguf")(*pair)) == dict(dense.tokenizer(*pair))
    assert "token_type_ids" in dense.tokenizer(*pair)
