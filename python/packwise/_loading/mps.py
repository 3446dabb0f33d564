"""On a Mac, keeps every speed-up that transformers' own GGUF loader has there."""

import warnings
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.integrations.gguf import kernels, utils

from packwise._gguf import GgufFile
from packwise._integrations import hf, patch
from packwise._modules.matrix import PackedMatrix
from packwise._ops.devices import metal

GGML_ATTENTION = "ggml-org/ggml-attn"


def is_default_device() -> bool:
    """Without ggml's kernels, torch would unpack every weight for every token, so the CPU is the better place."""
    return torch.backends.mps.is_available() and bool(hf.metal_kernels()[0])


def is_device(place: object) -> bool:
    """A number or a strategy, such as "auto", stands for the machine's accelerator."""
    if isinstance(place, int) or place in ("auto", "balanced", "balanced_low_0", "sequential"):
        return torch.backends.mps.is_available()
    return str(place).partition(":")[0] == "mps"


def prepared(matrix: PackedMatrix) -> PackedMatrix | None:
    """The matrix in the form that needs the fewest kernel launches, or None if it is faster dense.

    The blocks are copied to the device in any case, so rearranging them costs no memory.
    """
    if not hf.metal_kernels()[0]:
        warnings.warn(
            "ggml's Metal kernels need the `kernels` package and the Hub, so on MPS the model is dense", stacklevel=1
        )
        return None
    if not all(map(metal.kernels, matrix.kinds)):
        return None
    if matrix.output_order is not None:
        return matrix.rows(slice(None))
    are_alike = len(matrix.parts) == 2 and matrix.kinds[0] == matrix.kinds[1] and matrix.scale is None
    if are_alike and not matrix.interleaved:
        return matrix._replace(parts=(torch.cat(matrix.parts, -2),), kinds=matrix.kinds[:1])
    return matrix


def use_ggml_layers(model: Any, file: GgufFile, choose_attention: bool) -> None:
    """ggml's norm, delta-net, top-k and attention kernels, for the architectures that transformers gives them to."""
    if not utils.is_gguf_arch_supported(file.architecture):
        return
    kernels.kernelize_ggml_layers(model)
    if choose_attention:
        try:
            model.set_attn_implementation(GGML_ATTENTION)
            model._packwise_inference_attention = GGML_ATTENTION
        except Exception as error:  # noqa: BLE001 (fetching a kernel from the Hub fails in many ways)
            warnings.warn(f"{GGML_ATTENTION} is not available ({error}), so attention runs in torch", stacklevel=2)


def _train(stock: Any, model: Any, mode: bool = True) -> Any:
    """ggml's attention has no backward pass."""
    inference = vars(model).get("_packwise_inference_attention")
    if inference and model.config._attn_implementation == (inference if mode else hf.ATTENTION):
        model.set_attn_implementation(hf.ATTENTION if mode else inference)
    return stock(model, mode)


patch(PreTrainedModel, "train", _train)
