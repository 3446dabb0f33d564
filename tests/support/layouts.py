"""Stores a model in the other ways that llama.cpp and Ollama read, each of which computes the same.

A `Layout` holds a file's keys and tensors. Fusing keeps the blocks. Scaling and folding need float32 tensors.
"""

import gguf
import numpy as np
from gguf import GGUFValueType as V

from support.awkward_files import F32, rewrite, u32

FUSED = {
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "attn_qkv": ["attn_q", "attn_k", "attn_v"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
}
FOLDABLE = """attn_q attn_k attn_v attn_qkv attn_gate attn_output ssm_out output ffn_gate ffn_up ffn_down ffn_gate_exps
    ffn_up_exps ffn_down_exps ffn_gate_up_exps ffn_gate_shexp ffn_up_shexp ffn_down_shexp"""
"""The tensors that llama.cpp takes folded."""
BLOCK = 32


def text(value):
    return value, V.STRING, None


def number(value):
    return value, V.FLOAT32, None


def flag(value):
    return value, V.BOOL, None


def texts(values):
    return list(values), V.ARRAY, V.STRING


def integers(values):
    return [int(value) for value in values], V.ARRAY, V.INT32


def stem(name):
    return name.split(".")[-2:][0]


def sylvester(size):
    return np.array([[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]) / size**0.5


class Layout:
    def __init__(self, source):
        reader = gguf.GGUFReader(source)
        self.source, self.keys = source, {}
        self.fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
        self.tensors = {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}
        self.architecture = self.fields["general.architecture"].contents()
        self.layers = range(self.setting("block_count"))

    def setting(self, key):
        return self.fields[f"{self.architecture}.{key}"].contents()

    def write(self, target):
        def replace(tensors):
            tensors.clear()
            tensors.update(self.tensors)

        rewrite(self.source, target, self.keys, replace)
        return target

    def set(self, **keys):
        """Sets the architecture's keys, with `__` for a dot. None removes one."""
        self.keys |= {f"{self.architecture}.{key.replace('__', '.')}": value for key, value in keys.items()}
        return self

    def rename_architecture(self, name):
        for key, field in self.fields.items():
            if key.startswith(f"{self.architecture}."):
                value = self.keys.get(key, (field.contents(), *[*field.types, None][:2]))
                self.keys |= {key: None, name + key.removeprefix(self.architecture): value}
        self.keys["general.architecture"] = text(name)
        return self

    def rename(self, old, new):
        """Renames the tensors whose names end with `old`."""
        names = [name for name in self.tensors if name.endswith(old)]
        assert names
        self.tensors |= {name.removesuffix(old) + new: self.tensors.pop(name) for name in names}
        return self

    def fuse(self, suffixes=("weight", "bias"), rules=FUSED, axis=0):
        for fused, parts in rules.items():
            for names in (
                [f"blk.{n}.{part}.{end}" for part in [fused, *parts]] for n in self.layers for end in suffixes
            ):
                if all(name in self.tensors for name in names[1:]):
                    values, kinds = zip(*map(self.tensors.pop, names[1:]), strict=True)
                    self.tensors[names[0]] = np.concatenate(values, axis), kinds[0]
        return self

    def fuse_experts(self):
        return self.fuse(["weight"], {"ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"]}, axis=1)

    def split_qkv(self):
        heads, kv_heads = (self.setting(f"attention.head_count{kind}") for kind in ("", "_kv"))
        for layer in self.layers:
            values, kind = self.tensors.pop(f"blk.{layer}.attn_qkv.weight")
            ends = np.cumsum([heads, kv_heads]) * len(values) // (heads + 2 * kv_heads)
            parts = zip(FUSED["attn_qkv"], np.split(values, ends), strict=True)
            self.tensors |= {f"blk.{layer}.{name}.weight": (part, kind) for name, part in parts}
        return self

    def scale(self, stems=f"{FOLDABLE} ssm_alpha ssm_beta"):
        """Factors a scale out of each matrix, and out of each expert. The stored values are as large as FP8's."""
        random = np.random.default_rng(0)
        for name in [name for name in self.tensors if stem(name) in stems.split() and name.endswith(".weight")]:
            (values, _), base = self.tensors[name], name.removesuffix(".weight")
            scale = random.uniform(0.002, 0.02, values.shape[:-2] or 1).astype(np.float32)
            self.tensors[name] = values / scale.reshape(*values.shape[:-2], 1, 1), F32
            # Gemma 4 has a scale for each expert already.
            self.tensors[f"{base}.scale"] = scale * self.tensors.get(f"{base}.scale", [1])[0], F32
            self.tensors[f"{base}.input_scale"] = np.full_like(scale, 0.37), F32
        return self

    def fold(self, *, table=False, signs=True, grouped=False, stems=FOLDABLE):
        names = [name for name in self.tensors if stem(name) in stems.split() and name.endswith(".weight")]
        tables = ["token_embd.weight"] * table
        widths = sorted({self.tensors[name][0].shape[-1] for name in names + tables})
        by_width = {width: np.random.default_rng(width).choice([-1, 1] if signs else [1], width) for width in widths}
        for name in names + tables:
            values = self.tensors[name][0]
            if grouped and stem(name) == "ssm_out":
                key_heads, head_size = self.setting("ssm.group_count"), self.setting("ssm.state_size")
                values = values.reshape(len(values), -1, key_heads, head_size).swapaxes(1, 2).reshape(values.shape)
            folded = (values * by_width[values.shape[-1]]).reshape(-1, BLOCK) @ sylvester(BLOCK)
            self.tensors[name] = folded.reshape(values.shape).astype(np.float32), F32
        is_tied = table and "output.weight" not in self.tensors
        keys = {
            "version": u32(2 if is_tied else 1),
            "tied_output": flag(True) if is_tied else None,
            "block_size": u32(BLOCK),
            "transform": text("normalized-sylvester-walsh-hadamard"),
            "axis": text("input-last-dimension"),
            "sign_mode": text("explicit" if signs else "identity"),
            "sign_widths": integers(widths) if signs else None,
            "sign_values": integers(np.concatenate(list(by_width.values()))) if signs else None,
            "weight_names": texts(names),
            "inverse_weight_names": texts(tables) if table else None,
            "gdn_v_grouped": flag(True) if grouped else None,
        }
        self.keys |= {f"prism.hadamard.{key}": value for key, value in keys.items()}
        return self


def ollama_gpt_oss(layout):
    layout.set(rope__scaling__type=None, expert_feed_forward_length=None).rename_architecture("gptoss").fuse()
    layout.rename("attn_output.weight", "attn_out.weight").rename("attn_output.bias", "attn_out.bias")
    return layout.rename("attn_sinks.weight", "attn_sinks").rename("post_attention_norm.weight", "ffn_norm.weight")


def ollama_gemma3(layout):
    layout.set(rope__global__freq_base=number(700), rope__local__freq_base=number(90))
    return layout.set(rope__freq_base=None, rope__freq_base_swa=None)


def ollama_lfm2(layout):
    return layout.rename("token_embd_norm.weight", "output_norm.weight").set(feed_forward_length=u32(12288))


LAYOUTS = {
    "fused qkv": ("llama", Layout.fuse),
    "fused qkv, split biases": ("qwen2", lambda layout: layout.fuse(["weight"])),
    "fused delta net": ("qwen35", Layout.fuse),
    "fused gemma 4": ("gemma4", Layout.fuse),
    "split qkv": ("phi3-short", Layout.split_qkv),
    "scales": ("llama", Layout.scale),
    "scaled experts": ("gpt-oss", Layout.scale),
    "scaled gemma 4": ("gemma4-experts", Layout.scale),
    "scaled fused experts": ("qwen35moe", lambda layout: layout.fuse_experts().scale()),
    "scaled fused qkv": ("qwen3", lambda layout: layout.fuse().scale()),
    "folded": ("llama", lambda layout: layout.fold(table=True)),
    "folded and tied": ("qwen3", lambda layout: layout.fuse().fold(table=True)),
    "folded without signs": ("qwen35", lambda layout: layout.fold(signs=False)),
    "folded, grouped and scaled": ("qwen35moe", lambda layout: layout.fold(grouped=True).scale()),
    "ollama gpt-oss": ("gpt-oss-yarn", ollama_gpt_oss),
    "ollama gemma 3": ("gemma3", ollama_gemma3),
    "ollama gemma 4": (
        "gemma4-experts",
        lambda layout: layout.rename("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"),
    ),
    "ollama lfm2": ("lfm2", ollama_lfm2),
    "ollama olmo 3": ("olmo3", lambda layout: layout.rename_architecture("olmo3")),
    "ollama qwen3 moe": ("qwen3moe", lambda layout: layout.set(norm_top_k_prob=flag(True))),
}
"""A case of `support.families`, and what to do to its F32 file."""
