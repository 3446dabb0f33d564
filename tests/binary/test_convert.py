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

from support import BINARY, llama_cpp, packers, packwise, refusal, wide_model
from support.hub import MockHub, files_in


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
        ("config.json", lambda data: data.replace(b"llama", b"llam\xe1"), "not UTF-8"),
        ("config.json", lambda data: data[:-1] + b",}", "not valid JSON"),
        ("config.json", lambda data: data.replace(b'"llama"', b'"mamba"'), "mamba"),
        ("config.json", lambda data: data[:-1] + b',"quantization_config":{"quant_method":"hqq"}}', "hqq"),
        ("config.json", lambda data: data.replace(b'layers": 8', b'layers": 7'), "model.layers.7"),
    ],
)
def test_a_bad_checkpoint_is_explained(checkpoint, tmp_path, file, change, cause):
    (checkpoint / file).write_bytes(change((checkpoint / file).read_bytes()))
    assert cause in refusal("convert", checkpoint, "-o", tmp_path / "out.gguf")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_reads_the_same(wide, checkpoint, tmp_path, encoding):
    shard(checkpoint)
    for path in checkpoint.glob("*.json"):
        path.write_bytes(path.read_bytes().decode().replace("\n", "\r\n").encode(encoding))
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


def small_file(name, content):
    return lambda files: files | {name: json.dumps(content).encode()}


def changed(name, **settings):
    return lambda files: small_file(name, json.loads(files[name]) | settings)(files)


def also_indexed(tensor):
    def change(files):
        listed = json.loads(files[INDEX])["weight_map"]
        return small_file(INDEX, {"weight_map": listed | {tensor: listed["lm_head.weight"]}})(files)

    return change


def unsharded(change):
    return lambda files: (
        {name: data for name, data in change(files).items() if "safetensors" not in name} | {"model.safetensors": b"0"}
    )


def quantized(**settings):
    return changed("config.json", quantization_config=settings)


def compressed(weights=None, **settings):
    groups = {"group_0": {"weights": {"type": "int", "num_bits": 4} | (weights or {})}}
    return quantized(
        **{"quant_method": "compressed-tensors", "format": "pack-quantized"} | settings, config_groups=groups
    )


INDEX = "model.safetensors.index.json"
ROTATION = {"config_groups": {"R4": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}
REFUSED_EARLY = {
    "mamba": changed("config.json", model_type="mamba"),
    "hidden_act": changed("config.json", hidden_act="relu"),
    "bitsandbytes": quantized(quant_method="bitsandbytes"),
    '"group_size":64': quantized(group_size=64),
    "marlin": quantized(quant_method="gptq", bits=4, checkpoint_format="marlin"),
    "is_marlin_format": small_file("quantize_config.json", {"bits": 4, "is_marlin_format": True}),
    "bits = 5": quantized(quant_method="gptq", bits=4, dynamic={".*down_proj": {"bits": 5}}),
    "rotation": quantized(quant_method="gptq", bits=4, rotation="hadamard"),
    "GEMV": quantized(quant_method="awq", bits=4, version="GEMV"),
    "llm-awq": quantized(quant_method="awq", bits=4, backend="llm-awq"),
    "weight_scale_semantics": quantized(quant_method="fp8", weight_scale_semantics="inverse"),
    "marlin-24": compressed(format="marlin-24"),
    "codebook": compressed({"type": "codebook"}),
    "sparse-24-bitmask": compressed(sparsity_config={"format": "sparse-24-bitmask"}),
    "transform_config": compressed(transform_config=ROTATION),
    "NVFP4_AWQ": small_file("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4_AWQ"}}),
    "up_proj.pre_quant_scale": also_indexed("model.layers.0.mlp.up_proj.pre_quant_scale"),
    "act.scales": lambda files: quantized(quant_method="awq")(also_indexed("model.layers.0.mlp.act.scales")(files)),
    "up_proj.qweight": also_indexed("model.layers.0.mlp.up_proj.qweight"),
    "v_head.summary.weight": also_indexed("v_head.summary.weight"),
    "LlamaForTokenClassification": unsharded(changed("config.json", architectures=["LlamaForTokenClassification"])),
    "no LM head": unsharded(changed("config.json", architectures=["LlamaModel"])),
    "LlamaForSequenceClassification": lambda files: changed(
        "config.json", architectures=["LlamaForSequenceClassification"]
    )(also_indexed("score.weight")(files)),
    "WordLevel": changed("tokenizer.json", model={"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}),
    "Dense": small_file("modules.json", [{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]),
}


@pytest.fixture
def hub(tmp_path):
    hub = MockHub()
    hub.env = {"HF_ENDPOINT": hub.endpoint, "HF_HOME": tmp_path, "HF_HUB_CACHE": "", "HF_TOKEN": ""}
    hub.env["NO_PROXY"] = "127.0.0.1"
    yield hub
    hub.close()


def test_a_repository_is_refused_before_its_weights_are_fetched(checkpoint, hub):
    shard(checkpoint)
    files = files_in(checkpoint)
    for number, (cause, change) in enumerate(REFUSED_EARLY.items()):
        hub.repositories[f"a/b{number}"] = change(files)
        assert cause in refusal("pull", f"a/b{number}", env=hub.env)
        assert not hub.downloads(), cause


def test_a_repository_is_converted(checkpoint, hub):
    dense = load_file(checkpoint / "model.safetensors")
    stored, _ = packers.pack(dense, packers.gptq(4, 128, bias=True), lambda name: ".1.mlp" in name)
    wide_model.save(checkpoint, stored, quantization_config={"quant_method": "gptq", "bits": 4})
    shard(checkpoint)
    hub.repositories = {"a/Known": files_in(checkpoint)}
    assert "from GPTQ to Q8_0" in packwise("pull", "a/Known", env=hub.env).stderr
    report = json.loads(packwise("inspect", "a/Known", "--json", env=hub.env).stdout)
    assert report["name"] == "Known"
    assert {"F32", "Q8_0"} <= set(report["types"])
