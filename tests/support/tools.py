"""Tools that a machine may lack. In CI that fails the test; elsewhere the test is left out, and pytest says why."""

import os
import shutil
import sys
from pathlib import Path

import pytest

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="this reads Linux's /proc or uses its loader")


def require(is_present, what):
    if not is_present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing; see docs/testing.md")


def program(name):
    """The path of a program, given by its name or its path."""
    path = shutil.which(name)
    require(path, Path(name).name)
    return path
