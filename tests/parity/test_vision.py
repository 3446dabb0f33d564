"""Every projector: a checkpoint that we converted sees the same in transformers, llama.cpp and each door."""

import itertools
import json
import os
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from support import door, gpu, llama_cpp, logits, mean_kl, packwise, projector_layouts, vision
from support.server import serve

SEEING = "AutoModelForImageTextToText"


@pytest.fixture(scope="module", params=vision.CASES)
def tiny(request, seeing):
    return seeing(request.param)


@pytest.mark.parametrize("flags", [[], ["--step", 1]], ids=["prefill", "stepwise"])
def test_exact_logits_equal_the_dense_model(tiny, flags):
    assert mean_kl(tiny.dense, logits(tiny.float32, tiny.ids, *tiny.image_flags, "--exact", *flags)) < 1e-8


def test_the_gpu_runs_the_tower_and_the_model(tiny):
    assert mean_kl(tiny.dense, gpu.logits(tiny.float32, tiny.ids, *tiny.image_flags, "--exact")) < 1e-8


def test_packed_logits_are_close_and_the_same_whatever_the_steps(tiny):
    ours = logits(tiny.packed, tiny.ids, *tiny.image_flags)
    rounded_weights = logits(tiny.packed, tiny.ids, *tiny.image_flags, "--exact")

    def distance(first, second):
        return np.median([mean_kl(*rows) for rows in zip(first, second, strict=True)])

    # Rounding activations to eight bits should cost about what rounding weights did.
    assert distance(rounded_weights, ours) < 2 * distance(tiny.dense, rounded_weights) < 0.01
    assert np.array_equal(ours, logits(tiny.packed, tiny.ids, *tiny.image_flags, "--step", 7, "--threads", 1))


def generate(model, inputs):
    """Greedy tokens, and their logprobs."""
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    output = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    tokens = output.sequences[0, -6:]
    return tokens.tolist(), torch.cat(output.logits).log_softmax(-1)[range(6), tokens].tolist()


def test_the_server_makes_the_processors_prompt_and_generates_what_transformers_does(tiny):
    messages = vision.request(*tiny.parts)
    with serve(tiny.float32, "--exact") as server:
        assert json.loads(server.fetch("/tokenize", {"messages": messages}).text)["tokens"] == tiny.ids
        reply = server.chat(messages, max_tokens=6, logprobs=True, extra_body={"ignore_eos": True})
    ours = [token.logprob for token in reply.choices[0].logprobs.content]
    np.testing.assert_allclose(ours, generate(tiny.model, tiny.inputs)[1], atol=1e-3)


def test_transformers_loads_the_model_and_its_processor_from_the_two_files(tiny):
    processor, model = door.load(tiny.float32, auto="AutoProcessor"), door.load(tiny.float32, exact=True, auto=SEEING)
    assert (type(model), type(processor)) == (type(tiny.model), type(tiny.processor))
    with vision.resizing_with_pillow():
        inputs = vision.inputs(processor, vision.question(*tiny.parts))
    torch.testing.assert_close(dict(inputs), dict(tiny.inputs), atol=1e-6, rtol=0)
    with torch.no_grad():
        assert mean_kl(tiny.dense, model(**inputs).logits[0].numpy()) < 1e-8
    assert generate(model, inputs)[0] == generate(tiny.model, tiny.inputs)[0]
    linears = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    assert all("patch_embed" in name for name in linears), "only the projection of patches stays dense"


def test_the_language_model_alone_still_loads_as_a_causal_lm(tiny):
    ids = tiny.processor.tokenizer("Only text, and enough of it to pass a window.").input_ids
    with torch.no_grad():
        dense = tiny.model(input_ids=torch.tensor([ids])).logits[0].numpy()
    assert mean_kl(dense, door.run(door.load(tiny.float32, exact=True), ids)) < 1e-8


def test_pictures_of_any_shape_take_the_processors_tokens(tiny, tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "picture.png"
    sizes = [(1, 1), (300, 4), (5, 200), (24, 40), *(random.integers(1, 20, (12, 2)) ** 2).tolist()]
    with serve(tiny.float32) as server:
        for size in [size for size in sizes if max(size) <= 90 * min(size)]:
            Image.new("RGB", size, "teal").save(path)
            ours = json.loads(server.fetch("/tokenize", {"messages": vision.request(path, "What?")}).text)["tokens"]
            assert ours == vision.inputs(tiny.processor, vision.question(path, "What?"))["input_ids"][0].tolist(), size


LLAMA_CPP_PROMPTS = {
    "qwen3_vl": ((48, 48), "<|vision_start|>" + "<|image_pad|>" * 9 + "<|vision_end|>"),
    "gemma3": ((96, 96), "<start_of_image>" + "<image_soft_token>" * 36 + "<end_of_image>"),
    "gemma4-two-layers": ((320, 224), "<|image>" + "<|image|>" * 280 + "<image|>"),
    "lfm2_vl": ((160, 128), "<|image_start|>" + "<image>" * 80 + "<|image_end|>"),
    "mistral3": ((96, 64), "[IMG_BREAK]".join(["[IMG]" * 6] * 4) + "[IMG_END]"),
    "pixtral": ((48, 32), "[IMG_BREAK]".join(["[IMG]" * 6] * 4) + "[IMG_END]"),
}
"""For a case: a size that neither llama.cpp nor the model's processor changes, and llama.cpp's tokens for it.

Qwen's is that of its grid of positions, which the tests' older llama.cpp interpolates in another way than transformers.
"""
LLAMA_CPP_PROMPTS |= dict.fromkeys(["qwen3_vl_moe", "qwen3_5"], LLAMA_CPP_PROMPTS["qwen3_vl"])
LLAMA_CPP_PROMPTS["gemma4_unified-two-layers"] = LLAMA_CPP_PROMPTS["gemma4-two-layers"]


@pytest.mark.parametrize("name", LLAMA_CPP_PROMPTS)
def test_llama_cpp_sees_the_same_through_our_projector(seeing, name, tmp_path):
    tiny, (size, image_text), text = seeing(name), LLAMA_CPP_PROMPTS[name], "What is it?"
    picture, other = tmp_path / "picture.png", tmp_path / "other.png"
    for source, target in zip(tiny.pictures, [picture, other], strict=True):
        Image.open(source).resize(size).save(target)
    ids = tiny.processor.tokenizer(image_text + text).input_ids
    projector = vision.projector_of(tiny.float32)
    if not name.startswith("qwen"):
        # Without our own keys, we size images as llama.cpp does.
        projector = projector_layouts.as_llama_cpp_writes(projector, tmp_path / "mmproj.gguf")
    is_older = "PACKWISE_LLAMA_PYTHON" not in os.environ
    if is_older and "unified" in name:
        with pytest.raises(AssertionError, match="unknown projector type"):
            llama_cpp.logits_after_image(tiny.float32, projector, picture, text)
        return

    count, peer = llama_cpp.logits_after_image(tiny.float32, vision.projector_of(tiny.float32), picture, text)
    ours, control = (logits(tiny.float32, ids, "--image", each, "--mmproj", projector)[-1] for each in (picture, other))
    assert count == len(ids)
    # The older one has Gemma 4's last norm after the projection, not before it.
    share = 0.2 if is_older and name.startswith("gemma4") else 1e-4
    assert mean_kl(ours, peer) < share * mean_kl(control, peer)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4", "mistral3"])
def test_a_tower_that_ollama_bundles_runs_in_both_doors(seeing, name, tmp_path):
    tiny, pictures = seeing(name), seeing(name).pictures
    projector, model = vision.projector_of(tiny.float32), tiny.float32
    if name == "mistral3":
        keys = projector_layouts.fields(model)
        keys = {key.replace("llama.", "mistral3."): value for key, value in keys.items() if key.startswith("llama.")}
        keys |= {key.replace("mistral3.", "llama."): None for key in keys} | {"general.architecture": ("mistral3",)}
        projector_layouts.awkward_files.rewrite(model, model := tmp_path / "text.gguf", keys)
    bundle = projector_layouts.bundle(model, projector, tmp_path / "sha256-bundle.gguf")
    processor = door.load(bundle, auto="AutoProcessor")
    with vision.resizing_with_pillow():
        inputs = vision.inputs(processor, vision.question(*pictures, "What is in these two pictures?"))
    with torch.no_grad():
        dense = tiny.model(**inputs).logits[0].numpy()
        assert mean_kl(dense, door.load(bundle, exact=True, auto=SEEING)(**inputs).logits[0].numpy()) < 1e-8
    assert mean_kl(dense, logits(bundle, inputs["input_ids"][0].tolist(), *tiny.image_flags, "--exact")) < 1e-8
    reference = model if name == "mistral3" else tiny.checkpoint
    assert "Sound" in packwise("compare", reference, bundle, "--chunks", 1, "--ctx", 64).stdout


@pytest.mark.parametrize("name", ["gemma3", "idefics3", "gemma4", "gemma4-both-ways"])
def test_a_file_without_our_keys_or_with_early_names_is_the_same_model(seeing, name, tmp_path):
    tiny = seeing(name)
    swap = None if name.startswith("gemma4") else projector_layouts.swap_mlp_names
    projector = projector_layouts.as_llama_cpp_writes(vision.projector_of(tiny.float32), tmp_path / "p.gguf", swap)
    # Gemma 4's processor then has its usual 280 tokens.
    processor = door.load(tiny.float32, auto="AutoProcessor", mmproj_file=projector)
    with vision.resizing_with_pillow(), torch.no_grad():
        inputs = vision.inputs(processor, vision.question(*tiny.parts))
        dense = tiny.model(**inputs).logits[0].numpy()
    ids = inputs["input_ids"][0].tolist()
    assert mean_kl(dense, logits(tiny.float32, ids, *tiny.image_flags, "--exact", "--mmproj", projector)) < 1e-8


def test_experts_that_a_checkpoint_has_transposed_convert_to_the_same_model(seeing, tmp_path):
    """Qwen's published checkpoints keep them so, and transformers now saves them the other way."""
    tiny = seeing("qwen3_vl_moe")
    weights = shutil.copytree(tiny.checkpoint, tmp_path / "checkpoint") / "model.safetensors"
    tensors = load_file(weights)
    experts = {name: values.mT.contiguous() for name, values in tensors.items() if ".experts." in name}
    assert experts
    save_file(tensors | experts, weights)
    packwise("convert", weights.parent, "-o", tmp_path / "m.gguf", "--type", "F32")
    assert mean_kl(tiny.dense, logits(tmp_path / "m.gguf", tiny.ids, *tiny.image_flags, "--exact")) < 1e-8


class TestSmolVlm:
    @pytest.fixture(scope="class")
    def processor(self):
        return transformers.AutoProcessor.from_pretrained(vision.smolvlm_checkpoint())

    @pytest.mark.parametrize("name", ["chelsea.png", "page.png", "logo.png", "rocket.jpg"])
    def test_our_pixels_are_those_of_its_processor(self, smolvlm, processor, name):
        path = vision.photograph(name)
        theirs = processor.image_processor(Image.open(path), return_tensors="np")["pixel_values"][0]
        ours = np.stack(vision.tiles(vision.projector_of(smolvlm), path))
        error = np.abs(np.round((theirs * 0.5 + 0.5) * 255).transpose(0, 2, 3, 1) - ours)
        assert error.max() <= 2

    def test_its_exact_logits_are_those_of_transformers(self, tmp_path):
        """Two tiles and the whole image, so that the dense model is quick."""
        checkpoint, path, picture = vision.smolvlm_checkpoint(), tmp_path / "m.gguf", tmp_path / "picture.png"
        packwise("convert", checkpoint, "-o", path, "--type", "BF16")
        Image.open(vision.photograph("coffee.png")).crop((0, 50, 600, 330)).save(picture)
        processor = transformers.AutoProcessor.from_pretrained(checkpoint, size={"longest_edge": 1024})
        with vision.resizing_with_pillow():
            inputs = vision.inputs(processor, vision.question(picture, "What is this?")[1:])
        model = getattr(transformers, SEEING).from_pretrained(checkpoint, dtype=torch.float32)
        with torch.no_grad():
            dense = model(**inputs).logits[0].numpy()
        ours = logits(path, inputs["input_ids"][0].tolist(), "--image", picture, "--image-max-tokens", 192, "--exact")
        assert mean_kl(dense, ours) < 1e-8

    def test_it_describes_photographs_through_every_door(self, smolvlm):
        cat, cup, small = vision.photograph("chelsea.png"), vision.photograph("coffee.png"), ["--image-max-tokens", 64]
        asked = "What is in this picture?"
        assert "cat" in packwise("run", smolvlm, asked, "--image", cat, "--temp", 0, "-n", 24, *small).stdout
        with serve(smolvlm, *small) as server:
            assert "coffee" in server.chat(vision.request(cup, asked)[1:], max_tokens=24).choices[0].message.content
        with door.enabled():
            pipeline = transformers.pipeline("image-text-to-text", str(smolvlm))
        pipeline.processor.image_processor.do_image_splitting = False
        (answer,) = pipeline(text=vision.question(cat, asked)[1:], max_new_tokens=24, return_full_text=False)
        assert "cat" in answer["generated_text"]
        assert door.packed_names(pipeline.model) >= {"model.connector.modality_projection.proj", "lm_head"}

    def test_llama_cpp_sees_the_same_through_our_projector(self, seeing, tmp_path):
        """It scales every image for this projector, with another filter, so the picture is smooth."""
        tiny, text = seeing("idefics3"), "What is it?"
        ramp = np.linspace(40, 215, 96)
        paths = [tmp_path / "picture.png", tmp_path / "other.png"]
        for path, planes in zip(paths, [(ramp, ramp[:, None], 128), (ramp[:, None], 128, ramp)], strict=True):
            Image.fromarray(np.stack(np.broadcast_arrays(*planes), -1).astype(np.uint8)).save(path)
        grid = itertools.product([1, 2, 3], repeat=2)
        tiles = [f"<fake_token_around_image><row_{r}_col_{c}>" + "<image>" * 4 + "\n" * (c == 3) for r, c in grid]
        whole = "\n<fake_token_around_image><global-img>" + "<image>" * 4 + "<fake_token_around_image>"
        count, peer = llama_cpp.logits_after_image(tiny.float32, vision.projector_of(tiny.float32), paths[0], text)
        ids = tiny.processor.tokenizer("".join(tiles) + whole + text).input_ids
        ours, control = (logits(tiny.float32, ids, "--image", path)[-1] for path in paths)
        assert count == len(ids)
        assert mean_kl(ours, peer) < 1e-4 * mean_kl(control, peer)
