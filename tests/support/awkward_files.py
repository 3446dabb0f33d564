"""Write small GGUF files in the forms that people really end up with, and cases.json, which lists them.

    cd tests && python -m support.awkward_files DIR

Each case has a `file` and one expectation:
    same_as     the logits equal those of that clean file
    like_peer   the logits differ from the clean file's, in the way llama.cpp's do
    error       a refusal whose message matches this case-insensitive pattern
"""

import json
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType as V

from support import shaped_model

Keys = dict[str, tuple[Any, V, V | None] | None]
Tensors = dict[str, tuple[np.ndarray, gguf.GGMLQuantizationType]]
F32 = gguf.GGMLQuantizationType.F32


def rewrite(
    source: Path,
    target: Path,
    keys: Keys | None = None,
    edit: Callable[[Tensors], object] | None = None,
    alignment: int | None = None,
    **options: Any,
) -> None:
    """Copy `source` with some keys replaced, or by None removed, and its tensors passed through `edit`."""
    reader = gguf.GGUFReader(source)
    fields: Keys = {
        name: (field.contents(), field.types[0], field.types[1] if len(field.types) > 1 else None)
        for name, field in reader.fields.items()
        if not name.startswith("GGUF.")
    } | (keys or {})
    tensors: Tensors = {t.name: (np.array(t.data), t.tensor_type) for t in reader.tensors}
    if edit:
        edit(tensors)
    writer = gguf.GGUFWriter(target, fields.pop("general.architecture")[0], **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, field in fields.items():
        if field is not None:
            writer.add_key_value(name, *field)
    for name, (data, tensor_kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=tensor_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def u32(value: int) -> tuple[int, V, None]:
    return value, V.UINT32, None


def rope_scaling(kind: str) -> Keys:
    return {
        "llama.rope.scaling.type": (kind, V.STRING, None),
        "llama.rope.scaling.factor": (4.0, V.FLOAT32, None),
        "llama.rope.scaling.original_context_length": u32(8192),
    }


OLLAMA_KEYS: Keys = {
    "qwen35.attention.head_count_kv": ([0, 0, 0, 2], V.ARRAY, V.UINT32),
    "qwen35.ssm.v_head_reordered": (True, V.BOOL, None),
    "qwen35.mrope_sections": ([11, 11, 10], V.ARRAY, V.INT32),
    "qwen35.rope.mrope_section": ([11, 11, 10], V.ARRAY, V.INT32),
    "qwen35.rope.mrope_interleaved": (True, V.BOOL, None),
    "qwen35.vision.block_count": u32(1),
    "qwen35.vision_start_token_id": u32(6),
    "qwen35.image_token_id": u32(5),
}


def as_ollama_writes(tensors: Tensors) -> None:
    for name in [name for name in tensors if name.endswith("ssm_dt.bias")]:
        tensors[name.removesuffix(".bias")] = tensors.pop(name)
    for name in ["v.blk.0.attn_q.weight", "mtp.fc.weight"]:
        tensors[name] = (np.ones((8, 8), np.float32), F32)


def add_mtp_block(tensors: Tensors) -> None:
    tensors.update({name.replace(".3.", ".4."): tensor for name, tensor in tensors.items() if ".3." in name})
    tensors["blk.4.nextn.enorm.weight"] = tensors["output_norm.weight"]


def fuse_experts(tensors: Tensors) -> None:
    for name in [name for name in tensors if "ffn_gate_exps" in name]:
        (gate, kind), (up, _) = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
        tensors[name.replace("gate", "gate_up")] = (np.concatenate([gate, up], axis=1), kind)


def write_cases(folder: Path) -> list[dict[str, Any]]:
    llama, qwen = folder / "clean-llama.gguf", folder / "clean-qwen35.gguf"
    shaped_model.write("tiny-llama", str(llama), "Q4_K_M", 0)
    shaped_model.write("tiny-qwen35", str(qwen), "Q4_K_M", 0)
    clean, cases = llama.read_bytes(), []

    def case(name: str, **expect: Any) -> Path:
        cases.append({"file": name, **expect})
        return folder / name

    def patched(offset: int, layout: str, value: int) -> bytes:
        return clean[:offset] + struct.pack(layout, value) + clean[offset + struct.calcsize(layout) :]

    same = {"same_as": llama.name}
    case("version-2.gguf", **same).write_bytes(patched(4, "<I", 2))
    case("sha256-0123abcd", **same).write_bytes(clean)
    case("Mein Modell (größer) 模型.GGUF", **same).write_bytes(clean)
    case("trailing-padding.gguf", **same).write_bytes(clean + bytes(4096))
    rewrite(llama, case("alignment-64.gguf", **same), alignment=64)
    rewrite(llama, case("unknown-keys.gguf", **same), {"vendor.notes": (["a", "b"], V.ARRAY, V.STRING)})
    rewrite(llama, case("per-layer-heads.gguf", **same), {"llama.attention.head_count_kv": ([2] * 4, V.ARRAY, V.INT32)})
    rewrite(llama, folder / "split.gguf", split_max_tensors=14)
    case("split-00001-of-00003.gguf", **same)
    case("split-00002-of-00003.gguf", **same)
    absent_mtp: Keys = {"qwen35.block_count": u32(5), "qwen35.nextn_predict_layers": u32(1)}
    rewrite(qwen, case("declares-absent-mtp-block.gguf", same_as=qwen.name), absent_mtp)
    three_sections: Keys = {"qwen35.rope.dimension_sections": ([11, 11, 10], V.ARRAY, V.INT32)}
    rewrite(qwen, case("three-rope-sections.gguf", same_as=qwen.name), three_sections)
    rewrite(qwen, case("ollama-dialect.gguf", same_as=qwen.name), OLLAMA_KEYS | three_sections, as_ollama_writes)
    rewrite(qwen, case("mtp-block.gguf", same_as=qwen.name), absent_mtp, add_mtp_block)
    experts = folder / "clean-qwen35moe.gguf"
    shaped_model.write("tiny-qwen35moe", str(experts), "Q4_K_M", 0)
    rewrite(experts, case("fused-experts.gguf", same_as=experts.name), edit=fuse_experts)

    factors = {"rope_freqs.weight": (np.linspace(1, 8, 32, dtype=np.float32), F32)}
    rewrite(llama, case("rope-factors.gguf", like_peer=True), edit=lambda t: t.update(factors))
    rewrite(llama, case("rope-linear.gguf", like_peer=True), rope_scaling("linear"))
    rewrite(llama, case("rope-yarn.gguf", like_peer=True), rope_scaling("yarn"))

    # The names below hold none of the words their messages need.
    case("bad-01.gguf", error="empty").write_bytes(b"")
    case("bad-02.gguf", error="truncated|incomplete").write_bytes(clean[: len(clean) * 2 // 3])
    case("bad-03.gguf", error="truncated|incomplete").write_bytes(clean[:5000])
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize {len(clean)}\n"
    case("bad-04.gguf", error="lfs").write_text(pointer)
    case("bad-05.gguf", error="html|web page").write_text("<!DOCTYPE html>\n<html><body>Sign in</body></html>\n")
    case("bad-06.gguf", error="tensor.*(count|limit)|(number|count|claims|declares).*tensor").write_bytes(
        patched(8, "<Q", 2**60)
    )
    case("bad-07.gguf", error="endian").write_bytes(patched(4, ">I", 3))
    name = b"output_norm.weight"  # one dimension, so its type follows 12 bytes after its name
    case("bad-08.gguf", error="Q4_0_4_4").write_bytes(patched(clean.index(name) + len(name) + 12, "<I", 31))
    rewrite(llama, case("bad-09.gguf", error="blk.2.ffn_up"), edit=lambda t: t.pop("blk.2.ffn_up.weight"))
    short_norm = {"blk.1.attn_norm.weight": (np.ones(128, np.float32), F32)}
    rewrite(llama, case("bad-10.gguf", error="blk.1.attn_norm"), edit=lambda t: t.update(short_norm))
    rewrite(llama, case("bad-11.gguf", error="head_count"), {"llama.attention.head_count": u32(0)})
    rewrite(llama, case("bad-12.gguf", error="projector|mmproj"), {"general.architecture": ("clip", V.STRING, None)})
    rewrite(llama, folder / "bad-13.gguf", split_max_tensors=14)
    (folder / "bad-13-00003-of-00003.gguf").unlink()
    case("bad-13-00001-of-00003.gguf", error="00003-of-00003")
    extra = {"blk.0.attn_q_norm.weight": (np.ones(64, np.float32), F32)}
    rewrite(llama, case("bad-14.gguf", error="blk.0.attn_q_norm"), edit=lambda t: t.update(extra))
    rewrite(llama, case("bad-15.gguf", error="clamp_kqv"), {"llama.attention.clamp_kqv": (8.0, V.FLOAT32, None)})
    rewrite(llama, case("bad-16.gguf", error="scaling.type.*dynamic"), rope_scaling("dynamic"))
    rewrite(llama, case("bad-17.gguf", error="rwkv7.*llama"), {"general.architecture": ("rwkv7", V.STRING, None)})
    grouped: Keys = {"qwen35.ssm.v_head_reordered": (False, V.BOOL, None)}
    rewrite(qwen, case("bad-18.gguf", error="v_head_reordered"), grouped)
    return cases


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    output = Path(sys.argv[1])
    output.mkdir(parents=True, exist_ok=True)
    (output / "cases.json").write_text(json.dumps(write_cases(output), indent=1, ensure_ascii=False), "utf-8")
