"""A tiny random transformers checkpoint for each family and variant.

Settings differ from the classes' defaults, norms are random, and the text runs past every window and original
context, because defaults hide mapping bugs.
"""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass, field

import numpy as np
import pytest

from support import llama_cpp
from support.measures import mean_kl
from support.paths import ROOT

TEXT = "The quick brown fox jumps over the lazy dog, and 12345 more words follow to fill a fourth page of tokens."
VOCABULARY = 288

DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "rms_norm_eps": 3e-4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 700.0},
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
}


@dataclass
class Case:
    model_type: str
    settings: dict = field(default_factory=dict)
    peer: float | None = 1e-8
    """The KL within which llama.cpp must agree with transformers, or None where it computes another model."""
    on_disk: dict = field(default_factory=dict)
    """Changes to the saved config.json, for the spellings of older checkpoints. None removes a setting."""
    in_old_peer: bool = True
    """False if the llama.cpp that the tests use lacks the architecture; see `peer_logits`."""
    fuses_layers: bool = True
    """False if only the smaller modules of a layer are fused in transformers."""
    base: dict = field(default_factory=lambda: DECODER)


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 700.0, **settings}}


def legacy_rope(**scaling):
    return {"rope_parameters": None, "rope_theta": 700.0, "rope_scaling": scaling}


def longrope(pairs, original):
    short, long = ([1 + step * pair for pair in range(pairs)] for step in (0.03, 0.4))
    settings = rope("longrope", short_factor=short, long_factor=long, partial_rotary_factor=pairs / 16)
    return settings | {"original_max_position_embeddings": original}


GELU_TABLE = 1e-5
"""llama.cpp looks GELU up in a table of float16."""

ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 64}
QWEN35 = rope("default", partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True) | {
    "rms_norm_eps": 1e-6,  # llama.cpp takes this for the delta net's unit vectors too.
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 3,
}
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 24, "final_logit_softcapping": 4.0}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 700.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
    },
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "global_head_dim": 64,
    "final_logit_softcapping": 4.0,
    "vocab_size_per_layer_input": VOCABULARY,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 700.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
    },
}
GEMMA4_SHARING = {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_HEADS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
OLMO3 = {
    "head_dim": 16,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 700.0, **ORIGINAL},
        "sliding_attention": {"rope_type": "default", "rope_theta": 700.0},
    },
}
GPT_OSS = {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 24}
PHI3 = {"hidden_size": 128}
LFM2 = {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_L_cache": 4, "block_multiple_of": 32, "norm_eps": 3e-4}
MINISTRAL = {"factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.3, "logits_scaling": 1.7}
GRANITE_EXPERTS = GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 16}
GRANITE_MAMBA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "shared_intermediate_size": 32,
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_state": 32,
    "mamba_d_conv": 3,
    "mamba_chunk_size": 16,
}
GRANITE_DENSE = (
    GRANITE | GRANITE_MAMBA | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
)
GRANITE_LEGACY = {"layer_types": ["mamba", "mamba", "attention"], "time_step_limit": [0.0, float("inf")]}
SCALED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "routed_scaling_factor": 1.6}
GROUPED = SCALED | {"n_group": 4, "topk_group": 2}
LATENT = {
    "rms_norm_eps": 1e-6,  # llama.cpp takes this for the latents' norms too.
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 96,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "n_shared_experts": 2,
}
DEEPSEEK_YARN = rope("yarn", factor=4.0, mscale=0.7, mscale_all_dim=0.7, **ORIGINAL)
NEMOTRON = {
    "layer_norm_epsilon": 3e-4,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "n_groups": 3,
    "ssm_state_size": 32,
    "conv_kernel": 3,
    "chunk_size": 16,
    "num_hidden_layers": 4,
}
NEMOTRON_DENSE = {"layers_block_type": ["linear_attention", "full_attention", "linear_attention", "mlp"]}
NEMOTRON_EXPERTS = GROUPED | {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"],
    "moe_shared_expert_intermediate_size": 96,
    "moe_latent_size": 32,
}
LAGUNA = SHARED | {
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
    "num_attention_heads_per_layer": [4, 6, 6],
    "sliding_window": 24,
    "moe_routed_scaling_factor": 1.6,
    "rope_parameters": {
        "full_attention": rope("yarn", factor=4.0, partial_rotary_factor=0.5, **ORIGINAL)["rope_parameters"],
        "sliding_attention": {"rope_type": "default", "rope_theta": 90.0, "partial_rotary_factor": 1.0},
    },
}
DEEPSEEK4 = SCALED | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "num_key_value_heads": 1,
    "head_dim": 96,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 512,
    "rope_theta": 700.0,
    "compress_rope_theta": 900.0,
    "rope_parameters": {"rope_type": "yarn", "factor": 8.0, **ORIGINAL},
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 48,
    "sliding_window": 24,
    # With fewer heads, groups would tie at a score of zero.
    "index_n_heads": 16,
    "index_head_dim": 64,
    "index_topk": 9,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 1e-2,
    "swiglu_limit": 1.5,
}
QWEN4 = {
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 36,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_conv_kernel_size": 3,
    "heads_per_ngram": 1,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 3,
    "seed": 7,
    "eos_token_id": 78,  # The letter o, so that the text has n-grams that it cuts short.
}
HALF_ROTATED = rope("default", partial_rotary_factor=0.5)
HYPER_CONNECTED = {"in_old_peer": False, "fuses_layers": False}
GPT2 = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_inner": 96, "n_positions": 160, "layer_norm_epsilon": 3e-4}
BERT = {key: DECODER[key] for key in ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]}
TOKENS = {key: DECODER[key] for key in ["vocab_size", "bos_token_id", "eos_token_id"]}

CASES = {
    "llama": Case("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-linear": Case("llama", rope("linear", factor=3.0), on_disk=legacy_rope(type="linear", factor=3.0)),
    "llama-yarn": Case("llama", rope("yarn", factor=4.0, attention_factor=1.3, **ORIGINAL)),
    # llama.cpp's converter records that the ramp is not rounded, and llama.cpp rounds it all the same.
    "llama-yarn-unrounded": Case("llama", rope("yarn", factor=4.0, truncate=False, **ORIGINAL), peer=None),
    "llama-factors": Case(
        "llama",
        rope("llama3", **LLAMA3) | {"tie_word_embeddings": True},
        on_disk=legacy_rope(rope_type="llama3", **LLAMA3),
    ),
    "mistral": Case("mistral", {"sliding_window": None}),
    # llama.cpp ignores the window in this architecture and in phi3.
    "mistral-window": Case("mistral", {"sliding_window": 24}, peer=None),
    "mixtral": Case("mixtral", {"num_local_experts": 6, "num_experts_per_tok": 3}),
    "qwen2": Case("qwen2", rope("yarn", factor=4.0, **ORIGINAL) | {"head_dim": 16}),
    "qwen2moe": Case("qwen2_moe", SHARED | {"head_dim": 16}),
    "qwen3": Case("qwen3", {"tie_word_embeddings": True}),
    "qwen3moe": Case("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen35": Case("qwen3_5_text", QWEN35),
    "qwen35moe": Case("qwen3_5_moe_text", QWEN35 | SHARED),
    "gemma2": Case("gemma2", GEMMA | {"attn_logit_softcapping": 2.0}, peer=GELU_TABLE),
    "gemma3": Case(
        "gemma3_text",
        GEMMA3,
        peer=GELU_TABLE,
        on_disk=legacy_rope(rope_type="linear", factor=4.0)
        | {"rope_local_base_freq": 90.0, "layer_types": None, "sliding_window_pattern": 3},
    ),
    "gemma4": Case("gemma4_text", GEMMA4 | GEMMA4_SHARING, peer=GELU_TABLE),
    "gemma4-experts": Case("gemma4_text", GEMMA4 | GEMMA4_EXPERTS | GEMMA4_HEADS, peer=GELU_TABLE),
    "phi3-short": Case("phi3", PHI3 | longrope(16, 192) | {"sliding_window": 24}, peer=None),
    "phi3-long": Case("phi3", PHI3 | longrope(12, 64)),
    "olmo2": Case("olmo2", {"head_dim": 16}),
    "olmo3": Case("olmo3", OLMO3),
    "gpt-oss": Case("gpt_oss", GPT_OSS),
    # llama.cpp rounds the ends of YaRN's ramp, and the original model does not.
    "gpt-oss-yarn": Case("gpt_oss", GPT_OSS | rope("yarn", factor=4.0, truncate=False, **ORIGINAL), peer=None),
    "lfm2": Case("lfm2", LFM2 | {"hidden_size": 128}),
    "lfm2moe": Case(
        "lfm2_moe",
        LFM2 | EXPERTS | {"hidden_size": 128, "layer_types": ["conv", "full_attention", "conv"], "num_dense_layers": 1},
    ),
    "mistral3": Case("ministral3", rope("yarn", original_max_position_embeddings=32, **MINISTRAL)),
    "smollm3": Case("smollm3", {"num_hidden_layers": 4}),
    "qwen3next": Case("qwen3_next", QWEN35 | SHARED | HALF_ROTATED),
    "hunyuan": Case("hunyuan_v1_dense", rope("dynamic", alpha=20.0, factor=1.0)),
    "glm4": Case("glm4", HALF_ROTATED),
    "glm4moe": Case("glm4_moe", HALF_ROTATED | GROUPED | {"use_qk_norm": True, "attention_bias": True}),
    "minimax-m2": Case(
        "minimax_m2",
        HALF_ROTATED | {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 16},
        on_disk=legacy_rope() | {"rotary_dim": 8, "partial_rotary_factor": None},
    ),
    "laguna": Case("laguna", LAGUNA, in_old_peer=False),
    "granite": Case("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": Case("granitemoe", GRANITE_EXPERTS),
    "granitehybrid": Case("granitemoehybrid", GRANITE_EXPERTS | GRANITE_MAMBA, on_disk=GRANITE_LEGACY),
    "nemotron_h": Case(
        "nemotron_h",
        NEMOTRON | NEMOTRON_DENSE | {"mlp_bias": True},
        on_disk={"layers_block_type": None, "hybrid_override_pattern": "M*M-"},
    ),
    "nemotron_h_moe": Case("nemotron_h", NEMOTRON | NEMOTRON_EXPERTS),
    "deepseek-v2": Case("deepseek_v2", LATENT | SCALED | DEEPSEEK_YARN | {"q_lora_rank": None}),
    "deepseek-v3": Case("deepseek_v3", LATENT | GROUPED | DEEPSEEK_YARN),
    "deepseek4": Case("deepseek_v4", DEEPSEEK4, **HYPER_CONNECTED),
    "qwen4exp": Case("qwen4_exp_text", QWEN35 | SHARED | QWEN4, **HYPER_CONNECTED),
    "gpt2": Case("gpt2", GPT2, peer=GELU_TABLE, base=TOKENS),
}
ENCODER = Case("bert", BERT | {"max_position_embeddings": 160, "layer_norm_eps": 3e-4}, base=TOKENS)

VARIANTS = {
    # llama.cpp judges a group by its two best scores in every model.
    "deepseek-v2-groups": Case("deepseek_v2", LATENT | GROUPED | {"topk_method": "group_limited_greedy"}, peer=None),
    "glm4-moe-lite": Case("glm4_moe_lite", LATENT | SCALED | {"norm_topk_prob": False, "rms_norm_eps": 1e-5}),
    "granitemoeshared": Case("granitemoeshared", GRANITE_EXPERTS | {"shared_intermediate_size": 32}),
    "granitehybrid-dense": Case("granitemoehybrid", GRANITE_DENSE | {"mamba_n_groups": 1}),
    "granitehybrid-attention": Case("granitemoehybrid", GRANITE_DENSE | {"layer_types": ["full_attention"] * 3}),
    "laguna-per-element": Case(
        "laguna", LAGUNA | {"gating": "per-element", "layer_types": ["full_attention"] * 3}, in_old_peer=False
    ),
    "nemotron_h_moe-plain": Case(
        "nemotron_h", NEMOTRON | NEMOTRON_EXPERTS | {"moe_latent_size": None, "n_group": 1, "topk_group": 1}
    ),
}
"""Further classes and settings of those architectures, which get only the tests of their float32 logits."""

GAINS = {
    "gemma4_text": {"k_norm.weight": 0.2},  # Its attention has no scale but this norm's.
    "gemma4_unified_text": {"k_norm.weight": 0.2},
    "gpt_oss": {"gate_up_proj": 8, "down_proj": 0.1},  # Far enough to reach the activation's limit.
}
"""Factors for the random parameters whose names end like this."""


def build(case, folder):
    """Save the case's checkpoint in `folder`, and return the float32 model."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(case.model_type, **json.loads(json.dumps(case.base | case.settings)))
    auto = transformers.AutoModel if case is ENCODER else transformers.AutoModelForCausalLM
    torch.manual_seed(0)  # Vectors keep part of their initial values, and some of those are random.
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(0)
    for name, values in model.state_dict().items():
        if name.endswith("tid2eid"):
            order = torch.rand(len(values), config.num_local_experts, generator=generator).argsort()
            values.copy_(order[:, : values.shape[1]])
        if not values.is_floating_point():
            continue
        noise = torch.randn(values.shape, generator=generator)
        if values.ndim == 1 or name.endswith("bias"):
            values.copy_((-2 if name.endswith("A_log") else values) + 0.2 * noise)
        else:
            values.copy_(noise * values.shape[-1] ** -0.5)
        values *= next((gain for part, gain in GAINS.get(case.model_type, {}).items() if name.endswith(part)), 1)
    model.save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text()) | case.on_disk
    kept = {name: value for name, value in saved.items() if value is not None or name not in case.on_disk}
    (folder / "config.json").write_text(json.dumps(kept))
    save_tokenizer(folder)
    return model


def peer_logits(case, path, ids, *, float32):
    """llama.cpp's logits for `TEXT`, or None if it lacks the architecture.

    PACKWISE_LLAMA_PYTHON names a Python with llama-cpp-python, which then stands in for the tests' older llama.cpp.
    """
    if python := os.environ.get("PACKWISE_LLAMA_PYTHON"):
        with tempfile.NamedTemporaryFile(suffix=".npy") as output:
            arguments = [path, ",".join(map(str, ids)), output.name, *["--float32"] * float32]
            subprocess.run([python, ROOT / "tools" / "llama_logits.py", *arguments], check=True)
            return np.load(output.name)
    if not case.in_old_peer:
        return None
    its_ids, logits = llama_cpp.logits(path, TEXT, *(llama_cpp.FLOAT32 if float32 else llama_cpp.QUANTIZED_ACTIVATIONS))
    assert its_ids == ids
    return logits


def check_peer(case, path, ids, dense):
    """Requires llama.cpp to compute what the case says that it does."""
    peer = peer_logits(case, path, ids, float32=True)
    if peer is None:
        with pytest.raises(AssertionError, match="llama-results failed"):
            llama_cpp.logits(path, TEXT)
    elif case.peer is None:
        assert mean_kl(dense, peer) > 1e-6, "llama.cpp now agrees: give the case a tolerance"
    else:
        assert mean_kl(dense, peer) < case.peer


def save_tokenizer(folder):
    """Bytes, one special token and one merge."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>", "he"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("h", "e")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))


def encode(folder, text):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
