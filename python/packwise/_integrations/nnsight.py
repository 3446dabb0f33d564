"""nnsight wraps every module's `forward`, and reads its source for `.source`."""

from typing import Any

from nnsight.intervention import source

from packwise import _analysis
from packwise._integrations import patch_if_present


def _module_body(stock: Any, module: Any) -> Any:
    """A fused `forward` has no source to show, and cannot fuse modules that nnsight has wrapped anyway."""
    if monitor := _analysis.monitor_of(module):
        # Its interventions are not hooks, so they cannot be told from reading.
        monitor.warn("nnsight is wrapping a model")
    is_fused = type(vars(module).get("forward")).__module__.startswith("packwise.")
    return type(module).forward if is_fused else stock(module)


patch_if_present(source, "module_body", _module_body)
