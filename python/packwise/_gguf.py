"""A GGUF file's tensors, as torch tensors over an mmap of it."""

import contextlib
import json
import mmap
import os
import sys
import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO, ClassVar

import torch

from packwise import _native, _ops

# Without this, Linux refuses a private, writable mapping that is larger than memory. Python names it from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

# The tensors that follow pooling: a classifier's, and those of sentence-transformers' Dense modules.
POOLED_HEAD = ("cls.", "dense_")

# A file's inode, size and times, which change when it is written to or replaced.
FileStamp = tuple[int, ...]


def stamp_of(file: BinaryIO) -> FileStamp:
    status = os.fstat(file.fileno())
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class MappedFile(mmap.mmap):
    """A copy-on-write mmap. Pages are shared with other processes until they are written to; a write never reaches the file."""

    _live: ClassVar["weakref.WeakSet[MappedFile]"] = weakref.WeakSet()
    path: str
    stamp: FileStamp
    address: int

    def __new__(cls, path: str | os.PathLike[str]) -> "MappedFile":  # noqa: PYI034 (Python 3.10 has no Self)
        with open(path, "rb") as file:
            if sys.platform == "win32":
                self = super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_COPY)
            else:
                self = super().__new__(cls, file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
            self.path, self.stamp, self.address = os.fspath(path), stamp_of(file), self.tensor(0, 1).data_ptr()
        cls._live.add(self)
        return self

    def tensor(self, offset: int, size: int) -> torch.Tensor:
        """Some of the bytes. The tensor keeps the mapping alive."""
        return torch.frombuffer(self, dtype=torch.uint8, count=size, offset=offset)

    @classmethod
    def holding(cls, tensor: torch.Tensor) -> "MappedFile | None":
        """The mapping that a tensor of blocks lies in, if it does."""
        if not (tensor.is_cpu and tensor.dtype == torch.uint8 and tensor.is_contiguous()):
            return None
        return next((each for each in list(cls._live) if 0 <= tensor.data_ptr() - each.address < len(each)), None)


@dataclass(frozen=True)
class TensorInfo:
    name: str
    kind: str
    shape: list[int]
    path: os.PathLike[str]
    offset: int
    size: int


class GgufFile:
    """A file with all its shards. Opening it checks the header, and reads no weights."""

    def __init__(self, path: str | os.PathLike[str], language_model: "GgufFile | None" = None) -> None:
        """With `language_model`, the file stands for the vision tower in it."""
        self.path, self.language_model = os.path.abspath(path), language_model
        self.header = _native.File(self.path)
        status = os.stat(self.path)
        # Enough to tell later whether a model's file is still the one that it was loaded from.
        self.origin = (self.path, status.st_size, status.st_mtime_ns)
        self.tensors = {tensor["name"]: TensorInfo(**tensor) for tensor in self.header.tensors()}
        self.architecture: str = self.header.get("general.architecture")
        self.is_split = len({tensor.path for tensor in self.tensors.values()}) > 1
        self._mappings: dict[os.PathLike[str], MappedFile] = {}

    @cached_property
    def description(self) -> dict[str, Any] | None:
        """The model's `config` and `links`, or None if packwise does not describe its architecture."""
        text = (
            self.header.describe_projector(self.language_model.header)
            if self.language_model
            else self.header.describe()
        )
        return None if text is None else json.loads(text)

    def flag(self, key: str, default: bool) -> bool:
        """A boolean from the metadata."""
        value = self.header.get(key)
        return default if value is None else bool(value)

    def blocks(self, name: str, shape: list[int], rows: slice = slice(None)) -> torch.Tensor:
        """The tensor's bytes where they lie, with `shape` but for the last axis. `rows` slices the first."""
        tensor = self.tensors[name]
        try:
            _native.block_size(tensor.kind)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if tensor.path not in self._mappings:
            self._mappings[tensor.path] = mapping = MappedFile(tensor.path)
            if sys.platform == "linux" and _native.huge_pages_suit(sum(each.size for each in self.tensors.values())):
                with contextlib.suppress(OSError):  # It is only advice, which a kernel may not know.
                    mapping.madvise(mmap.MADV_HUGEPAGE)
        # A view of a larger tensor would be saved, and handed to kernels, with all of that.
        length = shape[0] if len(shape) > 1 else 1
        (start, stop, _), step = rows.indices(length), tensor.size // length
        data = self._mappings[tensor.path].tensor(tensor.offset + start * step, (stop - start) * step)
        return data.view(stop - start, *shape[1:-1], -1) if len(shape) > 1 else data

    def indices(self, name: str) -> torch.Tensor:
        """A copy of an I32 tensor's values."""
        tensor = self.tensors[name]
        return MappedFile(tensor.path).tensor(tensor.offset, tensor.size).clone().view(torch.int32)

    def dequantize(self, name: str, shape: list[int]) -> torch.Tensor:
        """The tensor, expanded to float32."""
        tensor = self.tensors[name]
        return _ops.dequantize(self.blocks(name, tensor.shape), tensor.kind).view(shape)
