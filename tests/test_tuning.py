"""Training on packed weights, and packing models that have no GGUF file."""

import pytest
import torch
import transformers
from torch import nn

import packwise
from support import door, families, mean_kl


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


def test_saving_or_merging_a_packed_model_says_what_to_do(shaped, tmp_path):
    import peft

    with pytest.raises(ValueError, match=r"GgufConfig\(dequantize=True\)"):
        door.load(shaped("tiny-llama")).save_pretrained(tmp_path)
    tuned = peft.get_peft_model(door.load(shaped("tiny-llama")), peft.LoraConfig(init_lora_weights=False))
    with pytest.raises((RuntimeError, ValueError)):
        tuned.merge_and_unload()


def test_pack_picks_fitting_types_and_reports_the_rest():
    torch.manual_seed(0)
    shared = nn.Linear(64, 64)
    layers = [nn.Linear(256, 96), nn.Linear(96, 50), nn.Linear(50, 64), shared, shared]
    model = nn.Sequential(*layers, nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), nn.Linear(64, 40)).eval()
    x = torch.randn(2, 5, 256)
    with torch.no_grad():
        expected, report = model(x), packwise.pack(model, "Q4_K")
        assert 0 < (model(x) - expected).norm() < 0.1 * expected.norm()
    assert report.packed == {"0": "Q4_K", "1": "Q5_0", "3": "Q5_0", "4": "Q5_0", "6": "Q5_0"}
    assert "Left 2 dense: its rows of 50 values fill no block" in str(report)
    assert report.skipped["5.linear1"] == "its parent reads its weight"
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
