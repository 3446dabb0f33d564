"""What the quantizers for GGUF files and for checkpoints share."""

from typing import Any

from transformers.quantizers.base import HfQuantizer

from packwise._modules import replace


class PackwiseQuantizer(HfQuantizer):
    # `Trainer` asks for the last before it trains anything but an adapter, such as a new head or an unpacked module.
    is_trainable = is_compileable = is_qat_trainable = True
    # What `enable` was given.
    exact, weights = False, "uint8"

    def after_loading(self, model: Any, missing: set[str]) -> None:
        """Called once the weights are in place and tied. An adapter that loads later calls it again."""
        raise NotImplementedError

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        replace.unpack(model, ["*"])
        return model if dtype is None else model.to(dtype)
