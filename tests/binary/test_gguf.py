"""The container, read through `inspect` and checked against gguf-py."""

import json

import gguf
import numpy as np
import pytest

from support import packwise, refusal


def inspect(path):
    return json.loads(packwise("inspect", path, "--json").stdout)


def write(path, alignment=32, **options):
    """One tensor of every type that files hold, and one key of every type."""
    writer = gguf.GGUFWriter(path, "sample", **options)
    if alignment != 32:
        writer.add_custom_alignment(alignment)
    for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"):
        limits = np.iinfo(kind)
        getattr(writer, f"add_{kind}")(kind, limits.min or limits.max)
    writer.add_float32("float32", 0.1)
    writer.add_float64("float64", 0.1)
    writer.add_bool("bool", True)
    writer.add_string("string", "größer\n\x1b[31m")
    writer.add_array("strings", ["", "模型"])
    for kind, (_, block_bytes) in gguf.GGML_QUANT_SIZES.items():
        if kind.name != "Q8_1":  # It exists only in memory, and gguf-py has its size wrong.
            writer.add_tensor(kind.name, np.zeros((2, 3, 5 * block_bytes), np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tensors_in(*paths):
    return [
        {
            "name": tensor.name,
            "type": tensor.tensor_type.name,
            "shape": tensor.shape.tolist(),
            "bytes": tensor.n_bytes,
            "shard": shard,
            "offset": tensor.data_offset,
        }
        for shard, path in enumerate(paths)
        for tensor in gguf.GGUFReader(path).tensors
    ]


@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_every_key_and_tensor_reads_as_in_gguf_py(tmp_path, alignment):
    path = write(tmp_path / "sample.gguf", alignment)
    fields = gguf.GGUFReader(path).fields
    report = inspect(path)
    assert report["metadata"] == {key: field.contents() for key, field in fields.items() if "GGUF." not in key}
    assert report["tensors"] == tensors_in(path)


def test_a_split_file_opens_from_any_shard(tmp_path):
    write(tmp_path / "sample.gguf", split_max_tensors=12, small_first_shard=True)
    shards = sorted(tmp_path.iterdir())
    assert len(shards) == 4
    for shard in shards:
        assert inspect(shard)["tensors"] == tensors_in(*shards)


def test_the_summary_of_a_real_file(smollm2_q4_1):
    summary = " ".join(packwise("inspect", smollm2_q4_1).stdout.split())
    for fact in ("architecture llama", "parameters 134,515,008", "Q4_1 210 tensors", "llama.block_count 30"):
        assert fact in summary


def test_a_file_cannot_control_the_terminal(tmp_path):
    assert "\x1b" not in packwise("inspect", write(tmp_path / "sample.gguf")).stdout


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b'\x50\0\0\0\0\0\0\0{"__metadata__":', "safetensors"),
        (b"PK\3\4", "zip"),
        (b"tjgg\3\0\0\0", "old GGML"),
        (b"GGUF\1\0\0\0", "version 1"),
        (b"\xef\xbb\xbf\r\n<html>", "web page"),
        (bytes(600), "incomplete"),
        (b"hello", "not a GGUF file"),
    ],
)
def test_other_formats_are_named(tmp_path, start, cause):
    (tmp_path / "model.gguf").write_bytes(start)
    assert cause in refusal("inspect", "model.gguf", cwd=tmp_path)
