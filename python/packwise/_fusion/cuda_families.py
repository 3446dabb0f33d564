"""How each family of transformers writes its RMS norm and its RoPE. A class that is not listed keeps its own code."""

from typing import NamedTuple


class Norm(NamedTuple):
    # The attribute that holds its epsilon.
    eps: str = "variance_epsilon"
    # What is added to the weight.
    offset: float = 0.0
    is_gated: bool = False


class Rope(NamedTuple):
    # Whether the angles may cover only the start of a head.
    is_partial: bool = False
    is_interleaved: bool = False
    # How many of a head's values each cosine stands for.
    values_per_angle: int = 1
    # Whether the result has the type of the queries even if the angles have a wider one.
    keeps_dtype: bool = False
    # Whether queries and keys are rotated by a call each, with their heads on the third axis.
    takes_one_tensor: bool = False


_PLAIN_NORMS = (
    "DeepseekV2 DeepseekV3 DeepseekV4 Gemma4 Gemma4Unified Glm4 Glm4Moe Glm4MoeLite GptOss Granite GraniteMoe"
    " GraniteMoeHybrid GraniteMoeShared HunYuanDenseV1 Laguna Lfm2 Lfm2Moe Llama MiniMaxM2 Ministral3 Mistral Mixtral"
    " NemotronH Olmo2 Olmo3 Phi3 Qwen2 Qwen2Moe Qwen2_5_VL Qwen3 Qwen3Moe Qwen3VLText SmolLM3"
)
_DELTA_NETS = ("Qwen3Next", "Qwen3_5", "Qwen3_5Moe")

# By the name of the class.
NORMS = {
    **{f"{name}RMSNorm": Norm() for name in _PLAIN_NORMS.split()},
    **{f"{name}RMSNorm": Norm("eps", 1.0) for name in ("Gemma2", "Gemma3", *_DELTA_NETS)},
    **{f"{name}RMSNormGated": Norm(is_gated=True) for name in (*_DELTA_NETS, "Qwen4ExpText")},
}

_PLAIN_ROPES = (
    "gemma2 gemma3 granite granitemoe granitemoehybrid granitemoeshared hunyuan_v1_dense lfm2 lfm2_moe llama ministral3"
    " mistral mixtral qwen2 qwen2_5_vl qwen2_moe qwen3 qwen3_moe qwen3_vl smollm3"
)
_PARTIAL_ROPES = "glm4_moe laguna minimax_m2 phi3 qwen3_5 qwen3_5_moe qwen3_next"

# By the family's package in `transformers.models`, as is the next.
ROPES = {
    **dict.fromkeys(_PLAIN_ROPES.split(), Rope()),
    **dict.fromkeys(_PARTIAL_ROPES.split(), Rope(is_partial=True)),
    **dict.fromkeys(("olmo2", "olmo3"), Rope(keeps_dtype=True)),
    **dict.fromkeys(("gemma4", "gemma4_unified"), Rope(takes_one_tensor=True)),
    "glm4": Rope(is_partial=True, is_interleaved=True),
    "gpt_oss": Rope(values_per_angle=2),
}

DELTA_RULES = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4_exp")
