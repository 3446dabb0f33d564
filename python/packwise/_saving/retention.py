"""How much of what training changed is still there in a saved file."""

import warnings
from collections.abc import Iterable

from packwise._gguf import GgufFile
from packwise._saving.tensors import ChangedTensors

_LITTLE = 0.8


def retained(saved: Iterable[tuple[ChangedTensors, GgufFile]]) -> float | None:
    """The saved change, projected on the real one: 1 if all of it is there. None if no matrix is known to have changed."""
    kept = total = 0.0
    for changed, file in saved:
        for link, before, after in changed.updates():
            stored = file.dequantize(link.tensor, [-1, *link.shape[1:]])[link.own_rows]
            change = after.float() - before
            kept += ((stored - before) * change).sum().item()
            total += change.square().sum().item()
    return kept / total if total else None


def warn_if_little(share: float | None, kind: str, has_base: bool) -> None:
    if share is None or share >= _LITTLE:
        return
    remedy = "Leaving out kind keeps it in a larger file."
    if has_base and kind != "same":
        remedy += ' kind="same" keeps it at the size of the base.'
    warnings.warn(
        f"Only {max(share, 0):.0%} of what training changed survives kind={kind!r}, since rounding takes weights back to "
        f"where they were. {remedy}",
        stacklevel=4,
    )
