"""A small llama checkpoint whose rows are wide enough for every block type, made without torch."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file

from support import families

TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}<|endoftext|>{% endfor %}"
CONFIG = {
    "model_type": "llama",
    "vocab_size": families.VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 700.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    "bos_token_id": 256,
    "eos_token_id": 256,
}
TEXT = "\n".join(f"{number}. {families.TEXT[number:]}" for number in range(6))


def weights():
    """Like trained weights, they have heavy tails, and a few channels of each norm are large."""
    random, hidden = np.random.default_rng(0), CONFIG["hidden_size"]

    def matrix(rows, gain=1.0):
        return (random.standard_t(8, (rows, hidden)) * gain * hidden**-0.5).astype(np.float16)

    def norm():
        return random.lognormal(-0.5, 0.7, hidden).astype(np.float16)

    rows = {"q": hidden, "k": 64, "v": 64, "o": hidden, "gate": hidden, "up": hidden, "down": hidden}
    tensors = {"model.embed_tokens": matrix(families.VOCABULARY, 16), "lm_head": matrix(families.VOCABULARY)}
    for layer in (f"model.layers.{index}" for index in range(CONFIG["num_hidden_layers"])):
        tensors |= {f"{layer}.input_layernorm": norm(), f"{layer}.post_attention_layernorm": norm()}
        for part, count in rows.items():
            tensors[f"{layer}.{'self_attn' if len(part) == 1 else 'mlp'}.{part}_proj"] = matrix(count, 0.7)
    return {f"{name}.weight": values for name, values in (tensors | {"model.norm": norm()}).items()}


def save(folder, tensors=None, **settings):
    folder.mkdir(exist_ok=True)
    save_file(tensors or weights(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | settings, indent=1))
    families.save_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def read(path):
    """Each tensor's type and values, by gguf-py."""
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: (t.tensor_type.name, gguf.dequantize(t.data, t.tensor_type).astype(np.float32)) for t in tensors}


def data(*paths):
    """Each tensor's bytes."""
    return {tensor.name: tensor.data.tobytes() for path in paths for tensor in gguf.GGUFReader(path).tensors}
