"""The names that stored pickles use for our private classes and functions, and where each of those is now.

A pickle names a class by its module and its name, and an object's state by attribute names. So when you move or rename
something that a model, a cache, a config or a report holds, add its old name here. Attributes keep their stored names,
and a new one needs a default on its class.
"""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# {old module: {old name: "present module:present name"}}, all within `packwise`.
STORED_NAMES = {
    "_adapter": {},
    "_adapter.loader": {
        "PackedNames": "_modules.replace:DdpIgnoredParameters",
        "PackedQuantizer": "_loading.quantizer:PackedGgufQuantizer",
    },
    "_adapter.packer": {
        "CheckpointPacker": "_packing.quantizer:PackQuantizer",
        "PackConfig": "_packing.quantizer:PackConfig",
        "_Pack": "_packing.quantizer:_QuantizeOp",
    },
    "_attention": {"attend": "_integrations.attention:attention_forward"},
    "_cache": {"_Room": "_fusion.kv_cache:KVBuffer"},
    "_fusion": {
        "_MixingForward": "_fusion.forwards:MixingForward",
        "_RowsForward": "_fusion.forwards:RowsForward",
        "_StackForward": "_fusion.forwards:BaseModelForward",
    },
    "_modules": {
        "PackedEmbedding": "_modules:PackedEmbedding",
        "PackedExperts": "_modules:PackedExperts",
        "PackedLinear": "_modules:PackedLinear",
    },
    "_packing": {"Report": "_packing:PackingReport"},
    "_pickling": {"_mapped_parameter": "_modules.pickling:_mapped_parameter", "_reopen": "_modules.pickling:_reopen"},
    "_saving": {"Saved": "_saving:SaveReport"},
}
# These no longer exist. Each of the others sets `__getattr__ = stored_names(__name__)` if a name in it has changed.
_REMOVED_MODULES = ("_adapter", "_adapter.loader", "_adapter.packer", "_attention", "_cache", "_pickling")


def stored_names(module_name: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which finds what pickles look for in that module."""
    moved = STORED_NAMES[module_name.removeprefix("packwise.")]

    def find(name: str) -> Any:
        module, _, new_name = moved.get(name, "").partition(":")
        if not module or (f"packwise.{module}", new_name) == (module_name, name):
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"packwise.{module}"), new_name)

    return find


def register_removed_modules() -> None:
    """Unpickling imports `packwise` before any module of it, so these are in place in time. They import nothing yet."""
    for name in _REMOVED_MODULES:
        module = ModuleType(f"packwise.{name}", "A name that stored pickles use; see packwise._compat.")
        vars(module).update(__getattr__=stored_names(module.__name__), __path__=[])
        sys.modules.setdefault(module.__name__, module)
