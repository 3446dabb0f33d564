"""`--lora` gives the logits of transformers with peft, and of llama.cpp."""

import json
import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import safetensors.numpy
import torch

from packwise import save_gguf
from support import door, families, llama_cpp, logits, mean_kl, packwise, refusal, tuned

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PATTERNS = {"rank_pattern": {"k_proj": 1, r"layers\.1\..*up_proj": 6}, "alpha_pattern": {r"0\.self_attn\.q_proj": 11}}
ADAPTERS = {
    # Queries and keys are reordered, and the head is a tensor of its own.
    "llama": (["embed_tokens", "lm_head"], PATTERNS | {"use_rslora": True}),
    # Value heads are reordered, in rows and in columns, and the gate and up projections are halves of a parameter.
    "qwen35moe": ([], {"target_parameters": [*EXPERTS["target_parameters"], "mlp.gate.weight"]}),
    # Several projections share a tensor.
    "phi3-long": ([], {}),
    "lfm2": ([], {}),
    # Matrices are transposed, and gpt-oss's gates alternate with its up projections.
    "gpt2": ([], {}),
    "gpt-oss": ([], EXPERTS | {"alpha_pattern": {"experts.down_proj": 0.5}}),
}
# What only a peft folder can hold: a tied head and table that part ways, and other tables.
FOLDER_ONLY = {
    "qwen3": ["lm_head"],
    "gpt2": ["wte", "wpe"],
    "gemma4": ["embed_tokens", "embed_tokens_per_layer", "lm_head"],
}


def adapt(name, folder, targets, settings):
    base = tuned.base(name, folder)
    model = tuned.with_lora(base.load(), *targets, **settings)
    model.save_pretrained(folder / "peft")
    expected = door.run(model, base.ids)
    assert mean_kl(expected, logits(base.file, base.ids, "--exact")) > 1e-3
    return SimpleNamespace(base=base, model=model, expected=expected, peft=folder / "peft", file=folder / "lora.gguf")


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    made = {}

    def get(name):
        if name not in made:
            made[name] = adapt(name, tmp_path_factory.mktemp("tiny"), *ADAPTERS[name])
            save_gguf(made[name].model, None, made[name].file, adapter=True)
        return made[name]

    return get


@pytest.fixture
def llama(adapters):
    return adapters("llama")


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_peft_folder_and_its_adapter_gguf_give_the_logits_of_peft(adapters, name):
    lora = adapters(name)
    for adapter in (lora.peft, lora.file):
        assert mean_kl(lora.expected, logits(lora.base.file, lora.base.ids, "--exact", "--lora", adapter)) < 1e-8
    _, peer = llama_cpp.logits(lora.base.file, families.TEXT, *llama_cpp.FLOAT32, "--lora", lora.file)
    assert mean_kl(lora.expected, peer) < lora.base.case.peer


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_merged_model_gives_the_logits_of_peft(adapters, name, tmp_path):
    lora = adapters(name)
    save_gguf(lora.model, lora.base.tokenizer, tmp_path / "merged.gguf")
    assert mean_kl(lora.expected, logits(tmp_path / "merged.gguf", lora.base.ids, "--exact")) < 1e-8
    assert np.array_equal(door.run(lora.model, lora.base.ids), lora.expected)


@pytest.mark.parametrize("name", FOLDER_ONLY)
def test_tables_and_tied_heads_are_adapted_from_a_folder_or_merged(name, tmp_path):
    lora = adapt(name, tmp_path, FOLDER_ONLY[name], {})
    assert mean_kl(lora.expected, logits(lora.base.file, lora.base.ids, "--exact", "--lora", lora.peft)) < 1e-8
    assert "output.weight" in save_gguf(lora.model, lora.base.tokenizer, tmp_path / "merged.gguf").written
    assert mean_kl(lora.expected, logits(tmp_path / "merged.gguf", lora.base.ids, "--exact")) < 1e-8
    with pytest.raises(ValueError, match=r"adds to \S*(lm_head|wte|embed_tokens).weight.*--lora"):
        save_gguf(lora.model, None, lora.file, adapter=True)
    assert not lora.file.exists()


def test_an_encoder_takes_an_adapter(tmp_path):
    model = tuned.with_lora(families.build(families.ENCODER, tmp_path), target_modules=["query", "output.dense"])
    packwise("convert", tmp_path, "-o", tmp_path / "base.gguf", "--type", "F32")
    model.save_pretrained(tmp_path / "peft")
    with torch.no_grad():
        expected = model(torch.arange(20)[None]).last_hidden_state.mean(1)
    ours = logits(tmp_path / "base.gguf", range(20), "--exact", "--embedding", "--lora", tmp_path / "peft")
    np.testing.assert_allclose(ours, expected, atol=1e-5)
    save_gguf(model, door.tokenizer(tmp_path / "base.gguf"), tmp_path / "merged.gguf")
    np.testing.assert_allclose(
        logits(tmp_path / "merged.gguf", range(20), "--exact", "--embedding"), expected, atol=1e-5
    )


def test_packed_logits_depend_on_neither_batch_nor_threads(adapters, tmp_path):
    lora, packed = adapters("qwen35moe"), tmp_path / "packed.gguf"
    packwise("convert", lora.base.file, "-o", packed, "--type", "Q8_0")
    paces = [("-t", 1), ("-t", 3, "--step", 1), ("-t", 2, "--step", 7)]
    first, *others = (logits(packed, lora.base.ids, "--lora", lora.file, *pace) for pace in paces)
    assert all(np.array_equal(first, other) for other in others)
    # Rounding sends a few tokens to other experts.
    assert np.median([mean_kl(*rows) for rows in zip(lora.expected, first, strict=True)]) < 0.01


def write_with_gguf_py(path, tensors, architecture="llama", alpha=6.0, **keys):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, shape in tensors.items():
        writer.add_tensor(name, np.random.default_rng(shape).normal(0, 0.1, shape).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


KEYS = {"blk.1.attn_k.weight.lora_a": (4, 64), "blk.1.attn_k.weight.lora_b": (64, 4)}
TOKENS = {"token_embd.weight.lora_a": (families.VOCABULARY, 2), "token_embd.weight.lora_b": (64, 2)}


@pytest.mark.parametrize("alpha", [6.0, 0.0])
def test_an_adapter_that_gguf_py_wrote_means_what_it_does_to_llama_cpp(llama, tmp_path, alpha):
    base, path = llama.base, write_with_gguf_py(tmp_path / "lora.gguf", KEYS | TOKENS, alpha=alpha)
    _, peer = llama_cpp.logits(base.file, families.TEXT, *llama_cpp.FLOAT32, "--lora", path)
    # llama.cpp rounds the inputs of float16 matrices to float16.
    assert mean_kl(peer, logits(base.file, base.ids, "--exact", "--lora", path)) < 1e-6
    assert mean_kl(peer, logits(base.file, base.ids, "--exact")) > 1e-3


def test_experts_that_were_adapted_one_by_one_are_stacked(tmp_path):
    """Before transformers 5, each expert was a module. These have adapters of different ranks, or none."""
    base, random, tensors = tuned.base("mixtral", tmp_path), np.random.default_rng(0), {}
    model = base.load()
    experts = model.model.layers[1].mlp.experts
    for expert, name, rank in [(0, "w1", 2), (4, "w1", 3), (4, "w3", 2), (5, "w2", 1)]:
        gate, up = experts.gate_up_proj.data[expert].chunk(2)
        matrix = {"w1": gate, "w3": up, "w2": experts.down_proj.data[expert]}[name]
        a, b = (random.normal(0, 0.2, shape).astype("f") for shape in [(rank, matrix.shape[1]), (len(matrix), rank)])
        matrix += torch.from_numpy(4 / rank * b @ a)
        module = f"base_model.model.model.layers.1.block_sparse_moe.experts.{expert}.{name}"
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    safetensors.numpy.save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 4}))
    ours = logits(base.file, base.ids, "--exact", "--lora", tmp_path / "adapter_model.safetensors")
    assert mean_kl(door.run(model, base.ids), ours) < 1e-8


def refused(lora, adapter, output):
    return refusal("logits", lora.base.file, "--ids", "1,2", "-o", output / "out.npy", "--lora", adapter)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (KEYS, {"architecture": "qwen2"}, "another model: its architecture is qwen2"),
        (KEYS, {"llama.block_count": 7}, "another model: its llama.block_count is 7"),
        (KEYS, {"adapter.alora.invocation_tokens": [1, 2]}, "sets adapter.alora.invocation_tokens"),
        (KEYS, {"alpha": float("nan")}, "NaN or infinity for blk.1.attn_k.weight"),
        (KEYS | {"blk.1.attn_k.weight.lora_b": (32, 4)}, {}, "blk.1.attn_k.weight.lora_b has the dimensions [4, 32]"),
        (KEYS | {"blk.2.attn_k.weight.lora_a": (4, 64)}, {}, "adds to blk.2.attn_k.weight"),
        (KEYS | {"blk.0.attn_k.weight.lora_a": (4, 64)}, {}, "only one of the two matrices for blk.0.attn_k.weight"),
        (KEYS | {"blk.0.attn_norm.weight": (64,)}, {}, "has blk.0.attn_norm.weight, which is no LoRA matrix"),
        ({}, {}, "holds no LoRA matrices"),
    ],
)
def test_an_adapter_gguf_that_does_not_fit_is_refused_by_name(llama, tmp_path, tensors, settings, message):
    assert message in refused(llama, write_with_gguf_py(tmp_path / "lora.gguf", tensors, **settings), tmp_path)


MODEL = "base_model.model.model."
TABLE = MODEL + "embed_tokens.base_layer.weight"


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"use_dora": True}, None, "use_dora = true"),
        ({"modules_to_save": ["lm_head"]}, None, 'modules_to_save = ["lm_head"]'),
        ({"bias": "all"}, None, 'bias = "all"'),
        ({"init_lora_weights": "pissa"}, None, 'init_lora_weights = "pissa"'),
        ({"peft_type": "IA3"}, None, 'peft_type = "IA3"'),
        ({"a_later_invention": 2}, None, "a_later_invention = 2"),
        ({"lora_alpha": "5"}, None, "lora_alpha is not a number"),
        ({"alpha_pattern": {"(": 1}}, None, 'alpha_pattern "(" is not'),
        (
            {},
            lambda tensors: tensors.pop(MODEL + "layers.0.mlp.up_proj.lora_B.weight"),
            "two matrices for model.layers",
        ),
        ({}, lambda tensors: tensors.update({MODEL + "norm.weight": np.ones(64, "f")}), "has model.norm.weight"),
        ({}, lambda tensors: tensors[TABLE][7].fill(1), "embed_tokens.base_layer.weight is not this model's"),
    ],
)
def test_a_peft_folder_that_is_more_than_lora_is_refused_by_name(llama, tmp_path, settings, change, message):
    config = json.loads((llama.peft / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | settings))
    tensors = safetensors.numpy.load_file(llama.peft / "adapter_model.safetensors")
    if change:
        change(tensors)
    safetensors.numpy.save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert message in refused(llama, tmp_path, tmp_path)


def test_the_copy_of_the_embeddings_in_a_folder_may_be_finer_than_the_base(llama, tmp_path):
    packwise("convert", llama.base.file, "-o", tmp_path / "packed.gguf", "--type", "Q4_0")
    pair = (logits(tmp_path / "packed.gguf", range(9), "--exact", "--lora", path) for path in (llama.peft, llama.file))
    assert mean_kl(*pair) < 1e-8


def test_what_is_not_this_models_adapter_is_refused(adapters, llama, tmp_path):
    assert "another model: it adds to transformer.h.0" in refused(llama, adapters("gpt2").peft, tmp_path)
    assert 'general.type is not "adapter"' in refused(llama, llama.base.file, tmp_path)
    assert "absent.gguf" in refused(llama, tmp_path / "absent.gguf", tmp_path)
    assert "without adapter_config.json" in refused(llama, tmp_path, tmp_path)
    shutil.copy(llama.peft / "adapter_config.json", tmp_path)
    assert "without adapter_model.safetensors" in refused(llama, tmp_path, tmp_path)
    safetensors.numpy.save_file(
        {f"{MODEL}layers.0.mlp.up_proj.lora_{factor}.weight": np.ones((2, 2), "f") for factor in "AB"},
        tmp_path / "adapter_model.safetensors",
    )
    assert "another model: its matrices for model.layers.0.mlp.up_proj" in refused(llama, tmp_path, tmp_path)
    assert "only one MODEL" in packwise("serve", llama.base.file, llama.file, "--lora", llama.file, code=2).stderr


def test_the_commands_that_measure_apply_the_adapter(llama, tmp_path):
    base, merged, text = llama.base.file, tmp_path / "merged.gguf", tmp_path / "text.txt"
    save_gguf(llama.model, llama.base.tokenizer, merged)
    text.write_text(families.TEXT * 3)

    def perplexity(*model):
        return json.loads(packwise("perplexity", *model, "-f", text, "--ctx", 64, "--exact", "--json").stdout)[
            "perplexity"
        ]

    assert perplexity(base, "--lora", llama.peft) == pytest.approx(perplexity(merged), rel=1e-4)
    assert perplexity(base) != pytest.approx(perplexity(merged), rel=1e-3)
    assert "one of the inputs" in refusal("imatrix", base, "-f", text, "-o", llama.file, "--lora", llama.file)
    assert "another model" in refusal("compare", base, base, "--lora", write_with_gguf_py(tmp_path / "x", KEYS, "gpt2"))
