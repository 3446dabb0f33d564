"""The `quantization_config` of a packed model."""

from collections.abc import Iterable
from typing import Any

from transformers.quantizers import auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from packwise import _packing
from packwise._modules.replace import checked_weights

METHOD = "packwise"


@auto.register_quantization_config(METHOD)
class PackConfig(QuantizationConfigMixin):
    """A `quantization_config` that does what `packwise.pack` does while the checkpoint loads.

    The dense model is never whole in memory. The report is the model's `packing_report`. Only `save_pretrained` sets
    `tensors`, `input_orders` and `encodings`, which describe the blocks in a packed checkpoint.
    """

    tensors: dict[str, str] | None = None
    input_orders: dict[str, list[list[int]]] | None = None
    encodings: dict[str, Any] | None = None

    def __init__(
        self,
        kind: str = "Q4_K",
        *,
        exact: bool = False,
        skip: str | Iterable[str] = (),
        weights: str = "uint8",
        quant_method: str = METHOD,
        tensors: dict[str, str] | None = None,
        input_orders: dict[str, list[list[int]]] | None = None,
        encodings: dict[str, Any] | None = None,
    ) -> None:
        self.quant_method = quant_method
        # A checkpoint may hold types that the quantizer cannot write.
        self.kind = _packing.checked_kind(kind) if tensors is None else kind
        self.exact, self.skip, self.weights = exact, _packing.patterns(skip), checked_weights(weights)
        if tensors is not None:
            self.tensors, self.input_orders = tensors, input_orders or {}
        if encodings:
            self.encodings = encodings

    def get_loading_attributes(self) -> dict[str, Any]:
        """What a config that is passed for a packed checkpoint changes in the checkpoint's own."""
        return {"exact": self.exact, "weights": self.weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"weights": "uint8"} | state)


auto.LOADING_ATTRIBUTES_CONFIG_TYPES += (PackConfig,)
