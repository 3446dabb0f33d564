"""A model that cannot run is refused before its weights are downloaded."""

import json

import gguf
import numpy as np
import pytest

from support import packwise, refusal
from support.awkward_files import rewrite
from support.hub import REPO

STRING = gguf.GGUFValueType.STRING
# The header then goes on past the first 2 MiB, where it is first looked at.
LONG_HEADER = {"general.description": ("x" * 3_000_000, STRING, None)}
RWKV = {"general.architecture": ("rwkv7", STRING, None)}


@pytest.mark.parametrize(
    ("keys", "type_id", "cause"),
    [
        (RWKV | LONG_HEADER, 0, "rwkv7"),
        ({"tokenizer.ggml.model": ("runic", STRING, None)}, 0, "runic"),
        ({}, 31, "Q4_0_4_4"),
    ],
)
def test_a_gguf_file_is_refused_by_its_header(hub, wide, tmp_path, keys, type_id, cause):
    rewrite(wide / "f16.gguf", tmp_path / "m.gguf", keys)
    data, name = bytearray((tmp_path / "m.gguf").read_bytes().ljust(10_000_000)), b"output_norm.weight"
    data[data.index(name) + len(name) + 12] = type_id
    # The second half of the file never comes.
    hub.repositories[REPO], hub.faults = {"m.gguf": bytes(data)}, ["stall"]
    assert cause in refusal("run", REPO, "Hello")
    assert hub.downloads() == [None]
    assert not list(tmp_path.glob("hub/models*/blobs/*"))


def test_a_small_first_shard_decides_for_the_others(hub, wide, tmp_path):
    rewrite(wide / "f16.gguf", tmp_path / "m.gguf", RWKV, split_max_tensors=50, small_first_shard=True)
    hub.repositories[REPO] = {path.name: path.read_bytes() for path in tmp_path.glob("*.gguf")}
    assert "rwkv7" in refusal("run", REPO, "Hello")
    assert len(hub.downloads()) == 1
    packwise("pull", REPO)


def test_a_command_refuses_only_what_it_needs(hub, wide, tmp_path):
    for name, keys in {"rwkv": RWKV | LONG_HEADER, "runic": {"tokenizer.ggml.model": ("runic", STRING, None)}}.items():
        rewrite(wide / "f16.gguf", tmp_path / "m.gguf", keys)
        hub.repositories[f"a/{name}"] = {"m.gguf": (tmp_path / "m.gguf").read_bytes()}
    assert packwise("tokenize", "a/rwkv", "Hello").stdout == packwise("tokenize", wide / "f16.gguf", "Hello").stdout
    assert "rwkv7" in packwise("inspect", "a/rwkv", env={"HF_HUB_CACHE": tmp_path / "empty"}).stdout
    packwise("logits", "a/runic", "--ids", "1,2", "-o", tmp_path / "out.npy")
    assert len(np.load(tmp_path / "out.npy")) == 2


def test_a_checkpoint_is_judged_with_all_its_small_files_and_no_weights(hub, tmp_path):
    stems = "generation_config tokenizer tokenizer_config special_tokens_map model.safetensors.index modules"
    stems += " 1_Pooling/config 2_Dense/config sentence_bert_config config_sentence_transformers"
    stems += " hf_quant_config quantize_config quantization_config"
    small = {f"{stem}.json": b"{}" for stem in stems.split()} | {"chat_template.jinja": b"", "tokenizer.model": b"x"}
    small |= {"config.json": json.dumps({"model_type": "mamba"}).encode(), "modules.json": b"[]"}
    hub.repositories[REPO] = small | {
        "model.safetensors": b"x",
        "2_Dense/model.safetensors": b"y",
        "onnx/config.json": b"",
    }
    refusal("pull", REPO)
    (snapshot,) = tmp_path.glob("hub/models*/snapshots/*")
    assert {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.*")} == set(small)
