"""Unpacking with torch operations. transformers has most formats, and the others are here."""

import functools
from collections.abc import Callable

import gguf
import torch
from torch import Tensor

from packwise import _native

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# The gguf package may be too old to name these.
_NEWER_TYPE_IDS = {"Q1_0": 41, "Q2_0": 42, "F8_E4M3": 43}


def type_id(kind: str) -> int:
    return _NEWER_TYPE_IDS.get(kind) or int(gguf.GGMLQuantizationType[kind])


def dequantize_rows(blocks: Tensor, kind: str) -> Tensor:
    """The float32 values of some rows."""
    if kind in _FLOATS:
        return blocks.view(_FLOATS[kind]).float()
    each = blocks.view(-1, _native.block_size(kind)[1])
    if kind in _DEQUANTIZERS:
        return _DEQUANTIZERS[kind](each).reshape(len(blocks), -1)
    from packwise._integrations import hf

    return hf.dequantize_with_torch(each, type_id(kind)).view(len(blocks), -1)


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].contiguous().view(torch.float16).float()


def _nibbles(packed: Tensor) -> Tensor:
    return torch.cat([packed & 15, packed >> 4], -1)


def _q5(blocks: Tensor, has_minimum: bool) -> Tensor:
    fifth = torch.stack([blocks[:, -20:-16] >> bit & 1 for bit in range(8)], -1).flatten(1)
    codes = (_nibbles(blocks[:, -16:]) | fifth << 4).float()
    return _half(blocks, 0) * codes + _half(blocks, 2) if has_minimum else _half(blocks, 0) * (codes - 16)


def _e2m1_doubled(packed: Tensor) -> Tensor:
    """Twice their values, which are then whole: 0, 1, 2, 3, 4, 6, 8, 12 and their negatives."""
    codes = _nibbles(packed).int()
    size = codes & 7
    size = torch.where(size < 4, size, (4 + 2 * (size & 1)) * ((size >> 1) - 1))
    return torch.where(codes < 8, size, -size).float()


def _mxfp4(blocks: Tensor) -> Tensor:
    exponent = blocks[:, :1].int()
    step = torch.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23).view(torch.float32)
    return step * _e2m1_doubled(blocks[:, 1:])


def _nvfp4(blocks: Tensor) -> Tensor:
    steps = blocks[:, :4, None].int()
    exponent, mantissa = steps >> 3 & 15, steps & 7
    units = torch.where(exponent == 0, mantissa, (8 + mantissa) << exponent >> 1) * (steps != 0x7F)
    return units / 1024 * _e2m1_doubled(blocks[:, 4:].unflatten(1, (4, 8)))


def _tq1_0(blocks: Tensor) -> Tensor:
    runs = [(blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4)]
    fractions = torch.cat([run.int() * 3**digit & 255 for run, digits in runs for digit in range(digits)], 1)
    return _half(blocks, 52) * ((fractions * 3 >> 8) - 1)


def _tq2_0(blocks: Tensor) -> Tensor:
    codes = torch.cat([run >> shift & 3 for run in blocks[:, :64].split(32, 1) for shift in (0, 2, 4, 6)], 1)
    return _half(blocks, 64) * (codes.float() - 1)


def _q1_0(blocks: Tensor) -> Tensor:
    codes = torch.stack([blocks[:, 2:] >> bit & 1 for bit in range(8)], -1).flatten(1)
    return _half(blocks, 0) * (2 * codes.float() - 1)


def _q2_0(blocks: Tensor) -> Tensor:
    codes = torch.stack([blocks[:, 2:] >> shift & 3 for shift in (0, 2, 4, 6)], -1).flatten(1)
    return _half(blocks, 0) * (codes.float() - 1)


def _f8_e4m3(codes: Tensor) -> Tensor:
    """From the bits, because not every device has torch's float8."""
    size = (codes & 127).int()
    values = torch.where(size < 8, size.float() / 512, (size + (120 << 3) << 20).view(torch.float32))
    return torch.where(codes < 128, values, -values).masked_fill(size == 127, torch.nan)


_DEQUANTIZERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q5_0": functools.partial(_q5, has_minimum=False),
    "Q5_1": functools.partial(_q5, has_minimum=True),
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "TQ1_0": _tq1_0,
    "TQ2_0": _tq2_0,
    "Q1_0": _q1_0,
    "Q2_0": _q2_0,
    "F8_E4M3": _f8_e4m3,
}
