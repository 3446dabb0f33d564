"""A packed model pickles as a reference to its file."""

import copy
import os
import pickle
import shutil

import psutil
import pytest
import torch

import packwise
from support import door, llama_cpp

IDS = list(range(3, 1000, 83))


@pytest.fixture
def path(shaped, tmp_path):
    return shutil.copy(shaped("tiny-llama"), tmp_path / "model.gguf")


def packed_bytes(model):
    return sum(weight.nbytes for weight in model.parameters() if weight.dtype == torch.uint8)


def replace(path, contents):
    path.with_suffix(".new").write_bytes(contents)
    os.replace(path.with_suffix(".new"), path)


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-qwen35moe"])
def test_the_pickle_is_small_and_the_copy_maps_the_file(shaped, tmp_path, name):
    path = shutil.copy(shaped(name), tmp_path / "model.gguf")
    model = door.load(path)
    expected, data = door.run(model, IDS), pickle.dumps(model)
    dense = sum(weight.nbytes for weight in model.parameters()) - packed_bytes(model)
    assert len(data) < dense + 0.1 * packed_bytes(model)
    twin = pickle.loads(data)
    assert (door.run(twin, IDS) == expected).all()
    assert len(pickle.dumps(twin)) < 1.05 * len(data)
    mappings = [each for each in psutil.Process().memory_maps(grouped=False) if each.path == str(path)]
    assert [each.anonymous for each in mappings] == [0, 0]


def test_torch_save_and_peft_keep_the_reference(path, tmp_path):
    import peft

    tuned = peft.get_peft_model(door.load(path), peft.LoraConfig(r=2, init_lora_weights=False)).eval()
    torch.save(tuned, tmp_path / "tuned.pt")
    assert (tmp_path / "tuned.pt").stat().st_size < 0.2 * packed_bytes(tuned)
    assert (door.run(torch.load(tmp_path / "tuned.pt", weights_only=False), IDS) == door.run(tuned, IDS)).all()


def test_each_shard_is_referred_to(path, tmp_path):
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 15, path, tmp_path / "part")
    first, *_, last = sorted(tmp_path.glob("part-*.gguf"))
    data = pickle.dumps(door.load(first))
    assert (door.run(pickle.loads(data), IDS) == door.run(door.load(path), IDS)).all()
    last.unlink()
    with pytest.raises(FileNotFoundError, match=last.name):
        pickle.loads(data)


def test_a_file_with_the_same_bytes_will_do_and_no_other(path):
    model, contents = door.load(path), path.read_bytes()
    data = pickle.dumps(model)
    replace(path, contents)
    assert (door.run(pickle.loads(data), IDS) == door.run(model, IDS)).all()

    middle = len(contents) // 2
    one_bit_off = contents[:middle] + bytes([contents[middle] ^ 1]) + contents[middle + 1 :]
    for other in (one_bit_off, contents[:middle], b""):
        replace(path, other)
        with pytest.raises(ValueError, match=r"model\.gguf, which on .* has other contents\. Put the same file"):
            pickle.loads(data)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"model\.gguf, which .* does not have"):
        pickle.loads(data)


def test_a_weight_that_was_written_to_travels_by_value(path):
    model = door.load(path)
    size, before = len(pickle.dumps(model)), door.run(model, IDS)
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.data[-1] = 0  # torch keeps no record of a write through `data`.
    data = pickle.dumps(model)
    assert len(data) - size == pytest.approx(weight.nbytes, rel=0.05)
    assert (door.run(pickle.loads(data), IDS) == door.run(model, IDS)).all()
    assert (door.run(model, IDS) != before).any()


def test_a_model_that_has_lost_its_file_travels_by_value(path):
    model = door.load(path)
    path.unlink()
    with pytest.warns(UserWarning, match="is gone or has changed"):
        data = pickle.dumps(model)
    for twin in (pickle.loads(data), copy.deepcopy(model)):
        assert (door.run(twin, IDS) == door.run(model, IDS)).all()
        assert twin.lm_head.weight is twin.model.embed_tokens.weight
    assert copy.copy(model.lm_head).weight is model.lm_head.weight


def test_a_model_without_a_file_travels_by_value():
    model, x = torch.nn.Sequential(torch.nn.Linear(256, 64)), torch.ones(256)
    packwise.pack(model)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))
