"""Our projector files as others write them: llama.cpp's converter, now and in its early days, and Ollama's."""

import re

import gguf
import numpy as np

from support import awkward_files

LLAMA_CPP_KEYS = re.compile(
    r"general\..*|clip\.(has_vision_encoder|projector_type|use_gelu|use_silu)|clip\.vision\.(projection_dim|image_size"
    r"|patch_size|embedding_length|feed_forward_length|block_count|attention\..*|image_mean|image_std"
    r"|spatial_merge_size|is_deepstack_layers|projector\.scale_factor|preproc_image_size)"
)
"""The keys that llama.cpp's converter writes."""

QWEN = {
    "v.position_embd.": "v.pos_embed.",
    "v.patch_embd.": "v.patch_embed.",
    "v.post_ln.": "v.merger.norm.",
    "mm.0.": "v.merger.linear_fc1.",
    "mm.2.": "v.merger.linear_fc2.",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
    ".ln": ".norm",
    "deepstack.0.": "deepstack_merger.0.",
    "deepstack.2.": "deepstack_merger.1.",
    ".fc": ".linear_fc",
}
OLLAMA_NAMES = {
    "qwen3vl": QWEN,
    "qwen35": QWEN,
    "gemma3": {
        "_embd": "_embedding",
        "post_ln": "post_layernorm",
        ".ln": ".layer_norm",
        "attn_out": "attn_output",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
        "mm.": "mm.mm_",
    },
    "gemma4": {},
    "mistral3": {
        "patch_embd": "patch_conv",
        "pre_ln": "encoder_norm",
        "attn_out": "attn_output",
        "ln1": "attn_norm",
        "ln2": "ffn_norm",
        "mm.1": "mm.linear_1",
        "mm.2": "mm.linear_2",
        "patch_merger": "patch_merger.merging_layer",
        "input_norm": "norm",
    },
}


def fields(path):
    """A file's keys, as `awkward_files.rewrite` takes them."""
    found = gguf.GGUFReader(path).fields.items()
    return {name: (f.contents(), f.types[0], f.types[1] if len(f.types) > 1 else None) for name, f in found}


def as_llama_cpp_writes(source, target, edit=None):
    others = [name for name in fields(source) if not (LLAMA_CPP_KEYS.fullmatch(name) or name.startswith("GGUF."))]
    awkward_files.rewrite(source, target, dict.fromkeys(others), edit)
    return target


def swap_mlp_names(tensors):
    """Until May 2025, an MLP's first projection was called `ffn_down`."""
    swapped = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    renamed = {re.sub("ffn_up|ffn_down", lambda found: swapped[found[0]], name): each for name, each in tensors.items()}
    tensors.update(renamed)


def bundle(model, projector, target):
    """One file with both, under Ollama's names. The projector must be in F32."""
    keys, architecture = fields(projector), fields(model)["general.architecture"][0]
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(projector).tensors}
    own = {name.removeprefix("clip."): value for name, value in keys.items() if name.startswith("clip.vision.")}
    if architecture.startswith("qwen"):
        frames = np.stack([tensors.pop("v.patch_embd.weight"), tensors.pop("v.patch_embd.weight.1")], 2)
        tensors["v.patch_embd.weight"] = frames.reshape(-1, *frames.shape[2:])
        for name in [name for name in tensors if "attn_qkv" in name]:
            parts = np.split(tensors.pop(name), 3)
            tensors |= {name.replace("qkv", letter): part for letter, part in zip("qkv", parts, strict=True)}
        layers = np.flatnonzero(own.pop("vision.is_deepstack_layers")[0]).tolist()
        if layers:
            own["vision.deepstack_visual_indexes"] = (layers, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT32)
        own["vision.shortest_edge"] = own.pop("vision.image_min_pixels")
        own["vision.longest_edge"] = own.pop("vision.image_max_pixels")
    if architecture == "mistral3":
        own["spatial_merge_size"] = own.pop("vision.spatial_merge_size")
        del tensors["v.token_embd.img_break"]
        heads = own["vision.attention.head_count"][0]
        for name in [name for name in tensors if re.search(r"attn_[qk]\.", name)]:
            values = tensors[name]
            tensors[name] = values.reshape(heads, -1, 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)

    def add_tower(all_tensors):
        for name, values in tensors.items():
            for usual, theirs in OLLAMA_NAMES[architecture].items():
                name = name.replace(usual, theirs)
            all_tensors[name] = (np.ascontiguousarray(values), gguf.GGMLQuantizationType.F32)

    awkward_files.rewrite(model, target, {f"{architecture}.{name}": value for name, value in own.items()}, add_tower)
    return target
