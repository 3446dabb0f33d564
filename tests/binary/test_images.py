"""Images in the commands: finding the projector, `run` and its chat, `convert`, `compare` and adapters."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import awkward_files, logits, mean_kl, packwise, projector_layouts, refusal, tuned, vision
from support.binary import terminal
from support.hub import files_in, pull

GREEDY = ["--temp", 0, "-n", 8, "--exact"]
SEEING_REPO = "someone/Seeing-GGUF"


@pytest.fixture(scope="module")
def tiny(seeing):
    return seeing("qwen3_5")


def answer(model, tiny, *flags):
    return packwise("run", model, "What?", *tiny.image_flags, *GREEDY, *flags).stdout


def test_run_answers_as_transformers_does_and_tells_the_pictures_apart(seeing):
    tiny = seeing("qwen3_vl")
    with vision.resizing_with_pillow():
        inputs = vision.inputs(tiny.processor, vision.question(*tiny.pictures, "What?"))
    generated = tiny.model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, -8:]
    ours = answer(tiny.float32, tiny, "--system", vision.SYSTEM)
    printable = re.compile(r"[!-~]").findall
    assert printable(ours) == printable(tiny.processor.decode(generated, skip_special_tokens=True)) != []
    swapped = ["--image", tiny.pictures[1], "--image", tiny.pictures[0], "--system", vision.SYSTEM]
    assert packwise("run", tiny.float32, "What?", *swapped, *GREEDY).stdout != ours


def test_a_raw_prompt_has_its_images_first_or_at_their_placeholders(tiny):
    def raw(prompt):
        return packwise("run", tiny.float32, prompt, "--raw", *tiny.image_flags, *GREEDY).stdout

    image = "<|vision_start|><|image_pad|><|vision_end|>"
    assert raw("What?") == raw(f"{image}{image}What?") != raw(f"{image}What?{image}")
    assert "1 times, for 2 images" in refusal("run", tiny.float32, image, "--raw", *tiny.image_flags)


def test_a_draft_model_changes_no_token(tiny):
    assert answer(tiny.float32, tiny, "--speculate", tiny.packed) == answer(tiny.float32, tiny, "--speculate", "off")


def test_a_chat_takes_pictures_and_keeps_them_in_its_cache(tiny, tmp_path):
    def turn(keys):
        chat.expect_exact("> ")
        chat.send(keys + "\r")

    def counts():
        chat.expect(r"read (\d+) tokens(?:, (\d+) of them cached)?")
        return [int(number or 0) for number in chat.match.groups()]

    shutil.copy(tiny.pictures[0], tmp_path / "my cat's photo.png")
    with terminal(tiny.packed, "--temp", 0, "-n", 3, HOME=str(tmp_path)) as chat:
        turn("What?")
        without, _ = counts()
        turn("/clear")
        turn("/image missing.png")
        chat.expect_exact("cannot read the image missing.png")
        # As typed, and as a terminal pastes a file that is dropped on it.
        for path in ["~/my cat's photo.png", rf"{tmp_path}/my\ cat\'s\ photo.png"]:
            turn(f"/image {path}")
            chat.expect_exact("goes with your next message")
        turn("What?")
        assert counts()[0] > without + 60
        turn("And now?")
        assert counts()[1] > 60
        turn("/exit")


def test_a_model_that_cannot_see_says_so(tiny, shaped, tmp_path):
    alone = shutil.copy(tiny.packed, tmp_path)
    assert re.search("cannot see images.*--mmproj", refusal("run", alone, "What?", *tiny.image_flags))
    assert "cannot see images" in refusal("run", shaped("tiny-qwen2moe"), "What?", *tiny.image_flags)
    assert "the limit is 128" in refusal(
        "logits", tiny.packed, "--ids", 1, "-o", tmp_path / "o", *tiny.image_flags * 65
    )
    assert "raise --ctx" in refusal("run", tiny.packed, "What?", *tiny.image_flags, "--ctx", 40)


def test_a_projector_is_read_only_for_an_image_and_must_be_this_models(tiny, seeing, tmp_path):
    model = shutil.copy(tiny.float32, tmp_path / "Model-4B-F32.gguf")
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"GGUF")
    assert packwise("run", model, "Text alone.", *GREEDY).stdout
    assert "mmproj-F16.gguf" in refusal("run", model, "What?", *tiny.image_flags)

    shutil.copy(vision.projector_of(tiny.float32), tmp_path / "mmproj-F16.gguf")
    assert answer(model, tiny) == answer(tiny.float32, tiny) == answer(tmp_path, tiny)
    for other in [vision.projector_of(seeing("gemma3").float32), vision.projector_of(seeing("qwen3_vl").float32)]:
        assert "another model" in refusal("run", model, "What?", *tiny.image_flags, "--mmproj", other)
    vl = seeing("qwen3_vl").float32
    assert "deepstack" in refusal("run", vl, "What?", *tiny.image_flags, "--mmproj", tmp_path / "mmproj-F16.gguf")
    assert "projector" in refusal("run", model, "What?", *tiny.image_flags, "--mmproj", model)
    assert "not a language model" in refusal("run", tmp_path / "mmproj-F16.gguf", "What?")


def test_a_repositorys_projector_is_fetched_for_the_first_image(tiny, hub):
    files = {"m-Q4_K_M.gguf": tiny.float32, "mmproj-F16.gguf": vision.projector_of(tiny.float32)}
    hub.repositories[SEEING_REPO] = {name: path.read_bytes() for name, path in files.items()} | {"mmproj-F32.gguf": b""}
    packwise("run", SEEING_REPO, "Text alone.", *GREEDY)
    assert len(hub.downloads()) == 1
    expected = answer(tiny.float32, tiny)
    assert answer(SEEING_REPO, tiny) == expected
    assert answer(tiny.float32, tiny, "--mmproj", f"{SEEING_REPO}:mmproj-F16.gguf") == expected
    assert pull(f"{SEEING_REPO}:mmproj-F16.gguf").name == "mmproj-F16.gguf"
    assert len(hub.downloads()) == 2
    offline = packwise("run", SEEING_REPO, "What?", *tiny.image_flags, *GREEDY, env={"HF_HUB_OFFLINE": 1})
    assert offline.stdout == expected


def test_a_checkpoint_sees_in_a_folder_or_a_repository(tiny, hub):
    hub.repositories["someone/Seeing"] = files_in(tiny.checkpoint)
    assert answer("someone/Seeing", tiny) == answer(tiny.checkpoint, tiny) == answer(tiny.packed, tiny)


def kinds(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def test_convert_writes_both_files_and_a_projector_converts_again(tiny, tmp_path):
    packwise("convert", tiny.checkpoint, "-o", tmp_path / "text.gguf", "--no-mmproj")
    packwise("convert", tiny.checkpoint, "-o", tmp_path / "both.gguf", "--type", "Q4_K_M")
    assert {path.name for path in tmp_path.iterdir()} == {"text.gguf", "both.gguf", "mmproj-both.gguf"}
    assert kinds(tmp_path / "mmproj-both.gguf")["v.blk.0.attn_qkv.weight"] == "Q8_0"

    packwise("convert", vision.projector_of(tiny.float32), "-o", again := tmp_path / "again.gguf")
    assert kinds(again) == kinds(tmp_path / "mmproj-both.gguf")
    both = [logits(tiny.packed, tiny.ids, *tiny.image_flags, *flags) for flags in ([], ["--mmproj", again])]
    assert np.array_equal(*both)


def test_smolvlm2s_class_converts_as_idefics3_does(seeing, tmp_path):
    tiny = seeing("idefics3")
    config = shutil.copytree(tiny.checkpoint, tmp_path / "checkpoint") / "config.json"
    config.write_text(config.read_text().replace("idefics3", "smolvlm").replace("Idefics3", "SmolVLM"))
    packwise("convert", config.parent, "-o", tmp_path / "m.gguf", "--type", "F32")
    assert mean_kl(tiny.dense, logits(tmp_path / "m.gguf", tiny.ids, *tiny.image_flags, "--exact")) < 1e-8


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4", "gemma4_unified", "idefics3", "lfm2_vl", "mistral3"])
def test_no_number_in_a_projectors_header_crashes_it(seeing, name, tmp_path):
    tiny, edited = seeing(name), tmp_path / "edited.gguf"
    projector, failures = vision.projector_of(tiny.packed), []
    keys = {key: field for key, field in projector_layouts.fields(projector).items() if key.startswith("clip.")}
    for key, (old, kind, _) in keys.items():
        for value in {int: [0, 1, 3, 30_000, 2**31 - 1], float: [0.0, -1.0, float("nan")]}.get(type(old), []):
            awkward_files.rewrite(projector, edited, {key: (value, kind, None)})
            flags = ["--image", tiny.pictures[1], "--mmproj", edited, "-n", 1]
            done = packwise("run", tiny.packed, "What?", *flags, code=range(-15, 256), timeout=20)
            failures += [(key, value, done.stderr)] * (done.returncode not in (0, 1) or "panicked" in done.stderr)
    assert failures == []


def test_a_tower_that_cannot_be_converted_is_left_out_with_a_warning(tiny, tmp_path):
    weights = shutil.copytree(tiny.checkpoint, tmp_path / "checkpoint") / "model.safetensors"
    save_file({name: each for name, each in load_file(weights).items() if "merger" not in name}, weights)
    done = packwise("convert", weights.parent, "-o", tmp_path / "m.gguf")
    assert re.search("merger.*No projector is written", done.stderr, re.DOTALL)
    assert [path.name for path in tmp_path.glob("*.gguf")] == ["m.gguf"]


def swap_two_matrices(tensors):
    first, second = "v.blk.0.attn_out.weight", "v.blk.1.attn_out.weight"
    tensors[first], tensors[second] = tensors[second], tensors[first]


@pytest.mark.parametrize(
    ("keys", "edit", "fault"),
    [
        ({}, swap_two_matrices, "v.blk.0.attn_out.weight"),
        ({"clip.vision.image_mean": ([0.5] * 3, gguf.GGUFValueType.ARRAY, None)}, None, "image_mean"),
        ({"clip.vision.attention.head_count": awkward_files.u32(4)}, None, "num_heads"),
        ({}, lambda tensors: tensors.pop("mm.2.bias"), "mm.2.bias"),
    ],
    ids=["tensors", "mean", "heads", "missing"],
)
def test_compare_finds_a_fault_in_the_projector(tiny, tmp_path, keys, edit, fault):
    model = shutil.copy(tiny.packed, tmp_path / "m.gguf")
    awkward_files.rewrite(vision.projector_of(tiny.packed), tmp_path / "mmproj-m.gguf", keys, edit)
    assert fault in packwise("compare", tiny.checkpoint, model, "--chunks", 1, "--ctx", 64, code=3).stdout


def test_compare_passes_a_sound_projector_and_notes_a_missing_one(tiny, tmp_path):
    def report(model):
        return packwise("compare", tiny.checkpoint, model, "--chunks", 1, "--ctx", 64, "--json").stdout

    assert "v.blk.0.attn_qkv.weight" in report(tiny.packed)
    assert "cannot see images" in json.dumps(json.loads(report(shutil.copy(tiny.packed, tmp_path))))


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "mistral3", "gemma4"])
def test_an_adapter_on_the_tower_changes_what_the_model_sees(seeing, name, tmp_path):
    tiny = seeing(name)
    adapted = tuned.with_lora(type(tiny.model).from_pretrained(tiny.checkpoint))
    adapted.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = adapted(**tiny.inputs).logits[0].numpy()
    assert mean_kl(expected, logits(tiny.float32, tiny.ids, *tiny.image_flags, "--exact", "--lora", tmp_path)) < 1e-8
