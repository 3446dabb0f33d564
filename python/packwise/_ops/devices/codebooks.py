"""The codebooks of the IQ1, IQ2 and IQ3 formats, read off the CPU's dequantization of made-up blocks."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from packwise import _native


class _Layout(NamedTuple):
    """How a block names its first point. The index's low byte follows the block's float16 step."""

    points: int
    levels: int
    # The byte that starts with the rest of the index.
    high_byte: int
    # The step under which, with all scales and signs zero, values are the levels themselves.
    step: float


_LAYOUTS = {
    "IQ1_S": _Layout(2048, 8, 34, 8.0),
    "IQ2_XXS": _Layout(256, 8, 3, 8.0),
    "IQ2_XS": _Layout(512, 8, 3, 8.0),
    "IQ2_S": _Layout(1024, 8, 66, 8.0),
    "IQ3_XXS": _Layout(256, 4, 3, 4.0),
    "IQ3_S": _Layout(512, 4, 66, 1.0),
}


@functools.cache
def codebook(kind: str, device: torch.device) -> Tensor | None:
    """The int8 `[points, levels]` of a format that has a codebook."""
    if kind == "IQ1_M":
        return codebook("IQ1_S", device)
    if kind not in _LAYOUTS:
        return None
    # While torch.compile warms up a CUDA graph, this thread allocates from the graph's pool, where nothing may be kept.
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(_read, kind, device).result()


def _read(kind: str, device: torch.device) -> Tensor:
    layout, (values, size) = _LAYOUTS[kind], _native.block_size(kind)
    index = torch.arange(layout.points, device="cpu")
    blocks = index.new_zeros((layout.points, size), dtype=torch.uint8)
    blocks.view(torch.float16)[:, 0] = layout.step
    blocks[:, 2], blocks[:, layout.high_byte] = index & 255, index >> 8
    dense = index.new_empty((layout.points, values), dtype=torch.float32)
    _native.dequantize((blocks, kind), dense)
    return dense[:, : layout.levels].to(torch.int8).contiguous().to(device)
