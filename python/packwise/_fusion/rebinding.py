"""Copies of a function in which some global names mean something else. The function and its module stay as they are."""

import inspect
from types import CellType, FunctionType
from typing import Any


class _Overlay(dict[str, Any]):
    """A few names of its own, and a live view of a module's others."""

    def __init__(self, below: dict[str, Any], names: dict[str, Any]) -> None:
        super().__init__(names, __name__=below["__name__"])
        self.below = below

    def __missing__(self, name: str) -> Any:
        return self.below[name]


def rebound(function: Any, names: dict[str, Any]) -> Any:
    """The copy is wrapped by the same decorators as the function."""
    namespace, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(CellType(rebound(inner, names)) if cell.cell_contents is inner else cell for cell in cells or ())
    else:
        namespace = _Overlay(namespace, names)
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def global_names(function: Any) -> tuple[str, ...]:
    """The names that the function itself, and not its decorators, may look up."""
    return inspect.unwrap(function).__code__.co_names
