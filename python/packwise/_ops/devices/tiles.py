"""The tiles that the Triton kernels can be launched with.

The first of each list fits any card, and is used wherever tiles are not timed.
"""

from typing import NamedTuple


class Tile(NamedTuple):
    """One program's share: rows of weights, runs of 16 of their values, and rows of activations."""

    outputs: int
    runs: int
    rows: int
    warps: int
    # How many turns of the inner loop have their loads under way at once.
    stages: int


GEMV = (Tile(8, 32, 1, 4, 1), Tile(2, 32, 1, 2, 1), Tile(4, 64, 1, 8, 1), Tile(16, 16, 1, 4, 1))
# These hold a whole small batch, and have few outputs so that there are programs enough to fill a card.
SMALL_BATCH_ROWS = 16
SMALL_BATCH = (Tile(32, 8, SMALL_BATCH_ROWS, 4, 2), Tile(16, 16, SMALL_BATCH_ROWS, 4, 3))
GEMM = (Tile(64, 4, 64, 4, 2), Tile(64, 2, 128, 4, 4), Tile(128, 2, 128, 8, 3))
# Without tensor cores, GEMM's tiles would spill registers.
EXACT_GEMM = (Tile(64, 2, 32, 4, 2),)

DEQUANTIZE = Tile(8, 32, 1, 4, 1)
BACKWARD = Tile(64, 4, 32, 4, 3)
