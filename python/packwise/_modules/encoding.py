"""What stands between a matrix's stored values and its weights: orders of rows and columns, and Hadamard folding.

A folded matrix holds `W · D · H`, where `D` is a diagonal of signs and `H` is the Hadamard transform of each block of
columns. Signs are a float32 tensor of the shape `[blocks, block size]`.
"""

import functools

import numpy as np
import torch
from torch import Tensor


def select(x: Tensor, dim: int, order: Tensor | None) -> Tensor:
    # With accelerate's offloading the blocks change device for each call, and the permutations must follow.
    return x if order is None else x.index_select(dim, order.to(x.device))


def unselect(x: Tensor, dim: int, order: Tensor | None) -> Tensor:
    return select(x, dim, None if order is None else order.argsort())


@functools.lru_cache(maxsize=16)
def signs_from_text(text: str, block_size: int) -> Tensor:
    """From a `+` or a `-` for each column."""
    is_negative = np.frombuffer(text.encode(), np.uint8) == ord("-")
    with torch.inference_mode(False):
        return torch.from_numpy(np.where(is_negative, -1, 1).astype(np.float32)).view(-1, block_size)


def signs_as_text(signs: Tensor) -> str:
    return "".join("-" if sign < 0 else "+" for sign in signs.flatten().tolist())


def _hadamard(x: Tensor, block_size: int) -> Tensor:
    """The same steps as the kernels take, so the same bits."""
    shape = x.shape
    for step in range(block_size.bit_length() - 1):
        first, second = x.reshape(-1, 2, 1 << step).unbind(1)
        x = torch.stack([first + second, first - second], 1)
    return x.reshape(shape) * block_size**-0.5


def fold(x: Tensor, signs: Tensor | None) -> Tensor:
    """Turns inputs into those of the stored matrix, or rows of weights into stored rows."""
    return x if signs is None else _hadamard(x * signs.to(x.device).flatten(), signs.shape[-1])


def unfold(x: Tensor, signs: Tensor | None) -> Tensor:
    """The inverse of `fold`, which is also its transpose."""
    return x if signs is None else _hadamard(x, signs.shape[-1]) * signs.to(x.device).flatten()
