"""Python imports this at start-up in every process under `packwise.launch`, which puts this folder on PYTHONPATH."""

import functools
import importlib.machinery
import importlib.util
import json
import os
import sys


def _enable_with_transformers() -> None:
    """A process that never imports transformers, such as a launcher, does not pay for importing it."""
    import packwise
    from packwise._import_hooks import when_imported

    when_imported("transformers", functools.partial(packwise.enable, **json.loads(os.environ["PACKWISE_LAUNCH"])))


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_run_the_one_that_this_hides()
if "PACKWISE_LAUNCH" in os.environ:
    _enable_with_transformers()
