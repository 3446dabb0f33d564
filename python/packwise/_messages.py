"""Helpers for error messages and reports."""

from collections.abc import Sequence


def format_names(names: Sequence[str], limit: int = 12) -> str:
    shown = ", ".join(names[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown
