"""The activation modules that the kernels can compute."""

from torch import nn
from transformers import activations

# A name that the extension knows, and the function's constants.
Activation = tuple[str, tuple[float, ...]]

_NAMES: dict[type, str] = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}


def activation_of(module: object) -> Activation | None:
    if module is nn.functional.silu:
        return "silu", ()
    return (_NAMES[type(module)], ()) if type(module) in _NAMES else None
