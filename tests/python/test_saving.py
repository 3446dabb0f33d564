"""`save_gguf` writes the model that is in memory, and leaves alone what that still shares with its file."""

import filecmp
import os
import re
import runpy
import shutil
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers

import packwise as library
from packwise import save_gguf
from support import ROOT, awkward_files, door, families, llama_cpp, logits, mean_kl, packwise, tuned, wide_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = list(range(3, 250, 7))


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    made = {}

    def get(name):
        if name not in made:
            base = made[name] = tuned.base(name, tmp_path_factory.mktemp("tiny"))
            base.packed = base.file.with_name("packed.gguf")
            packwise("convert", base.file, "-o", base.packed, "--type", "Q4_0")
        return made[name]

    return get


@pytest.fixture
def llama(bases):
    return bases("llama-factors")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def tensors(path):
    return {tensor.name: (tensor.tensor_type.name, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors}


def keys(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items() if "GGUF." not in name}


def differences(first, second):
    return {name for name in first | second if first.get(name) != second.get(name)}


def distance(model, path):
    return mean_kl(door.run(model, IDS), logits(path, IDS, "--exact"))


def types(path):
    return {name: kind for name, (kind, _) in tensors(path).items()}


AWKWARD = ["llama-factors", "qwen35moe", "gpt-oss", "gpt2", "gemma4"]


@pytest.mark.parametrize("name", AWKWARD)
def test_an_untouched_model_is_its_file_again(bases, name, out):
    base = bases(name)
    for options in [{}, {"dtype": torch.bfloat16}, {"dense": True, "dtype": torch.bfloat16}]:
        assert not save_gguf(door.load(base.packed, **options), base.tokenizer, out).written
        assert out.read_bytes() == base.packed.read_bytes()


@pytest.mark.parametrize("name", AWKWARD)
def test_a_model_without_a_file_is_converted_or_keeps_its_blocks(bases, name, out):
    base = bases(name)
    model, tokenizer = base.load(), transformers.PreTrainedTokenizerFast.from_pretrained(base.checkpoint)
    save_gguf(model, tokenizer, out, kind="Q4_0")
    # torch and Rust round an exponential differently.
    assert {name for name in differences(tensors(out), tensors(base.packed)) if "ssm_a" not in name} == set()
    assert differences(keys(out), keys(base.packed)) <= {"general.name"}
    library.pack(model, "Q4_0", exact=True)
    assert "Q4_0" in save_gguf(model, tokenizer, out).written.values()
    assert distance(model, out) < 1e-8


@pytest.mark.filterwarnings("error:.*could not run the base")
@pytest.mark.parametrize("name", AWKWARD)
def test_kind_same_keeps_the_types_and_the_change(bases, name, out):
    base = bases(name)
    model = tuned.with_lora(door.load(base.packed, exact=True), size=0.01)
    saved = save_gguf(model, base.tokenizer, out, kind="same")
    assert (types(out), keys(out)) == (types(base.packed), keys(base.packed))
    assert differences(tensors(out), tensors(base.packed)) <= saved.written.keys()
    assert saved.retained == pytest.approx(1, abs=0.15)
    assert "of the change survived" in str(saved)
    assert distance(model, out) < mean_kl(logits(base.file, IDS, "--exact"), logits(base.packed, IDS, "--exact"))


@pytest.mark.parametrize("kind", ["Q4_K_M", "IQ3_S", "Q8_0", "BF16"])
def test_a_change_of_any_size_survives_in_any_type(wide, tmp_path, out, kind):
    packwise("convert", wide / "f16.gguf", "-o", file := tmp_path / "base.gguf", "--type", kind)
    model, name = door.load(file, dense=True), "blk.0.ffn_up.weight"
    weight, before = model.model.layers[0].mlp.up_proj.weight, wide_model.read(file)[name][1]
    step = np.linalg.norm(before - wide_model.read(wide / "f16.gguf")[name][1])
    direction = np.random.default_rng(0).standard_normal(before.shape, np.float32)
    for size in (0.2, 1, 5):
        change = direction * (size * step / np.linalg.norm(direction))
        weight.data = torch.from_numpy(before + change)
        saved = save_gguf(model, None, out, kind="same")
        moved = wide_model.read(out)[name][1] - before
        assert (moved * change).sum() / (change**2).sum() == pytest.approx(saved.retained, abs=1e-3)
        assert saved.retained == pytest.approx(1, abs=0.12)
        assert np.linalg.norm(moved - change) < (0.75 if size < 1 else 1.25) * step


def test_kind_same_is_closer_if_its_base_can_read_text_and_warns_if_not(llama, tmp_path, out):
    tokenless = {"tokenizer.ggml.model": ("none", gguf.GGUFValueType.STRING, None)}
    awkward_files.rewrite(llama.packed, tmp_path / "tokenless.gguf", tokenless)
    model = tuned.with_lora(door.load(tmp_path / "tokenless.gguf", exact=True), size=0.01)
    with pytest.warns(UserWarning, match="could not run the base on text"):
        assert save_gguf(model, None, out, kind="same").retained == pytest.approx(1, abs=0.15)
    without_text = mean_kl(door.run(model, IDS), door.run(door.load(out, exact=True), IDS))
    save_gguf(tuned.with_lora(door.load(llama.packed, exact=True), size=0.01), None, out, kind="same")
    assert distance(model, out) < without_text


def test_kind_same_writes_the_same_bytes_on_any_threads(bases, out, monkeypatch):
    model, files = tuned.nudged(door.load(bases("qwen35moe").packed, dense=True), 0.001), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert "blk.0.ffn_up_exps.weight" in save_gguf(model, None, out, kind="same").written
        files.append(out.read_bytes())
    assert files[0] == files[1]


def test_a_save_that_loses_the_change_says_so(llama, out):
    model = tuned.with_lora(door.load(llama.packed, exact=True), size=0.003)
    with pytest.warns(UserWarning, match=r'Only \d+% of what training changed survives.*kind="same"'):
        assert save_gguf(model, llama.tokenizer, out, kind="Q4_0").retained < 0.2
    with pytest.raises(ValueError, match="GGUF file that the model was loaded from"):
        save_gguf(llama.load(), llama.tokenizer, out, kind="same")


def test_kind_same_takes_new_tokens(llama, out):
    model = door.load(llama.packed, dense=True)
    model.resize_token_embeddings(families.VOCABULARY + 8, mean_resizing=False)
    save_gguf(model, llama.tokenizer, out, kind="same")
    assert types(out) == types(llama.packed)
    old = logits(llama.packed, IDS, "--exact")
    assert np.array_equal(logits(out, IDS, "--exact")[:, : families.VOCABULARY], old)


def test_a_checkpoint_that_was_packed_as_it_loaded_saves_with_its_adapter(bases, out):
    base = bases("qwen35moe")
    model = tuned.with_lora(
        base.load(quantization_config=library.PackConfig("Q8_0", exact=True)), target_modules=["q_proj"]
    )
    assert save_gguf(model, base.tokenizer, out).written["blk.0.ffn_up_exps.weight"] == "Q8_0"
    assert distance(model, out) < 1e-3


@pytest.mark.parametrize(("name", "target"), [("llama-factors", "q_proj"), ("qwen35", "out_proj"), ("gpt2", "c_attn")])
def test_a_small_change_to_a_packed_model_survives_and_nothing_else_changes(bases, name, target, out, tmp_path):
    base = bases(name)
    model = tuned.with_lora(door.load(base.packed, exact=True), target_modules=[target], size=0.003)
    saved = save_gguf(model, base.tokenizer, out)
    assert differences(tensors(out), tensors(base.packed)) == saved.written.keys()
    assert set(saved.written.values()) == {"F16"}
    assert len(saved.written) == 2
    assert keys(out) == keys(base.packed)
    assert distance(model, out) < 0.01 * distance(model, base.packed)

    save_gguf(model, base.tokenizer, tmp_path / "lora.gguf", adapter=True)
    assert mean_kl(door.run(model, IDS), logits(base.packed, IDS, "--exact", "--lora", tmp_path / "lora.gguf")) < 1e-10


@pytest.mark.parametrize(("size", "kind"), [(0.1, "Q8_0"), (1e-3, "F16"), (1e-6, "F32")])
def test_a_trained_matrix_gets_the_smallest_type_that_keeps_its_change(llama, out, size, kind):
    torch.manual_seed(0)
    model = door.load(llama.packed, dense=True).requires_grad_(False)
    model.model.layers[1].self_attn.k_proj.requires_grad_(True)
    model.model.norm.requires_grad_(True)
    saved = save_gguf(tuned.nudged(model, size), None, out)
    assert saved.written == {"blk.1.attn_k.weight": kind, "output_norm.weight": "F32"}


def test_an_update_is_not_lost_in_a_bfloat16_checkpoint(llama, out):
    model = tuned.with_lora(llama.load(dtype=torch.bfloat16), target_modules=["v_proj"], size=1e-4)
    written = save_gguf(model, llama.tokenizer, out).written
    assert (written["blk.0.attn_v.weight"], written["blk.0.attn_k.weight"]) == ("F32", "BF16")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head", "norm"]}, "model.norm.weight"),
        ({"bias": "all"}, "q_proj.bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "q_proj.weight"),
        ({"trainable_token_indices": [3, 10]}, "trainable_token_indices"),
    ],
)
def test_what_an_adapter_gguf_cannot_hold_is_refused_by_name_and_merges(bases, settings, named, out):
    base = bases("llama")
    model = tuned.with_lora(door.load(base.file, dense=True), target_modules=["q_proj"], **settings)
    with pytest.raises(ValueError, match=named):
        save_gguf(model, None, out, adapter=True)
    assert not out.exists()
    save_gguf(model, None, out)
    assert distance(model, out) < 1e-8


def test_the_active_adapters_are_saved_together(llama, out):
    import peft

    model = tuned.with_lora(door.load(llama.packed, exact=True))
    for name in ["second", "idle"]:
        model.add_adapter(name, peft.LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    save_gguf(model, None, out, adapter=True)
    assert mean_kl(door.run(model, IDS), logits(llama.packed, IDS, "--exact", "--lora", out)) < 1e-8
    with model.disable_adapter():
        assert not save_gguf(model, None, out).written


def test_an_adapter_with_a_packed_table_saves_and_reloads_in_peft_and_in_the_binary(llama, tmp_path, out):
    import peft

    model = tuned.with_lora(door.load(llama.packed, exact=True), "embed_tokens")
    model.save_pretrained(tmp_path / "peft")
    reloaded = peft.PeftModel.from_pretrained(door.load(llama.packed, exact=True), tmp_path / "peft")
    assert np.array_equal(door.run(reloaded, IDS), door.run(model, IDS))
    assert mean_kl(door.run(model, IDS), logits(llama.packed, IDS, "--exact", "--lora", tmp_path / "peft")) < 1e-8
    save_gguf(reloaded, None, out)
    assert tensors(out)["output.weight"] == tensors(llama.packed)["token_embd.weight"]
    assert distance(model, out) < 0.01 * distance(model, llama.packed)


def test_an_adapter_that_is_tied_like_its_table_keeps_the_head_tied(llama, tmp_path, out):
    model = tuned.with_lora(
        door.load(llama.file, exact=True), target_modules=["embed_tokens"], ensure_weight_tying=True
    )
    assert list(save_gguf(torch.compile(model, backend="eager"), None, out).written) == ["token_embd.weight"]
    assert distance(model, out) < 1e-8
    model.save_pretrained(tmp_path / "peft")
    assert mean_kl(door.run(model, IDS), logits(llama.file, IDS, "--exact", "--lora", tmp_path / "peft")) < 1e-8


def test_another_peft_method_merges_into_a_packed_model(llama, out):
    import peft

    config = peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])
    model = tuned.nudged(peft.get_peft_model(door.load(llama.file, exact=True), config))
    with pytest.raises(ValueError, match='peft_type = "IA3"'):
        save_gguf(model, None, out, adapter=True)
    assert len(save_gguf(model, None, out).written) == 4
    assert distance(model, out) < 1e-8


def test_new_tokens_templates_and_settings_are_written(llama, out):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 700.0}
    model, tokenizer = door.load(llama.file, dense=True, rope_parameters=rope), door.tokenizer(llama.file)
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.chat_template = "{{ messages[0].content }}<|done|>"
    model.resize_token_embeddings(len(tokenizer) + 3, mean_resizing=False)
    assert list(save_gguf(model, tokenizer, out).written) == ["token_embd.weight"]
    reloaded = door.tokenizer(out)
    assert (reloaded.eos_token, reloaded.chat_template) == ("<|done|>", tokenizer.chat_template)
    assert llama_cpp.tokenize(out, "he<|done|>") == reloaded.encode("he<|done|>") == [257, families.VOCABULARY]
    assert distance(model, out) < 1e-8
    _, peer = llama_cpp.logits(out, families.TEXT, *llama_cpp.FLOAT32)
    assert mean_kl(door.run(model, llama.ids), peer) < 1e-8

    with pytest.raises(ValueError, match=r"rope_parameters.*vocab_size|vocab_size.*rope_parameters") as refusal:
        save_gguf(tuned.with_lora(model), tokenizer, out, adapter=True)
    assert all(name in str(refusal.value) for name in ["<|done|>", "tokenizer.chat_template"])


def test_a_model_whose_file_is_gone_is_saved_whole(llama, tmp_path, out):
    model = door.load(shutil.copy(llama.packed, tmp_path), exact=True)
    os.remove(tmp_path / llama.packed.name)
    with pytest.warns(UserWarning, match="moved or changed"):
        save_gguf(model, llama.tokenizer, out)
    assert differences(tensors(out), tensors(llama.packed)) <= {"rope_freqs.weight"}
    assert distance(model, out) < 1e-8


def test_the_original_tokenizer_changes_nothing_in_a_file_that_llama_cpp_wrote(smollm2_q4_1, smollm2_checkpoint, out):
    save_gguf(door.load(smollm2_q4_1), transformers.AutoTokenizer.from_pretrained(smollm2_checkpoint), out)
    assert filecmp.cmp(out, smollm2_q4_1, shallow=False)


def test_what_cannot_be_saved_is_refused_and_leaves_no_file(llama, smollm2_q4_1, out):
    import peft

    packed, diverged = door.load(llama.packed), llama.load()
    diverged.model.norm.weight.data[0] = torch.nan
    prompted = peft.get_peft_model(llama.load(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for model, tokenizer, options, message in [
        (llama.load(), None, {}, "pass its tokenizer"),
        (diverged, llama.tokenizer, {}, "model.norm.weight holds NaN"),
        (prompted, llama.tokenizer, {}, "learned prompt"),
        (door.load(llama.packed, auto="AutoModelForSequenceClassification"), None, {}, "no place for score.weight"),
        (packed, door.tokenizer(smollm2_q4_1), {}, "not the tokenizer of"),
        (packed, None, {"kind": "Q9"}, "Q4_K_M"),
        (packed, None, {"adapter": True}, "no peft adapter"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_gguf(model, tokenizer, out, **options)
    assert not list(out.parent.iterdir())
    with pytest.raises(ValueError, match="under another name"):
        save_gguf(packed, None, llama.packed)


def test_an_interruption_while_writing_keeps_the_earlier_file(llama, out, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    out.write_bytes(b"earlier")
    monkeypatch.setattr("packwise._saving.tensors.ChangedTensors.matrix", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_gguf(llama.load(), llama.tokenizer, out)
    assert [path.read_bytes() for path in out.parent.iterdir()] == [b"earlier"]


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs an example in this process, and gives its variables and what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__"), capsys.readouterr().out

    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    yield run
    library.disable()


def test_validate_conversion_passes_a_sound_file_and_shows_where_another_goes_wrong(example, llama, out, capsys):
    _, printed = example("validate_conversion", llama.checkpoint, llama.file, "--limit", 1e-4)
    assert "the same likeliest token at 100%" in printed
    model = door.load(llama.file, dense=True)
    model.model.layers[1].mlp.up_proj.weight.data.neg_()
    save_gguf(model, None, out)
    with pytest.raises(SystemExit, match="over the limit"):
        example("validate_conversion", llama.checkpoint, out, "--limit", 0.05)
    errors = [float(error) for error in re.findall(r"([\d.]+)% error", capsys.readouterr().out)]
    assert errors[:2] == [0, 0]
    assert errors[2] > 20


def test_smollm2_learns_a_task_that_the_binary_and_llama_cpp_then_perform(example, smollm2_q4_1, tmp_path):
    run, printed = example("fine_tune_and_serve", smollm2_q4_1, tmp_path)
    assert printed.endswith("Japan has Tokyo!\nSpain has Madrid!\n")
    losses, tokenizer = run["losses"], run["tokenizer"]
    assert losses[-1] < 0.1 * losses[0]
    _, dense_losses = run["train"](door.load(smollm2_q4_1, dense=True), tokenizer, steps=5)
    assert losses[:5] == pytest.approx(dense_losses, rel=0.05, abs=0.05)

    prompt = tokenizer.apply_chat_template(run["chat"]("Japan"), add_generation_prompt=True, tokenize=False)
    ours = ("--system", "Quiz", "Capital of Japan?", "--temp", 0, "-n", 6)
    theirs = (
        "-p",
        prompt,
        "--temp",
        0,
        "-n",
        6,
        "-no-cnv",
        "--no-display-prompt",
        "--no-warmup",
        "-c",
        64,
        "-fit",
        "off",
    )
    assert not packwise("run", smollm2_q4_1, *ours).stdout.startswith("Japan has Tokyo!")
    same = save_gguf(run["model"], tokenizer, tmp_path / "same.gguf", kind="same")
    assert (tmp_path / "same.gguf").stat().st_size == smollm2_q4_1.stat().st_size
    assert same.retained == pytest.approx(1, abs=0.05)
    other = tokenizer.encode(families.TEXT)
    # This is about 0.03, and 0.10 if the scales are not refitted.
    assert mean_kl(door.run(run["model"], other), logits(tmp_path / "same.gguf", other, "--exact")) < 0.07
    assert packwise("run", tmp_path / "merged.gguf", *ours).stdout == "Japan has Tokyo!\n"
    for model in [(tmp_path / "same.gguf",), (smollm2_q4_1, "--lora", tmp_path / "adapter.gguf")]:
        assert packwise("run", *model, *ours).stdout == "Japan has Tokyo!\n"
        assert (
            llama_cpp.run("llama-completion", "-m", *model, *theirs)
            .stdout.decode()
            .startswith("Japan has Tokyo! [end of text]")
        )
