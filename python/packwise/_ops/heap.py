"""Keeps fragmentation of glibc's heap from setting a training step's peak memory.

A forward pass leaves the activations that autograd saves between freed temporaries of the same size, and an aligned
allocation does not fit the hole that a freed one of the same size left. Beside packed weights that waste is large: as much as the
activations themselves. So whenever the process outgrows the most that it has really needed, free pages go back to the
system. A loop whose memory is steady pays nothing.
"""

import ctypes
import mmap
import os

_STATM = "/proc/self/statm"
_SLACK_BYTES = 64 << 20

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if os.path.exists(_STATM) else None
_peak_needed = 0


def _private_bytes() -> int:
    with open(_STATM, "rb", buffering=0) as file:
        _, resident, of_files, *_ = file.read().split()
    return (int(resident) - int(of_files)) * mmap.PAGESIZE


def trim_if_grown() -> None:
    global _peak_needed
    if _malloc_trim is not None and _private_bytes() > _peak_needed + _SLACK_BYTES:
        _malloc_trim(ctypes.c_size_t(0))
        _peak_needed = max(_peak_needed, _private_bytes())
