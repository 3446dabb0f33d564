"""A model and its projector as an ordinary transformers model: loading, hooks, LoRA and `save_gguf`."""

import copy
import filecmp
import pickle
import shutil

import gguf
import huggingface_hub
import pytest
import torch
import transformers

from packwise import save_gguf, unpack
from support import door, logits, mean_kl, projector_layouts, tuned, vision
from support.hub import MockHub

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SEEING = "AutoModelForImageTextToText"


@pytest.fixture(scope="module")
def tiny(seeing):
    return seeing("qwen3_5")


def load(path, **options):
    return door.load(path, **{"auto": SEEING, "exact": True} | options)


def run(model, tiny):
    with torch.no_grad():
        return model(**tiny.inputs).logits[0].float().numpy()


def in_the_binary(path, tiny, *flags):
    return logits(path, tiny.ids, *tiny.image_flags, "--exact", *flags)


@pytest.mark.parametrize("name", vision.CASES)
def test_packed_files_give_what_the_binary_gives(seeing, name):
    tiny = seeing(name)
    expected = in_the_binary(tiny.packed, tiny)
    for options in [{}, {"weights": "float"}, {"dense": True}]:
        assert mean_kl(expected, run(load(tiny.packed, **options), tiny)) < 1e-7
    assert mean_kl(expected, run(load(tiny.packed, exact=False), tiny)) < 0.01


def test_every_way_to_name_the_files_gives_the_same_model(tiny, tmp_path):
    expected, model = run(load(tiny.packed), tiny), shutil.copy(tiny.packed, tmp_path / "m.gguf")
    with pytest.raises(ValueError, match=r"cannot see images.*mmproj_file="):
        load(model)
    assert isinstance(door.load(model, auto="AutoProcessor"), transformers.PreTrainedTokenizerBase)
    shutil.copy(vision.projector_of(tiny.packed), tmp_path / "eyes.gguf")
    with door.enabled(exact=True):
        models = [
            load(model, mmproj_file="eyes.gguf"),
            load(model, mmproj_file=vision.projector_of(tiny.packed)),
            *(load(tiny.packed, auto=auto) for auto in ["AutoModelForMultimodalLM", type(tiny.model).__name__]),
        ]
    with door.enabled(exact=True):
        models.append(getattr(transformers, SEEING).from_pretrained(tiny.packed))
    models += [copy.deepcopy(models[0]), pickle.loads(pickle.dumps(models[0]))]
    assert all((run(each, tiny) == expected).all() for each in models)


def test_a_repositorys_projector_is_fetched_only_for_a_class_that_sees(tiny, tmp_path, monkeypatch):
    hub, files = MockHub(), {"Q8/m.gguf": tiny.packed, "mmproj-F16.gguf": vision.projector_of(tiny.packed)}
    hub.repositories["someone/Seeing-GGUF"] = {name: path.read_bytes() for name, path in files.items()}
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.endpoint)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.endpoint)
    template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    def fetched(auto, **options):
        options |= {"gguf_file": "Q8/m.gguf", "cache_dir": tmp_path, "token": False}
        with door.enabled(exact=True):
            return getattr(transformers, auto).from_pretrained("someone/Seeing-GGUF", **options)

    try:
        fetched("AutoModelForCausalLM")
        assert len(hub.downloads()) == 1
        online = run(fetched(SEEING), tiny)
        assert type(fetched("AutoProcessor")) is type(tiny.processor)
        assert len(hub.downloads()) == 2
    finally:
        hub.close()
    assert (online == run(load(tiny.packed), tiny)).all()
    assert (online == run(fetched(SEEING, local_files_only=True), tiny)).all()
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the Hub client's retries
    with pytest.warns(UserWarning, match="only a cached projector"):
        assert (online == run(fetched(SEEING), tiny)).all()


def test_a_batch_with_padding_generates_what_each_question_does_alone(seeing):
    tiny = seeing("qwen3_vl")
    model, processor = load(tiny.packed), door.load(tiny.packed, auto="AutoProcessor", padding_side="left")
    questions = [vision.question(tiny.pictures[0], "What?"), vision.question(*tiny.parts)]

    def generate(conversations):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(conversations, **options, processor_kwargs={"padding": True})
        return model.generate(**inputs, max_new_tokens=5, min_new_tokens=5, do_sample=False)[:, -5:].tolist()

    assert generate(questions) == [generate([question])[0] for question in questions]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_hooks_see_and_change_the_tower_and_the_language_model(seeing, name):
    tiny = seeing(name)
    towers = [name for name, _ in tiny.model.named_modules() if name.endswith(("blocks.1.mlp", "encoder.layers.1.mlp"))]
    results = []
    for model in copy.deepcopy(tiny.model), load(tiny.float32):
        for target in [*towers, "model.language_model.layers.0.mlp"]:
            model.get_submodule(target).register_forward_hook(lambda _, __, output: 3 * output)
        results.append(run(model, tiny))
    assert towers
    assert mean_kl(*results) < 1e-8
    assert mean_kl(tiny.dense, results[0]) > 0.01


def test_lora_gets_the_gradients_of_the_dense_model(tiny):
    gradients, targets = [], ["qkv", "linear_fc2", "q_proj"]
    for model in load(tiny.packed, dense=True), load(tiny.packed):
        adapted = tuned.with_lora(model, target_modules=targets)
        adapted(**tiny.inputs, labels=tiny.inputs["input_ids"]).loss.backward()
        gradients.append({name: each.grad for name, each in adapted.named_parameters() if each.requires_grad})
    assert any("visual" in name and gradient.any() for name, gradient in gradients[0].items())
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def tensors(path):
    """Without the copy of a token's embedding that Pixtral's has, which follows the language model's file."""
    return {each.name: each.data.tobytes() for each in gguf.GGUFReader(path).tensors if "img_break" not in each.name}


@pytest.mark.parametrize("name", vision.CASES)
def test_a_tuned_model_is_saved_with_its_tower(seeing, name, tmp_path):
    tiny, out = seeing(name), tmp_path / "out.gguf"
    model, processor = load(tiny.packed), door.load(tiny.packed, auto="AutoProcessor")
    assert save_gguf(model, processor, out).written == {}
    assert tensors(vision.projector_of(out)) == tensors(vision.projector_of(tiny.packed))

    untuned, adapted = run(model, tiny), tuned.with_lora(model)
    save_gguf(adapted, processor, out, kind="F32")
    assert mean_kl(run(adapted, tiny), in_the_binary(out, tiny)) < 1e-7
    assert mean_kl(run(adapted, tiny), untuned) > 0.001


@pytest.mark.parametrize("name", vision.CASES)
def test_a_dense_checkpoint_is_saved_as_convert_writes_it(seeing, name, tmp_path):
    tiny = seeing(name)
    save_gguf(tiny.model, tiny.processor, out := tmp_path / "out.gguf", kind="F32")
    assert tensors(vision.projector_of(out)) == tensors(vision.projector_of(tiny.float32))
    assert mean_kl(tiny.dense, in_the_binary(out, tiny)) < 1e-8
    with vision.resizing_with_pillow():
        inputs = vision.inputs(door.load(out, auto="AutoProcessor"), vision.question(*tiny.parts))
    assert inputs["input_ids"][0].tolist() == tiny.ids


def test_only_what_changed_in_a_tower_is_written(tiny, tmp_path):
    model = load(tiny.packed)
    [name] = unpack(model, "model.visual.merger.linear_fc2")
    model.get_submodule(name).weight.data.mul_(1.5)
    assert list(save_gguf(model, None, tmp_path / "out.gguf").written) == ["mm.2.weight"]
    assert mean_kl(run(model, tiny), in_the_binary(tmp_path / "out.gguf", tiny)) < 1e-3


def test_a_bundled_tower_is_saved_within_the_file(tiny, tmp_path):
    bundle = projector_layouts.bundle(tiny.float32, vision.projector_of(tiny.float32), tmp_path / "bundle.gguf")
    adapted = tuned.with_lora(load(bundle))
    save_gguf(adapted, None, out := tmp_path / "out.gguf")
    assert not vision.projector_of(out).exists()
    assert mean_kl(run(adapted, tiny), in_the_binary(out, tiny)) < 1e-7


def test_saving_loses_no_tower_silently_and_spares_the_loaded_one(tiny, tmp_path):
    with pytest.warns(UserWarning, match=r"cannot see images.*processor in place of its tokenizer"):
        save_gguf(tiny.model, tiny.processor.tokenizer, tmp_path / "text.gguf")
    with pytest.warns(UserWarning, match=r"adapter on .*visual.* is left out"):
        save_gguf(tuned.with_lora(load(tiny.packed)), None, tmp_path / "lora.gguf", adapter=True)

    projector = shutil.copy(vision.projector_of(tiny.packed), tmp_path / "mmproj-out.gguf")
    with pytest.raises(ValueError, match="the projector that the model was loaded from"):
        save_gguf(load(tiny.packed, mmproj_file=projector), None, tmp_path / "out.gguf")
    assert filecmp.cmp(projector, vision.projector_of(tiny.packed), shallow=False)
