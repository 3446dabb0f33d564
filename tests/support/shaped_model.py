"""Write a GGUF with a published model's shapes and quantization mix, and seeded random weights.

Speed and memory depend on shapes and types, not on trained values, so these files stand in for
multi-gigabyte checkpoints in benchmarks. Their text is noise: never quote quality or speculative
decoding figures from them. The `tiny-*` shapes are for comparing logits between engines.

    pip install gguf numpy
    shaped_model.py qwen3.5-4b out.gguf [--mix Q4_K_M|TYPE] [--seed N] [--mmproj TYPE]

--mmproj also writes the shape's vision tower, beside the model as mmproj-out.gguf.
"""

import argparse
import enum
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as T


class Newer(enum.IntEnum):
    """The types that the gguf package cannot compute. It names only the first."""

    Q1_0 = 41
    Q2_0 = 42
    F8_E4M3 = 43


Kind = T | Newer
# The values and the bytes in a block.
SIZES: dict[Kind, tuple[int, int]] = {
    **gguf.GGML_QUANT_SIZES,
    Newer.Q1_0: (128, 18),
    Newer.Q2_0: (64, 18),
    Newer.F8_E4M3: (1, 1),
}
FILE_TYPES = {name.removeprefix("MOSTLY_"): kind.value for name, kind in gguf.LlamaFileType.__members__.items()}
FILE_TYPES |= {"Q1_0": 40, "Q2_0": 41, "F8_E4M3": 42}


@dataclass(frozen=True)
class Shape:
    arch: str
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int  # the shared expert's width in a mixture of experts
    vocab: int
    tied: bool = True
    experts: int = 0
    experts_used: int = 0
    expert_ffn: int = 0
    delta_key_heads: int = 0  # gated delta net: three layers in four, where non-zero
    delta_value_heads: int = 0
    latent: int = 0  # latent attention, where non-zero; then the first layer is dense, with the width `dense_ffn`
    dense_ffn: int = 0
    mamba_heads: int = 0  # Mamba-2: nine layers in ten, where non-zero


DELTA_HEAD_DIM, DELTA_CONV, FULL_ATTENTION_EVERY = 128, 4, 4
LATENT_ROPE_DIM = 64
MAMBA_HEAD_DIM, MAMBA_STATE, MAMBA_CONV = 64, 128, 4

TINY_QWEN35 = Shape("qwen35", 256, 4, 4, 2, 256, 512, 1024, delta_key_heads=2, delta_value_heads=4)
TINY_EXPERTS: dict[str, Any] = {"tied": False, "experts": 8, "experts_used": 2, "expert_ffn": 256}
SHAPES = {
    "llama-3.2-1b": Shape("llama", 2048, 16, 32, 8, 64, 8192, 128256),
    "llama-3.2-3b": Shape("llama", 3072, 28, 24, 8, 128, 8192, 128256),
    "qwen1.5-moe-a2.7b": Shape("qwen2moe", 2048, 24, 16, 16, 128, 5632, 151936, False, 60, 4, 1408),
    "qwen3.5-0.8b": Shape("qwen35", 1024, 24, 8, 2, 256, 3584, 248320, delta_key_heads=16, delta_value_heads=16),
    "qwen3.5-4b": Shape("qwen35", 2560, 32, 16, 4, 256, 9216, 248320, delta_key_heads=16, delta_value_heads=32),
    # Qwen3.5-35B-A3B cut from 40 layers to 8, so that it fits beside a peer in 24 GiB.
    "qwen3.5-35b-a3b-8l": Shape("qwen35moe", 2048, 8, 16, 2, 256, 512, 248320, False, 256, 8, 512, 16, 32),
    # DeepSeek-V2-Lite cut from 27 layers to 6, and Granite 4.0 H Micro from 40 to 10.
    "deepseek-v2-lite-6l": Shape("deepseek2", 2048, 6, 16, 1, 128, 2816, 102400, False, 64, 6, 1408, 0, 0, 512, 10944),
    "granite-4.0-h-micro-10l": Shape("granitehybrid", 2048, 10, 32, 8, 64, 8192, 100352, mamba_heads=64),
    # Llama-3.2-1B cut to 4 layers and a quarter of its vocabulary, for comparing block formats.
    "llama-3.2-1b-4l": Shape("llama", 2048, 4, 32, 8, 64, 8192, 32064),
    "tiny-llama": Shape("llama", 256, 4, 4, 2, 64, 512, 1024),
    "tiny-qwen2moe": replace(Shape("qwen2moe", 256, 4, 4, 4, 64, 512, 1024), **TINY_EXPERTS),
    "tiny-qwen35": TINY_QWEN35,
    "tiny-qwen35moe": replace(TINY_QWEN35, arch="qwen35moe", **TINY_EXPERTS),
}

# The width and the layers of a shape's vision tower. Its heads have 64 channels.
TOWERS = {"qwen3.5-0.8b": (768, 12), "qwen3.5-4b": (1024, 24)}
PATCH_SIZE, TOWER_POSITIONS = 16, 48

# Beside Q4_K_M, a mix may be any one type that has a dequantizer.
MIXES = ["Q4_K_M", "F32", "F16", *(kind.name for kind in gguf.quants._type_traits), *Newer.__members__]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
IMAGE_MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
IMAGE_CHATML = CHATML.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    f"{{{{ part.text if part.type == 'text' else '{''.join(IMAGE_MARKS)}' }}}}"
    "{% endfor %}{% endif %}",
)

Dims = tuple[int, ...]


def attention_tensors(s: Shape) -> Iterator[tuple[str, Dims]]:
    q, kv, gated = s.heads * s.head_dim, s.kv_heads * s.head_dim, bool(s.delta_key_heads)
    yield "attn_q.weight", (2 * q if gated else q, s.hidden)
    yield "attn_k.weight", (kv, s.hidden)
    yield "attn_v.weight", (kv, s.hidden)
    yield "attn_output.weight", (s.hidden, q)
    if gated:
        yield from (("attn_q_norm.weight", (s.head_dim,)), ("attn_k_norm.weight", (s.head_dim,)))
    if s.arch == "qwen2moe":
        yield from (("attn_q.bias", (q,)), ("attn_k.bias", (kv,)), ("attn_v.bias", (kv,)))


def delta_net_tensors(s: Shape) -> Iterator[tuple[str, Dims]]:
    value = s.delta_value_heads * DELTA_HEAD_DIM
    qkv = 2 * s.delta_key_heads * DELTA_HEAD_DIM + value
    yield "attn_qkv.weight", (qkv, s.hidden)
    yield "attn_gate.weight", (value, s.hidden)
    yield "ssm_conv1d.weight", (qkv, DELTA_CONV)
    yield "ssm_dt.bias", (s.delta_value_heads,)
    yield "ssm_a", (s.delta_value_heads,)
    yield "ssm_alpha.weight", (s.delta_value_heads, s.hidden)
    yield "ssm_beta.weight", (s.delta_value_heads, s.hidden)
    yield "ssm_norm.weight", (DELTA_HEAD_DIM,)
    yield "ssm_out.weight", (s.hidden, value)


def latent_attention_tensors(s: Shape) -> Iterator[tuple[str, Dims]]:
    yield "attn_q.weight", (s.heads * (s.head_dim + LATENT_ROPE_DIM), s.hidden)
    yield "attn_kv_a_mqa.weight", (s.latent + LATENT_ROPE_DIM, s.hidden)
    yield "attn_kv_a_norm.weight", (s.latent,)
    yield "attn_k_b.weight", (s.heads, s.latent, s.head_dim)
    yield "attn_v_b.weight", (s.heads, s.head_dim, s.latent)
    yield "attn_output.weight", (s.hidden, s.heads * s.head_dim)


def mamba_tensors(s: Shape) -> Iterator[tuple[str, Dims]]:
    inner = s.mamba_heads * MAMBA_HEAD_DIM
    channels = inner + 2 * MAMBA_STATE
    yield "ssm_in.weight", (inner + channels + s.mamba_heads, s.hidden)
    yield "ssm_conv1d.weight", (channels, MAMBA_CONV)
    yield "ssm_conv1d.bias", (channels,)
    yield "ssm_dt.bias", (s.mamba_heads,)
    yield "ssm_a", (s.mamba_heads, 1)
    yield "ssm_d", (s.mamba_heads, 1)
    yield "ssm_norm.weight", (1, inner)
    yield "ssm_out.weight", (s.hidden, inner)


def is_mamba(s: Shape, layer: int) -> bool:
    return bool(s.mamba_heads) and layer % 10 != 5


def mixer_tensors(s: Shape, layer: int) -> Iterator[tuple[str, Dims]]:
    if s.delta_key_heads and (layer + 1) % FULL_ATTENTION_EVERY:
        return delta_net_tensors(s)
    if is_mamba(s, layer):
        return mamba_tensors(s)
    return latent_attention_tensors(s) if s.latent else attention_tensors(s)


def feed_forward_tensors(s: Shape, layer: int) -> Iterator[tuple[str, Dims]]:
    banks: list[tuple[str, Dims, int]] = [("", (), s.dense_ffn or s.ffn)]
    if s.experts and (layer or not s.dense_ffn):
        yield "ffn_gate_inp.weight", (s.experts, s.hidden)
        if not s.latent:
            yield "ffn_gate_inp_shexp.weight", (s.hidden,)
        banks = [("_exps", (s.experts,), s.expert_ffn), ("_shexp", (), s.ffn)]
    for suffix, stack, width in banks:
        yield f"ffn_gate{suffix}.weight", (*stack, width, s.hidden)
        yield f"ffn_up{suffix}.weight", (*stack, width, s.hidden)
        yield f"ffn_down{suffix}.weight", (*stack, s.hidden, width)


def tensors(s: Shape) -> Iterator[tuple[str, Dims]]:
    yield "token_embd.weight", (s.vocab, s.hidden)
    yield "output_norm.weight", (s.hidden,)
    if not s.tied:
        yield "output.weight", (s.vocab, s.hidden)
    second_norm = "post_attention_norm" if s.delta_key_heads else "ffn_norm"
    for layer in range(s.layers):
        norms = [("attn_norm.weight", (s.hidden,)), (f"{second_norm}.weight", (s.hidden,))]
        for name, dims in itertools.chain(norms, mixer_tensors(s, layer), feed_forward_tensors(s, layer)):
            yield f"blk.{layer}.{name}", dims


def tower_tensors(width: int, layers: int, output: int) -> Iterator[tuple[str, Dims]]:
    yield "v.patch_embd.weight.1", (width, 3, PATCH_SIZE, PATCH_SIZE)
    yield "v.position_embd.weight", (TOWER_POSITIONS**2, width)
    with_bias: dict[str, Dims] = {"v.patch_embd": (width, 3, PATCH_SIZE, PATCH_SIZE), "v.post_ln": (width,)}
    with_bias |= {"mm.0": (4 * width, 4 * width), "mm.2": (output, 4 * width)}
    block: dict[str, Dims] = {"ln1": (width,), "attn_qkv": (3 * width, width), "attn_out": (width, width)}
    block |= {"ln2": (width,), "ffn_up": (4 * width, width), "ffn_down": (width, 4 * width)}
    with_bias |= {f"v.blk.{layer}.{name}": dims for layer in range(layers) for name, dims in block.items()}
    for name, dims in with_bias.items():
        yield from ((f"{name}.weight", dims), (f"{name}.bias", dims[:1]))


def tensor_type(s: Shape, mix: str, name: str, dims: Dims) -> Kind:
    """The Q4_K_M mix keeps the output head, and half of the value and down projections, at six bits."""
    if len(dims) == 1 or 1 in dims or "conv1d" in name or "gate_inp" in name:
        return T.F32
    head = name == ("token_embd.weight" if s.tied else "output.weight")
    if mix in Newer.__members__:
        return Newer[mix]
    if mix != "Q4_K_M":
        return T.Q6_K if head and mix == "Q4_0" else T[mix]
    wide = head
    if any(part in name for part in ("attn_v.", "attn_qkv.", "ffn_down")):
        layer, eighth = int(name.split(".")[1]), s.layers // 8
        wide = layer < eighth or layer >= 7 * s.layers // 8 or (layer - eighth) % 3 == 2
    if dims[-1] % 256:
        return T.Q8_0 if wide else T.Q5_0
    return T.Q6_K if wide else T.Q4_K


def random_floats(rng: np.random.Generator, name: str, dims: Dims) -> np.ndarray:
    noise = rng.standard_normal(dims, dtype=np.float32)
    if re.search(r"norm|ln\d?\.weight", name):
        return 1 + 0.1 * noise
    if name.endswith("ssm_a"):  # stored as -exp(A_log)
        return -np.exp(noise - 2)
    return noise * np.float32(0.1 if name.endswith("bias") else dims[-1] ** -0.5)


# The deviation of random blocks whose step is 1.
UNIT_DEVIATION: dict[Kind, float] = {
    T.Q4_0: 4.6,
    T.Q5_0: 9.2,
    T.Q8_0: 74,
    T.Q3_K: 43,
    T.IQ4_NL: 68,
    T.IQ4_XS: 1250,
    T.TQ1_0: 0.8,
    T.TQ2_0: 1.2,
    T.IQ1_S: 7.5,
    T.IQ2_XXS: 52,
    T.IQ2_XS: 56,
    T.IQ2_S: 55,
    T.IQ3_XXS: 158,
    T.IQ3_S: 144,
    Newer.Q1_0: 1,
    Newer.Q2_0: 1.2,
}


def random_blocks(rng: np.random.Generator, kind: Kind, dims: Dims) -> np.ndarray:
    """Valid blocks whose values have mean 0 and a deviation near 1/sqrt(columns)."""
    if kind in (T.F16, T.BF16):
        return gguf.quants.quantize(random_floats(rng, "weight", dims), kind).view(np.uint8)
    if kind == Newer.F8_E4M3:  # at 1/256 of its value, it is a half's sign, low four bits of exponent and three more
        halves = (random_floats(rng, "weight", dims) / 256).astype(np.float16).view(np.uint16) + 0x40
        return (halves >> 8 & 0x80 | halves >> 7 & 0x7F).astype(np.uint8)
    values, size = SIZES[kind]
    count, deviation = int(np.prod(dims)) // values, dims[-1] ** -0.5
    words = rng.integers(0, 2**64, -(-count * size // 8), dtype=np.uint64)
    blocks = words.view(np.uint8)[: count * size].reshape(count, size)
    spread = deviation * rng.uniform(0.8, 1.2, (count, 1)).astype(np.float32)

    def half(scale: np.ndarray) -> np.ndarray:
        return scale.astype(np.float16).view(np.uint8)

    if kind in (T.Q4_K, T.Q5_K):  # each group's minimum equals its scale (48..63), which centres the values
        step, middle = (spread / 256, 7.5) if kind == T.Q4_K else (spread / 512, 15.5)
        blocks[:, 0:2], blocks[:, 2:4] = half(step), half(middle * step)
        blocks[:, 4:8] |= 0xF0
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 0x0F) * 0x11
    elif kind == T.Q6_K:
        blocks[:, 208:210] = half(spread / (18.5 * 74))
    elif kind in (T.Q4_1, T.Q5_1):
        step, middle = (spread / 4.6, 7.5) if kind == T.Q4_1 else (spread / 9.2, 15.5)
        blocks[:, 0:2], blocks[:, 2:4] = half(step), half(-middle * step)
    elif kind == T.Q2_K:
        blocks[:, :16] = (blocks[:, :16] & 0x0F) * 0x11
        blocks[:, 80:82], blocks[:, 82:84] = half(spread / 10), half(1.5 * spread / 10)
    elif kind == T.MXFP4:
        blocks[:, :1] = np.round(128 + np.log2(spread / 5.8))
    elif kind == T.NVFP4:
        blocks[:, :4] = gguf.quants.NVFP4.fp32_to_ue4m3(spread / 2.9)
    elif kind == T.IQ1_M:  # the step's four nibbles lie on top of the four words of scales
        nibbles = half(spread / 7.5).view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        signs = rng.choice(np.array([-1, 1], np.float32), (count, 1))
        at = size - 2 if kind in (T.Q3_K, T.TQ1_0, T.TQ2_0) else 0
        blocks[:, at : at + 2] = half(signs * spread / UNIT_DEVIATION[kind])
        if kind == T.Q8_0:  # quantizers never write -128, and some kernels rely on that
            quants = blocks[:, 2:]
            quants[quants == 0x80] = 0
    return blocks.reshape(*dims[:-1], -1)


def add_tokenizer(writer: gguf.GGUFWriter, size: int, sees: bool = False) -> None:
    """A byte-level BPE of the right size: all bytes, then runs of printable ASCII, then ChatML marks."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(b) for b in printable] + [chr(256 + i) for i in range(256 - len(printable))]
    letters, marks = tokens[:94], [*(IMAGE_MARKS if sees else []), "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    runs = itertools.chain(itertools.product(letters, repeat=2), itertools.product(letters, repeat=3))
    merged = ["".join(run) for run in itertools.islice(runs, size - len(tokens) - len(marks))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens + merged + marks)
    writer.add_token_types([gguf.TokenType.NORMAL] * (size - len(marks)) + [gguf.TokenType.CONTROL] * len(marks))
    writer.add_token_merges([f"{token[:-1]} {token[-1]}" for token in merged])
    writer.add_bos_token_id(size - 3)
    writer.add_eos_token_id(size - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(IMAGE_CHATML if sees else CHATML)


def add_hyperparameters(writer: gguf.GGUFWriter, s: Shape) -> None:
    writer.add_block_count(s.layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(s.hidden)
    writer.add_feed_forward_length(s.dense_ffn or s.ffn)
    writer.add_head_count(s.heads)
    kv_heads = [0 if is_mamba(s, layer) else s.kv_heads for layer in range(s.layers)]
    writer.add_head_count_kv(kv_heads if s.mamba_heads else s.kv_heads)
    writer.add_key_length(s.latent + LATENT_ROPE_DIM if s.latent else s.head_dim)
    writer.add_value_length(s.latent or s.head_dim)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7 if s.delta_key_heads else 5e5)
    writer.add_rope_dimension_count(LATENT_ROPE_DIM if s.latent else s.head_dim // (4 if s.delta_key_heads else 1))
    if s.experts:
        writer.add_expert_count(s.experts)
        writer.add_expert_used_count(s.experts_used)
        writer.add_expert_feed_forward_length(s.expert_ffn)
    if s.latent:
        writer.add_leading_dense_block_count(1)
        writer.add_expert_shared_count(s.ffn // s.expert_ffn)
        writer.add_q_lora_rank(0)
        writer.add_kv_lora_rank(s.latent)
        writer.add_key_length_mla(s.head_dim + LATENT_ROPE_DIM)
        writer.add_value_length_mla(s.head_dim)
    elif s.experts:
        writer.add_expert_shared_feed_forward_length(s.ffn)
    if s.mamba_heads:
        writer.add_rope_scaling_finetuned(False)
        writer.add_residual_scale(0.22)
        writer.add_ssm_conv_kernel(MAMBA_CONV)
        writer.add_ssm_state_size(MAMBA_STATE)
        writer.add_ssm_group_count(1)
        writer.add_ssm_time_step_rank(s.mamba_heads)
        writer.add_ssm_inner_size(s.mamba_heads * MAMBA_HEAD_DIM)
    if s.delta_key_heads:
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_full_attention_interval(FULL_ATTENTION_EVERY)
        writer.add_ssm_conv_kernel(DELTA_CONV)
        writer.add_ssm_state_size(DELTA_HEAD_DIM)
        writer.add_ssm_group_count(s.delta_key_heads)
        writer.add_ssm_time_step_rank(s.delta_value_heads)
        writer.add_ssm_inner_size(s.delta_value_heads * DELTA_HEAD_DIM)


def write(name: str, path: str, mix: str, seed: int, sees: bool = False) -> None:
    s = SHAPES[name]
    writer = gguf.GGUFWriter(path, s.arch)
    writer.add_name(f"{name} (random weights)")
    if mix in FILE_TYPES:
        writer.add_file_type(FILE_TYPES[mix])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_hyperparameters(writer, s)
    add_tokenizer(writer, s.vocab, sees)
    write_tensors(writer, [(tensor, dims, tensor_type(s, mix, tensor, dims)) for tensor, dims in tensors(s)], seed)


def write_tower(name: str, path: Path, kind: Kind, seed: int) -> None:
    """With the keys that llama.cpp's converter writes."""
    (width, layers), output = TOWERS[name], SHAPES[name].hidden
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("qwen3vl_merger")
    writer.add_vision_block_count(layers)
    writer.add_vision_embedding_length(width)
    writer.add_vision_feed_forward_length(4 * width)
    writer.add_vision_head_count(width // 64)
    writer.add_vision_projection_dim(output)
    writer.add_vision_patch_size(PATCH_SIZE)
    writer.add_vision_image_size(PATCH_SIZE * TOWER_POSITIONS)
    writer.add_vision_spatial_merge_size(2)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    found = tower_tensors(width, layers, output)
    write_tensors(writer, [(n, dims, kind if len(dims) == 2 and "embd" not in n else T.F32) for n, dims in found], seed)


def write_tensors(writer: gguf.GGUFWriter, plan: list[tuple[str, Dims, Kind]], seed: int) -> None:
    rng = np.random.default_rng(seed)
    for tensor, dims, kind in plan:
        values, size = SIZES[kind]
        writer.add_tensor_info(tensor, dims, np.dtype(np.float32), int(np.prod(dims)) // values * size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor, dims, kind in plan:
        writer.write_tensor_data(random_floats(rng, tensor, dims) if kind == T.F32 else random_blocks(rng, kind, dims))
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("output")
    parser.add_argument("--mix", choices=MIXES, default="Q4_K_M")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mmproj", choices=["Q8_0", "F16", "BF16"])
    args = parser.parse_args()
    if args.mmproj and args.shape not in TOWERS:
        parser.error(f"only {', '.join(TOWERS)} have a vision tower")
    write(args.shape, args.output, args.mix, args.seed, bool(args.mmproj))
    if args.mmproj:
        output = Path(args.output)
        write_tower(args.shape, output.with_name(f"mmproj-{output.name}"), T[args.mmproj], args.seed)
