"""Packing models that have no GGUF file: in place, and while a checkpoint loads."""

import copy
import json
import pickle
import weakref

import gguf
import psutil
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import packwise
from packwise import _packing
from support import door, families, mean_kl

IDS = list(range(3, 280, 7))
BIG_TABLE = {"vocab_size": 9000}
CASES = {
    "llama": families.Case("llama", BIG_TABLE | {"attention_bias": True, "intermediate_size": 256}),
    "tied": families.Case("gemma3_text", families.GEMMA3 | BIG_TABLE),
    "conv1d": families.Case("gpt2", families.GPT2 | BIG_TABLE, base=families.TOKENS),
    "experts": families.CASES["qwen35moe"],
    "mixtral": families.CASES["mixtral"],
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gives the folder of a case's checkpoint."""
    root = tmp_path_factory.mktemp("checkpoints")

    def folder(name):
        if not (root / name).exists():
            families.build(CASES[name], root / name)
        return root / name

    return folder


def load(folder, *args, auto=transformers.AutoModelForCausalLM, skip=(), **options):
    """Packed as it loads if a type is given."""
    if args:
        options["quantization_config"] = packwise.PackConfig(*args, skip=skip)
    return auto.from_pretrained(folder, **options)


def test_pack_picks_fitting_types_and_reports_the_rest():
    torch.manual_seed(0)
    shared = nn.Linear(64, 64)
    layers = [nn.Linear(256, 96), nn.Linear(96, 50), nn.Linear(50, 64), shared, shared]
    model = nn.Sequential(*layers, nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), nn.Linear(64, 40)).eval()
    x = torch.randn(2, 5, 256)
    with torch.no_grad():
        expected, report = model(x), packwise.pack(model, "Q4_K")
        assert 0 < (model(x) - expected).norm() < 0.1 * expected.norm()
    in_layer = ["5.self_attn.in_proj_weight", "5.self_attn.out_proj", "5.linear1", "5.linear2"]
    assert report.packed == {"0": "Q4_K"} | dict.fromkeys(["1", "3", "4", *in_layer, "6"], "Q5_0")
    assert "Left 2 dense: its rows of 50 values fill no block" in str(report)
    assert model[3].weight is model[4].weight
    assert report.bytes_after < report.bytes_before
    with pytest.raises(ValueError, match="not a GGUF type"):
        packwise.pack(model, "Q4_K_M")


def test_pack_keeps_a_tied_head_tied_and_takes_conv1d(tmp_path):
    case = families.Case("gpt2", families.GPT2 | {"vocab_size": 9000}, base=families.TOKENS)
    model, ids = families.build(case, tmp_path), list(range(40))
    expected, report = door.run(model, ids), packwise.pack(model, "Q8_0")
    assert list(report.skipped) == ["transformer.wpe"]
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.lm_head.weight.dtype == torch.uint8
    assert 0 < mean_kl(expected, door.run(model, ids)) < 1e-3


@pytest.mark.parametrize("name", CASES)
def test_a_packed_model_computes_what_gguf_py_reads_from_its_blocks(checkpoint, name):
    model, dense = load(checkpoint(name)), load(checkpoint(name), attn_implementation="eager")
    report = packwise.pack(model, "Q4_K", exact=True)
    for label, kind in report.packed.items():
        key = label if label in model.state_dict() else f"{label}.weight"
        values = torch.from_numpy(gguf.dequantize(model.get_parameter(key).numpy(), gguf.GGMLQuantizationType[kind]))
        values = values.T if name == "conv1d" and ".h." in key else values
        assert (values - dense.get_parameter(key)).norm() < 0.1 * values.norm()
        dense.get_parameter(key).data = values
    assert mean_kl(door.run(dense, IDS), door.run(model, IDS)) < 1e-8
    assert report.bytes_after < 0.3 * report.bytes_before


@pytest.mark.parametrize(("name", "dtype"), [*((name, torch.float32) for name in CASES), ("tied", torch.bfloat16)])
def test_packing_while_loading_equals_packing_afterwards(checkpoint, name, dtype):
    afterwards, streamed = load(checkpoint(name), dtype=dtype), load(checkpoint(name), "Q4_K", dtype=dtype)
    assert streamed.packing_report == packwise.pack(afterwards, "Q4_K")
    torch.testing.assert_close(streamed.state_dict(), afterwards.state_dict(), rtol=0, atol=0)
    expected = door.run(afterwards, IDS)
    for model in (streamed, pickle.loads(pickle.dumps(streamed))):
        assert (door.run(model, IDS) == expected).all()


def test_a_known_family_is_fused_unless_another_attention_was_asked_for(checkpoint):
    for options, calls in (({}, 0), ({"attn_implementation": "sdpa"}, 2)):
        model = load(checkpoint("llama"), "Q8_0", **options)
        with door.calls_of(type(model.model.layers[0].self_attn)) as seen:
            door.run(model, IDS)
        assert len(seen) == calls


def test_loading_holds_one_dense_weight_at_a_time_and_maps_none(checkpoint, tmp_path, monkeypatch):
    load(checkpoint("llama")).save_pretrained(tmp_path, max_shard_size="100KB")
    quantize, seen, alive, mapped = _packing.quantize_parameter, [], [], []

    def watched(model, name, weight, kind):
        seen.append(weakref.ref(weight))
        alive.append(sum(each() is not None for each in seen))
        if name.endswith("1.mlp.up_proj.weight"):
            mapped.append([each.path for each in psutil.Process().memory_maps() if str(tmp_path) in each.path])
        return quantize(model, name, weight, kind)

    monkeypatch.setattr(_packing, "quantize_parameter", watched)
    assert alive == [1] * len(load(tmp_path, "Q4_K").packing_report.packed) != []
    assert mapped == [[]]


def test_a_new_head_stays_dense_and_trains(checkpoint):
    auto = transformers.AutoModelForTokenClassification
    model = load(checkpoint("llama"), "Q8_0", auto=auto, num_labels=40)
    assert model.packing_report.skipped == {"score": "the checkpoint does not have it"}
    model(torch.tensor([IDS]), labels=torch.tensor([IDS]) % 40).loss.backward()
    assert model.score.weight.grad.norm() > 0


def test_a_checkpoint_may_hold_either_or_both_of_two_tied_weights(checkpoint, tmp_path):
    expected = door.run(load(checkpoint("tied"), "Q8_0"), IDS)
    tensors = safetensors.torch.load_file(checkpoint("tied") / "model.safetensors")
    (tmp_path / "config.json").write_text((checkpoint("tied") / "config.json").read_text())
    table = tensors.pop("model.embed_tokens.weight")
    for names in (["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]):
        safetensors.torch.save_file(tensors | {name: table.clone() for name in names}, tmp_path / "model.safetensors")
        model = load(tmp_path, "Q8_0")
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert (door.run(model, IDS) == expected).all()


def test_a_checkpoint_of_another_shape_is_refused(checkpoint):
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load(checkpoint("llama"), "Q8_0", vocab_size=9600)
    report = load(checkpoint("llama"), "Q8_0", vocab_size=9600, ignore_mismatched_sizes=True).packing_report
    assert list(report.skipped) == ["model.embed_tokens", "lm_head"]


def test_skip_takes_names_and_patterns_and_refuses_a_misspelling(checkpoint):
    report = load(checkpoint("tied"), "Q8_0", skip=["lm_head", "*.1.mlp"]).packing_report
    mlp = [f"model.layers.1.mlp.{part}_proj" for part in ("gate", "up", "down")]
    assert report.skipped == dict.fromkeys(["model.embed_tokens", "lm_head", *mlp], "it was skipped on request")
    assert "gate_proj and 2 more dense: it was skipped" in str(report)
    with pytest.raises(ValueError, match="'lm-head' names no module"):
        packwise.pack(load(checkpoint("tied")), skip="lm-head")


def test_a_weight_that_other_code_reads_stays_dense():
    """T5 casts activations to the type of one of its weights."""
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=99, d_model=64, d_ff=96, d_kv=16, num_layers=1, num_heads=4)
    model, ids = transformers.T5EncoderModel(config).eval(), torch.tensor([IDS]) % 99
    expected, report = model(ids).last_hidden_state, packwise.pack(model, "Q8_0")
    assert report.skipped["encoder.block.0.layer.1.DenseReluDense.wo"] == "its parent reads its weight"
    assert 0 < (model(ids).last_hidden_state - expected).norm() < 0.03 * expected.norm()


def test_a_weight_that_is_read_through_an_argument_stays_dense():
    class Head(nn.Module):
        def forward(self, x, table):
            return x @ table.weight.T

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.mixer, self.head = nn.Embedding(9000, 32), nn.Linear(32, 32), Head()

        def forward(self, ids):
            return self.head(self.mixer(self.table(ids).to(self.mixer.weight.device)), self.table)

    report = packwise.pack(Model(), "Q8_0")
    assert (list(report.packed), list(report.skipped)) == (["mixer"], ["table"])


def test_a_table_that_scales_its_rows_is_packed_unless_it_does_more():
    from transformers.models.bart.modeling_bart import BartScaledWordEmbedding
    from transformers.models.t5gemma2.modeling_t5gemma2 import T5Gemma2TextScaledWordEmbedding

    torch.manual_seed(0)
    model = nn.ModuleList(cls(9000, 32, 0, 3.0) for cls in (BartScaledWordEmbedding, T5Gemma2TextScaledWordEmbedding))
    expected = model[0](torch.tensor(IDS))
    assert list(packwise.pack(model, "Q8_0").packed) == ["0"]
    assert (model[0](torch.tensor(IDS)) - expected).norm() < 0.01 * expected.norm()


def test_a_failure_names_the_weight_and_changes_nothing():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight.data[-1, -1] = torch.inf
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"1\.weight: a weight that is NaN or infinite"):
        packwise.pack(model)
    torch.testing.assert_close(model.state_dict(), before)
    with pytest.raises(ValueError, match="cannot write it"):
        packwise.PackConfig("IQ1_S")


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_model_that_was_packed_as_it_loaded_saves_as_gguf(checkpoint, tmp_path, name):
    model = load(checkpoint(name), "Q8_0")
    packwise.save_gguf(model, transformers.AutoTokenizer.from_pretrained(checkpoint(name)), tmp_path / "saved.gguf")
    assert mean_kl(door.run(model, IDS), door.run(door.load(tmp_path / "saved.gguf"), IDS)) < 1e-6


def test_an_adapter_saves_and_loads_onto_a_model_that_packs_as_it_loads(checkpoint, tmp_path):
    import peft

    streamed = load(checkpoint("llama"), "Q8_0")
    assert json.loads(streamed.config.to_json_string())["quantization_config"]["kind"] == "Q8_0"

    tuned = peft.get_peft_model(streamed, peft.LoraConfig(init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path)
    assert (door.run(load(tmp_path, "Q8_0"), IDS) == door.run(tuned, IDS)).all()


@pytest.mark.parametrize("weights", ["uint8", "float"])
def test_torchs_own_transformer_is_packed_and_never_dequantized(weights):
    torch.manual_seed(0)
    dense = nn.Transformer(64, 2, 1, 1, 96, batch_first=True).eval()
    model, source, target = copy.deepcopy(dense), torch.randn(2, 5, 64), torch.randn(2, 3, 64)
    report = packwise.pack(model, "Q8_0", exact=True, weights=weights)
    assert (len(report.packed), report.skipped) == (10, {})
    assert report.bytes_after < 0.32 * report.bytes_before
    dense.load_state_dict(model.state_dict())
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    with torch.no_grad():
        with door.never_dequantizing():
            ours = model(source, target, **masks)
        torch.testing.assert_close(ours, dense(source, target, **masks), atol=1e-4, rtol=0)


def test_with_float_weights_one_that_other_code_reads_is_packed_too():
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=99, d_model=64, d_ff=96, d_kv=16, num_layers=1, num_heads=4)
    model, ids = transformers.T5EncoderModel(config).eval(), torch.tensor([IDS]) % 99
    expected, report = model(ids).last_hidden_state, packwise.pack(model, "Q8_0", weights="float")
    assert "encoder.block.0.layer.1.DenseReluDense.wo" in report.packed
    assert 0 < (model(ids).last_hidden_state - expected).norm() < 0.03 * expected.norm()


def test_misaligned_weights_are_packed_and_fused(checkpoint):
    """safetensors maps a file whose header is not padded, such as cross-encoder/ms-marco-MiniLM-L6-v2's, like this."""
    model, expected = load(checkpoint("llama")), door.run(load(checkpoint("llama"), "Q8_0"), IDS)
    for parameter in model.parameters():
        shifted = bytearray(1) + parameter.detach().numpy().tobytes()
        parameter.data = torch.frombuffer(shifted, dtype=torch.float32, offset=1).view(parameter.shape)
        assert parameter.data_ptr() % 4
    packwise.pack(model, "Q8_0")
    with door.calls_of(type(model.model.layers[0].self_attn)) as seen:
        assert (door.run(model, IDS) == expected).all()
    assert not seen
