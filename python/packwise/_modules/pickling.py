"""Pickles weights that lie in a mapped file as references to it, so that other processes map the same pages.

A reference must give back the very bytes that were pickled. So a weight becomes one only while the file holds its
bytes, and it carries their checksum, which is verified unless the file's inode, size and times are the same.
"""

import copy
import os
import warnings
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import nn

from packwise._gguf import FileStamp, MappedFile, stamp_of
from packwise._modules.weight import PackedWeight

_CHUNK_BYTES = 1 << 20
_REMEDY = "Put the same file at that path, or load the model from the file's new version and pickle that."


class PicklesByReference(nn.Module):
    """A module whose mapped parameters stay out of its pickle."""

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {
            "_parameters": {name: _ParameterReference.of(value) for name, value in self._parameters.items()}
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Only `copy.copy` hands the references back as they are.
        items = state["_parameters"].items()
        parameters = {name: value.parameter if isinstance(value, _REFERENCES) else value for name, value in items}
        super().__setstate__(state | {"_parameters": parameters})


class _ParameterReference:
    """Takes a parameter's place in a pickle. There is one for each parameter, so that shared weights stay shared."""

    _live: ClassVar["weakref.WeakValueDictionary[tuple[int, int], _ParameterReference]"] = weakref.WeakValueDictionary()

    def __init__(self, parameter: nn.Parameter, mapping: MappedFile) -> None:
        self.parameter, self.mapping = parameter, mapping

    @classmethod
    def of(cls, parameter: nn.Parameter | None) -> object:
        if isinstance(parameter, PackedWeight):
            return _WeightReference.of(parameter)
        if parameter is None or (mapping := MappedFile.holding(parameter)) is None:
            return parameter
        return cls._live.setdefault((id(parameter), id(mapping)), cls(parameter, mapping))

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return copy.deepcopy(self.parameter, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        offset, size = self.parameter.data_ptr() - self.mapping.address, self.parameter.nbytes
        found = _checksum_if_unchanged(self.mapping, offset, size)
        if found is None:
            return self.parameter.__reduce_ex__(protocol)
        return _mapped_parameter, (_FileReference.of(self.mapping), offset, tuple(self.parameter.shape), *found)


class _WeightReference:
    """The same for a float weight, whose blocks become references."""

    _live: ClassVar["weakref.WeakValueDictionary[int, _WeightReference]"] = weakref.WeakValueDictionary()

    def __init__(self, parameter: PackedWeight) -> None:
        self.parameter = parameter

    @classmethod
    def of(cls, parameter: PackedWeight) -> "_WeightReference":
        return cls._live.setdefault(id(parameter), cls(parameter))

    __deepcopy__ = _ParameterReference.__deepcopy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        matrix = self.parameter.matrix()
        if matrix is None or self.parameter.requires_grad:
            return self.parameter.__reduce_ex__(protocol)
        return self.parameter.reduce_with([_ParameterReference.of(part) for part in matrix.parts])


_REFERENCES = (_ParameterReference, _WeightReference)


class _FileReference:
    """Unpickles as a new mapping of a file: one for each pickle, so that writing to one copy changes no other."""

    _live: ClassVar["weakref.WeakValueDictionary[int, _FileReference]"] = weakref.WeakValueDictionary()

    def __init__(self, mapping: MappedFile) -> None:
        self.mapping = mapping

    @classmethod
    def of(cls, mapping: MappedFile) -> "_FileReference":
        return cls._live.setdefault(id(mapping), cls(mapping))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.mapping.path,)


def _chunks(mapping: MappedFile, offset: int, size: int) -> Iterator[bytes]:
    for start in range(offset, offset + size, _CHUNK_BYTES):
        yield mapping[start : min(start + _CHUNK_BYTES, offset + size)]


def _checksum_if_unchanged(mapping: MappedFile, offset: int, size: int) -> tuple[int, FileStamp] | None:
    """The checksum of some mapped bytes and their file's stamp, if the file at that path holds just those bytes."""
    try:
        with open(mapping.path, "rb") as file:
            stamp, checksum = stamp_of(file), 0
            file.seek(offset)
            for chunk in _chunks(mapping, offset, size):
                if file.read(len(chunk)) != chunk:
                    break
                checksum = zlib.crc32(chunk, checksum)
            else:
                return checksum, stamp
        if stamp == mapping.stamp:
            return None  # Somebody wrote to this weight.
    except OSError:
        pass
    warnings.warn(f"{mapping.path} is gone or has changed, so the pickle holds the weights themselves.", stacklevel=1)
    return None


# Stored pickles name the next two functions.


def _reopen(path: str) -> MappedFile:
    try:
        return MappedFile(path)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"this pickle refers to the weights in {path}, which {_host()} does not have. {_REMEDY}"
        ) from None
    except ValueError:  # An empty file cannot be mapped.
        raise _file_changed_error(path) from None


def _mapped_parameter(mapping: MappedFile, offset: int, shape: tuple[int, ...], checksum: int, stamp: FileStamp) -> Any:
    size = torch.Size(shape).numel()
    if offset + size > len(mapping):
        raise _file_changed_error(mapping.path)
    if stamp != mapping.stamp and zlib.crc32(memoryview(mapping)[offset : offset + size]) != checksum:
        raise _file_changed_error(mapping.path)
    return nn.Parameter(mapping.tensor(offset, size).view(shape), requires_grad=False)


def _file_changed_error(path: str) -> ValueError:
    return ValueError(f"this pickle refers to the weights in {path}, which on {_host()} has other contents. {_REMEDY}")


def _host() -> str:
    return f"the host {os.uname().nodename}" if hasattr(os, "uname") else "this host"
