"""Reading sources and writing files. Each family's numbers are checked in its own table, and types in test_quantize."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support import BINARY, families, llama_cpp, logits, packwise, refusal, wide_model
from support.hub import MockHub


@pytest.fixture
def checkpoint(wide, tmp_path):
    return shutil.copytree(wide / "checkpoint", tmp_path / "checkpoint")


def convert(source, output, kind="F16", *flags):
    return [
        Path(line) for line in packwise("convert", source, "-o", output, "--type", kind, *flags).stdout.splitlines()
    ]


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: values for name, values in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def test_a_sharded_checkpoint_gives_the_same_file(wide, checkpoint, tmp_path):
    shard(checkpoint)
    save_file({"other": np.zeros(1)}, checkpoint / "consolidated.safetensors")
    assert convert(checkpoint, tmp_path / "out.gguf")[0].read_bytes() == (wide / "f16.gguf").read_bytes()
    (checkpoint / "model-00002-of-00003.safetensors").unlink()
    assert "model-00002-of-00003.safetensors" in refusal("convert", checkpoint, "-o", tmp_path / "out.gguf")


def test_the_result_does_not_depend_on_threads_or_on_the_sources_format(wide, tmp_path):
    (one,) = convert(wide / "checkpoint", tmp_path / "one.gguf", "Q4_K_M", "-t", 1)
    (five,) = convert(wide / "f16.gguf", tmp_path / "five.gguf", "Q4_K_M", "-t", 5)
    assert wide_model.data(one) == wide_model.data(five)


def test_split_output_loads_in_llama_cpp_and_joins_again(wide, tmp_path):
    shards = convert(wide / "checkpoint", tmp_path / "split.gguf", "F16", "--split-max-size", "2.5MB")
    assert [path.name for path in shards] == [f"split-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    assert np.array_equal(llama_cpp.logits(shards[0], "Hello")[1], llama_cpp.logits(wide / "f16.gguf", "Hello")[1])
    (joined,) = convert(shards[1], tmp_path / "joined.gguf")
    assert wide_model.data(joined) == wide_model.data(wide / "f16.gguf")
    assert "split.count" not in gguf.GGUFReader(joined).fields


def test_no_input_is_ever_replaced(wide, checkpoint, tmp_path):
    first, *_ = convert(checkpoint, tmp_path / "m.gguf", "F16", "--split-max-size", "2.5MB")
    (tmp_path / "link.gguf").symlink_to(first)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert "another name" in refusal("convert", first, "-o", tmp_path / "link.gguf")
    assert "another name" in refusal(
        "convert", first, "-o", "m.gguf", "--split-max-size=2.5MB", "--type=F16", cwd=tmp_path
    )
    assert "another name" in refusal("convert", checkpoint, "-o", checkpoint / "model.safetensors")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (1e6, "too large")])
def test_a_failure_midway_leaves_the_earlier_file(tmp_path, value, cause):
    tensors = {name: values.astype(np.float32) for name, values in wide_model.weights().items()}
    tensors["model.layers.6.mlp.up_proj.weight"][5, 7] = value
    folder = wide_model.save(tmp_path / "checkpoint", tensors)
    (tmp_path / "out.gguf").write_text("earlier")
    message = refusal("convert", folder, "-o", tmp_path / "out.gguf")
    assert "blk.6.ffn_up.weight" in message
    assert cause in message
    assert {path.name: path.read_text() for path in tmp_path.iterdir() if path.is_file()} == {"out.gguf": "earlier"}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a killed process leaves a hidden partial file")
def test_a_killed_conversion_leaves_nothing(smollm2_checkpoint, tmp_path):
    def has_written(pid):
        return int(Path(f"/proc/{pid}/io").read_text().split("wchar:")[1].split()[0]) > 1 << 20

    with subprocess.Popen([BINARY, "convert", smollm2_checkpoint, "-o", tmp_path / "m", "--type=IQ4_NL", "-t1"]) as run:
        while not has_written(run.pid):
            assert run.poll() is None
            time.sleep(0.005)
        run.kill()
    assert (run.returncode, list(tmp_path.iterdir())) == (-9, [])


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("model.safetensors", lambda data: data[:-100], "truncated"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("config.json", lambda data: data.decode().encode("utf-16"), "UTF-16"),
        ("config.json", lambda data: data.decode().encode("utf-16-le"), "UTF-16"),
        ("config.json", lambda data: data[:-1] + b",}", "not valid JSON"),
        ("config.json", lambda data: data.replace(b'"llama"', b'"mamba"'), "mamba"),
        ("config.json", lambda data: data[:-1] + b',"quantization_config":{"quant_method":"awq"}}', "awq"),
        ("config.json", lambda data: data.replace(b'layers": 8', b'layers": 7'), "model.layers.7"),
    ],
)
def test_a_bad_checkpoint_is_explained(checkpoint, tmp_path, file, change, cause):
    (checkpoint / file).write_bytes(change((checkpoint / file).read_bytes()))
    assert cause in refusal("convert", checkpoint, "-o", tmp_path / "out.gguf")


def test_json_saved_on_windows_reads_the_same(wide, checkpoint, tmp_path):
    for path in checkpoint.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert convert(checkpoint, tmp_path / "out.gguf")[0].read_bytes() == (wide / "f16.gguf").read_bytes()


def test_a_checkpoint_given_as_model_is_converted_once_and_again_when_it_changes(checkpoint, tmp_path):
    def pull():
        done = packwise("pull", checkpoint, env={"HF_ASSETS_CACHE": tmp_path / "assets"})
        return Path(done.stdout.strip()), "Q8_0" in done.stderr

    first, announced = pull()
    assert announced
    assert wide_model.data(first) == wide_model.data(*convert(checkpoint, checkpoint / "beside.gguf", "Q8_0"))
    assert pull() == (first, False)
    (checkpoint / "chat_template.jinja").write_text("changed")
    second, _ = pull()
    assert gguf.GGUFReader(second).fields["tokenizer.chat_template"].contents() == "changed"
    assert list(tmp_path.glob("assets/**/*.gguf")) == [second]


def test_a_repository_is_converted_or_refused_before_its_weights_are_fetched(checkpoint, tmp_path):
    shard(checkpoint)
    hub, files = MockHub(), {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    hub.repositories = {"a/Known": files, "a/Unknown": files | {"config.json": b'{"model_type": "mamba"}'}}
    env = {
        "HF_ENDPOINT": hub.endpoint,
        "HF_HOME": tmp_path,
        "HF_HUB_CACHE": "",
        "HF_TOKEN": "",
        "NO_PROXY": "127.0.0.1",
    }
    try:
        assert "mamba" in refusal("pull", "a/Unknown", env=env)
        assert not hub.downloads()
        packwise("pull", "a/Known", env=env)
    finally:
        hub.close()
    report = json.loads(packwise("inspect", "a/Known", "--json", env=env).stdout)
    assert (report["name"], set(report["types"])) == ("Known", {"F32", "Q8_0"})


def exl2_layer(random, name, outputs, inputs=256):
    """Random codes, packed with Python's long integers, and the matrix that they stand for."""
    groups = [(8, 32), (6, 32), (5, 32), (4, 64), (3, 64), (2, 32)]
    largest = random.uniform(0.01, 0.02, len(groups)).astype(np.float16)
    roots = random.integers(1, 17, (len(groups), outputs))
    table, words, rows = [], [], []
    for (bits, count), top, root in zip(groups, largest, roots, strict=True):
        codes = random.integers(0, 2**bits, (count, outputs))
        streams = [sum(int(code) << bits * row for row, code in enumerate(column)) for column in codes.T]
        table += [bits, len(words)]
        words += [[stream >> start & 0xFFFFFFFF for stream in streams] for start in range(0, bits * count, 32)]
        rows.append((codes - 2 ** (bits - 1)) * (root / 16) ** 2 * float(top))
    inverse = random.permutation(inputs)
    nibbles = ((roots - 1).reshape(len(groups), -1, 8) << np.arange(0, 32, 4)).sum(-1)
    stored = {
        "q_weight": np.array(words, np.uint32).view(np.int32),
        "q_scale": nibbles.astype(np.uint32).view(np.int32),
        "q_scale_max": largest,
        "q_groups": np.array(table, np.int16),
        "q_invperm": inverse.astype(np.int32),
    }
    matrix = np.ascontiguousarray(np.concatenate(rows)[inverse].T, np.float32)
    return {f"{name}.{part}": values for part, values in stored.items()}, matrix


def test_exl2_is_unpacked_exactly_and_runs_as_q8_0(tmp_path):
    random, dense, packed = np.random.default_rng(1), wide_model.weights(), wide_model.weights()
    for name in [name for name in dense if ".1." in name and "_proj" in name] + ["lm_head.weight"]:
        pieces, dense[name] = exl2_layer(random, name.removesuffix(".weight"), len(packed.pop(name)))
        packed |= pieces
    # The vocabulary is not a multiple of 32, so the head is padded.
    for tensors in (dense, packed):
        tensors |= {
            name: tensors[name][:280] for name in ("lm_head.weight", "model.embed_tokens.weight") if name in tensors
        }
    plain = wide_model.save(tmp_path / "plain", dense, vocab_size=280)
    exl2 = wide_model.save(tmp_path / "exl2", packed, vocab_size=280, quantization_config={"quant_method": "exl2"})
    (exl2 / "model.safetensors").rename(exl2 / "output.safetensors")
    (exl2 / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "left-over.safetensors"}}')

    expected = wide_model.data(*convert(plain, tmp_path / "plain.gguf", "F32"))
    assert wide_model.data(*convert(exl2, tmp_path / "exl2.gguf", "F32")) == expected
    assert "from EXL2 to Q8_0" in packwise("pull", exl2, env={"HF_ASSETS_CACHE": tmp_path}).stderr

    packed["lm_head.q_groups"][3] += 1
    save_file(packed, exl2 / "output.safetensors")
    assert "lm_head.q_groups" in refusal("convert", exl2, "-o", tmp_path / "out.gguf")


def test_mxfp4_experts_are_carried_over_without_loss(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    families.build(families.CASES["gpt-oss"], tmp_path / "dense")
    shutil.copytree(tmp_path / "dense", tmp_path / "packed")
    random, dense = np.random.default_rng(2), load_file(tmp_path / "dense/model.safetensors")
    packed = dict(dense)
    for name in [name for name in dense if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = random.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = random.integers(120, 124, blocks.shape[:3], np.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        dense[name] = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)).float().numpy()
    for name, tensors in {"dense": dense, "packed": packed}.items():
        save_file(tensors, tmp_path / name / "model.safetensors")

    expected = wide_model.read(*convert(tmp_path / "dense", tmp_path / "dense.gguf", "F32"))
    (ours,) = convert(tmp_path / "packed", tmp_path / "packed.gguf", "Q8_0")
    stacks = {name: tensor for name, tensor in wide_model.read(ours).items() if name.endswith("_exps.weight")}
    assert len(stacks) == 6
    for name, (kind, values) in stacks.items():
        assert kind == "MXFP4"
        assert np.array_equal(values, expected[name][1])
    assert np.isfinite(logits(ours, [1, 2, 3])).all()
