"""Finds the GGUF file that a call to `from_pretrained` names."""

import os
import re
from typing import Any

from transformers.utils import cached_file

from packwise import _native

HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "token", "local_files_only", "revision", "subfolder")
_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)[/:](.+)")


def names_gguf(source: object) -> bool:
    """Whether a model's name is that of a file: `folder/model.gguf`, or `owner/repo/model.gguf` on the Hub."""
    if not isinstance(source, str | os.PathLike):
        return False
    name = os.fspath(source)
    if not name.lower().endswith(".gguf") or os.path.isdir(name):
        return False
    # A repository may itself be called `owner/model.gguf`.
    is_repository = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not os.path.isdir(os.path.dirname(name))
    return not is_repository


def _on_hub(source: Any) -> tuple[str, str]:
    found = _HUB_FILE.fullmatch(os.fspath(source))
    if not found or os.path.isdir(os.path.dirname(source)):
        raise FileNotFoundError(f"there is no file {source}. On the Hub, name one as owner/repo/file.gguf")
    return found[1], found[2]


def split(source: Any, name: Any) -> tuple[str, str]:
    """The folder or the repository of the file that `resolve` finds, and the file's name within it."""
    name = os.fspath(name)
    if source and os.path.isfile(source):
        return os.path.split(os.path.abspath(source))
    if names_gguf(source):
        return _on_hub(source)
    if os.path.isfile(name) and (not source or os.path.isabs(name)):
        return os.path.split(os.path.abspath(name))
    return os.fspath(source), name


def resolve(source: Any, name: Any, options: dict[str, Any]) -> str:
    """The path of a file in a folder or repository, with every other shard of it downloaded too."""
    if source and os.path.isfile(source):
        return str(source)
    if names_gguf(source):
        source, name = _on_hub(source)
    name = os.fspath(name)
    if os.path.isfile(name) and (not source or os.path.isabs(name)):
        return name
    hub = {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}
    if not os.path.isdir(source):
        for shard in _native.shard_names(name):
            cached_file(source, shard, **hub)
    path = cached_file(source, name, _raise_exceptions_for_missing_entries=not os.path.isfile(name), **hub)
    return path or name


def full_name(source: Any, name: Any, path: str, subfolder: str | None) -> str:
    """One name that loads this file again. peft stores it as an adapter's base."""
    if os.path.exists(source or ".") or os.path.isabs(name):
        return os.path.abspath(path)
    return os.fspath(source) if names_gguf(source) else "/".join(filter(None, (source, subfolder, os.fspath(name))))
