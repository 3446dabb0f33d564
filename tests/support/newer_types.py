"""Q1_0, Q2_0 and F8_E4M3 in NumPy, since the gguf package cannot compute them and CI's llama.cpp lacks two.

`quantize` and `dequantize` take any type, and leave the others to the gguf package.
"""

import contextlib
import enum
from unittest import mock

import gguf
import numpy as np

from support.shaped_model import SIZES, Newer

Type = enum.IntEnum("Type", {kind.name: kind.value for kind in [*gguf.GGMLQuantizationType, *Newer]})
NAMES = [kind.name for kind in Newer]

_EXPONENT, _MANTISSA = np.divmod(np.arange(127), 8)
F8_MAGNITUDES = np.where(_EXPONENT, (8 + _MANTISSA) * 2.0 ** (_EXPONENT - 10), _MANTISSA / 512).astype(np.float32)


def dequantize(data, kind):
    if kind not in list(Newer):
        return gguf.dequantize(data, gguf.GGMLQuantizationType(kind))
    if kind == Newer.F8_E4M3:
        return np.float32([*F8_MAGNITUDES, np.nan, *-F8_MAGNITUDES, np.nan])[data]
    blocks = data.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    levels = 2 * bits - 1 if kind == Newer.Q1_0 else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (blocks[:, :2].copy().view(np.float16) * levels).reshape(*data.shape[:-1], -1)


def quantize(values, kind):
    """By ggml's rules: Q1_0's scale is the mean magnitude and Q2_0's the largest. F8_E4M3 takes the nearest value."""
    if kind not in list(Newer):
        return gguf.quantize(values, gguf.GGMLQuantizationType(kind))
    if kind == Newer.F8_E4M3:
        sizes = np.searchsorted((F8_MAGNITUDES[1:] + F8_MAGNITUDES[:-1]) / 2, np.abs(values))
        return (sizes + 128 * np.signbit(values)).astype(np.uint8)
    blocks = values.reshape(-1, SIZES[kind][0])
    if kind == Newer.Q1_0:
        scale, bits = np.abs(blocks).mean(1, keepdims=True), blocks >= 0
    else:
        scale = np.abs(blocks).max(1, keepdims=True)
        is_zero = 2 * np.abs(blocks) < scale + (scale == 0)
        bits = np.stack([is_zero, ~is_zero & (blocks > 0)], -1).reshape(len(blocks), -1)
    parts = [scale.astype(np.float16).view(np.uint8), np.packbits(bits, axis=1, bitorder="little")]
    return np.concatenate(parts, 1).reshape(*values.shape[:-1], -1)


@contextlib.contextmanager
def known_to_gguf():
    """Lets the gguf package read and write files that hold these types."""
    with (
        mock.patch.dict(gguf.GGML_QUANT_SIZES, SIZES),
        mock.patch.object(gguf.gguf_reader, "GGMLQuantizationType", Type),
    ):
        yield


def read(path):
    """Each tensor's type and data."""
    with known_to_gguf():
        return {tensor.name: (tensor.tensor_type, np.array(tensor.data)) for tensor in gguf.GGUFReader(path).tensors}
