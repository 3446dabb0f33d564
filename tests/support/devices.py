"""Runs the torch code for devices: on the card in the bundle's `run`, and otherwise on CPU tensors."""

import contextlib
import warnings
from collections import Counter

import gguf
import pytest
import torch

from packwise._fusion import forwards, plan
from packwise._integrations import attention, hf
from packwise._ops import devices
from support import gpu
from support.newer_types import NAMES, Type

DEVICE = str(torch.accelerator.current_accelerator(check_available=True) or "cpu") if gpu.ON_CARD else "cpu"


class MetalLibrary:
    """Stands in for ggml's Metal kernels, with the signatures and shapes that transformers' own modules use."""

    def __init__(self):
        self.calls = Counter()

    def supports(self, type_id):
        return Type(type_id).name not in ("F32", "Q5_0", *NAMES)

    def dequantize(self, blocks, type_id, rows, columns, dtype):
        return self._values("dequantize", blocks, type_id).view(rows, columns).to(dtype)

    def get_rows(self, blocks, indices, type_id, columns, dtype):
        return self._values("get_rows", blocks, type_id).view(-1, columns)[indices].to(dtype)

    def mul_mat_vec(self, blocks, x, type_id, outputs):
        assert x.ndim == 2
        return x.float() @ self._values("mul_mat_vec", blocks, type_id).view(outputs, -1).T

    def mul_mat_id(self, stack, x, ids, type_id, outputs):
        assert ids.dtype == torch.int32
        dense = self._values("mul_mat_id", stack, type_id)
        return torch.einsum("tkoi,ti->tko", dense[ids], x.float()).view(*ids.shape, outputs)

    def _values(self, call, blocks, type_id):
        self.calls[call] += 1
        return torch.tensor(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType(type_id)))


@contextlib.contextmanager
def _one_thread():
    """These operations are tiny, and on a busy machine more threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _hasten_the_interpreter(patch):
    """It patches `triton.language` at a launch, and then again at each call of a function, which takes most of its time."""
    from triton.runtime.interpreter import InterpretedFunction

    stock = InterpretedFunction.__call__

    def call(function, *args, **kwargs):
        is_ours = function.fn.__module__.startswith("packwise.")
        return function.rewrite()(*args, **kwargs) if is_ours else stock(function, *args, **kwargs)

    patch.setattr(InterpretedFunction, "__call__", call)


@contextlib.contextmanager
def launches(*, run=True):
    """A list that gains the name and the constants of each Triton kernel that is launched."""
    from packwise._ops.devices import cuda

    seen, launch = [], cuda.launch

    def record(kernel, *arguments, **constants):
        seen.append((kernel.__name__, constants))
        if run:
            launch(kernel, *arguments, **constants)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "launch", record)
        yield seen


@contextlib.contextmanager
def running_as(device, *, timed=False):
    """The packed operators choose their kernels as on this type of device. Gives the stand-in for Metal's.

    On a card, tiles are `timed` only if that is asked for, because it compiles several kernels for each shape.
    """
    choose, metal = devices.kernels_for.__wrapped__, MetalLibrary()
    with (
        _one_thread(),
        pytest.MonkeyPatch.context() as patch,
        torch.library._scoped_library("packwise", "IMPL") as library,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "packwise has no kernel|Warning only once")
        patch.setattr(devices, "kernels_for", lambda _, kind: choose(device, kind))
        patch.setattr(devices.chunked, "CHUNK_VALUES", 30_000)
        layer_kernels = devices.layer_kernels_for(device)
        patch.setattr(devices, "layer_kernels_for", lambda its_device: layer_kernels if its_device == DEVICE else None)
        if device == "cuda" and not timed:
            patch.setattr("packwise._ops.devices.autotune._can_time", lambda _: False)
        if (device, DEVICE) == ("cuda", "cpu"):
            _hasten_the_interpreter(patch)
        if DEVICE == "cpu":
            for name in ("matmul", "dequantize", "gather", "_matmul_backward", "_experts"):
                library.impl(name, getattr(devices, name.lstrip("_")), "CPU", allow_override=True)
            # These are the checks that send a device's tensors past the CPU's fused kernels and its attention.
            patch.setattr(plan.Forward, "plan_for", lambda *_: None)
            patch.setattr(forwards, "_goes_into_graph", lambda *_: False)
            patch.setattr(attention, "kernel_supports_mask", lambda _: False)
            patch.setattr(hf, "metal_kernels", lambda: (metal, 8))
        yield metal
