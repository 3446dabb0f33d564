"""TransformerLens hooks modules of its own, which it puts around the model's."""

from typing import Any

from transformer_lens.model_bridge import TransformerBridge

from packwise import _analysis
from packwise._integrations import patch_if_present


def _init(stock: Any, bridge: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    stock(bridge, model, *args, **kwargs)
    _analysis.share_monitor(model, bridge)


patch_if_present(TransformerBridge, "__init__", _init)
