"""Chooses among ways to compute the same result by timing them on the card, once for each class of shapes."""

import functools
import logging
import math
import statistics
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from triton.runtime.errors import OutOfResources

_Candidate = TypeVar("_Candidate")

_RUNS = 9
# More than a card's L2 cache holds.
_EVICTING_BYTES = 1 << 28

_chosen: dict[Hashable, Any] = {}
_log = logging.getLogger("packwise.autotune")


def fastest(
    device: torch.device, key: Hashable, candidates: Sequence[_Candidate], run: Callable[[_Candidate], None]
) -> _Candidate:
    """The candidate to `run`, which must be harmless to repeat. It is the first one wherever timing is out of place."""
    # Candidates add in different orders, and timings differ from one process to the next.
    if torch.are_deterministic_algorithms_enabled():
        return candidates[0]
    if (device, key) not in _chosen:
        if not _can_time(device):
            return candidates[0]
        times = [_time_if_it_fits(functools.partial(run, candidate)) for candidate in candidates]
        _chosen[device, key] = candidates[times.index(min(times))]
        _log.debug("%s on %s, in ms: %s", key, device, dict(zip(candidates, times, strict=True)))
    return _chosen[device, key]


def _can_time(device: torch.device) -> bool:
    """Timing waits for the device, which would end the capture of a CUDA graph."""
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def _time_if_it_fits(call: Callable[[], None]) -> float:
    try:
        return _milliseconds(call)
    except (OutOfResources, torch.OutOfMemoryError):
        return math.inf


def _milliseconds(call: Callable[[], None]) -> float:
    """The median time on the current device, after a first call that compiles."""
    call()
    filler = torch.empty(_EVICTING_BYTES, dtype=torch.uint8, device="cuda")
    spans = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(_RUNS)]
    for start, end in spans:
        # This evicts the weights, as the rest of a model would, and keeps the card busy while the call is launched.
        filler.zero_()
        start.record()
        call()
        end.record()
    spans[-1][1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans)
