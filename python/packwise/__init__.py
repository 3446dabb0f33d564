"""Run GGUF models in transformers with their weights left packed in the mapped file."""

# torch and transformers take seconds to import and the `packwise` command needs neither, so each function imports
# what it uses.

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from packwise import _compat, _integrations
from packwise._native import VERSION as __version__

if TYPE_CHECKING:
    import os
    from contextlib import AbstractContextManager

    from torch import nn
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

    from packwise._packing import PackingReport
    from packwise._packing.quantizer import PackConfig
    from packwise._saving import SaveReport

__all__ = ["PackConfig", "__version__", "disable", "enable", "pack", "save_gguf", "set_exact", "unpack"]

_compat.register_removed_modules()
_integrations.register_checkpoint_format()


def enable(*, exact: bool = False, weights: str = "uint8") -> None:
    """Make transformers' `from_pretrained(..., gguf_file=...)` keep weights packed.

    With `weights="float"`, a packed `.weight` reads as the dense matrix, which is what other libraries expect. By
    default it is a uint8 tensor of blocks.
    With `exact`, models loaded from now on compute with the precision of float32, not on eight-bit activations.
    """
    from packwise._loading import patches

    patches.install(exact, weights)


def disable() -> None:
    """Give GGUF files back to transformers' own loader. Models that are already loaded keep working."""
    from packwise._loading import patches

    patches.uninstall()


def save_gguf(
    model: "nn.Module",
    tokenizer: "PreTrainedTokenizerBase | ProcessorMixin | None",
    path: "str | os.PathLike[str]",
    *,
    adapter: bool = False,
    kind: str | None = None,
) -> "SaveReport":
    """Write a dense or packed transformers model as a GGUF file, with any peft adapters merged in.

    What the model still shares with the file that it was loaded from is copied, and what training changed gets a type
    fine enough to keep the change. With `kind="same"` every tensor keeps its type, and is rounded so that the change
    survives. Any other `kind` names a mix such as "Q4_K_M" to quantize everything to. With `adapter`, only the LoRA
    matrices are written, for `--lora`. The model itself is left as it is.

    A vision tower is written beside the file, as `mmproj-<name>`. If the model was not loaded from GGUF files, that
    takes its processor in place of `tokenizer`.
    """
    from packwise import _saving

    return _saving.save(model, tokenizer, path, adapter, kind)


def pack(
    model: "nn.Module",
    kind: str = "Q4_K",
    *,
    exact: bool = False,
    skip: str | Iterable[str] = (),
    weights: str = "uint8",
) -> "PackingReport":
    """Quantize the linear, embedding and experts modules of any model on the CPU, in place, and report on each.

    `kind` is a GGUF block type. A matrix whose rows do not fill its blocks gets a finer type that fits, or stays dense.
    `skip` names modules to leave dense, with all that they hold; `*` stands for any text. `exact` and `weights` are as in
    `enable`.
    """
    from packwise import _packing

    return _packing.pack(model, kind, exact, skip, weights)


def unpack(model: "nn.Module", patterns: str | Iterable[str] = "*") -> list[str]:
    """Give some packed modules ordinary dense weights, in place, and return their names.

    `patterns` name modules, with all that they hold; `*` stands for any text. A weight that is tied is unpacked for
    all modules that share it. The new parameters are frozen, as the packed ones were.
    """
    from packwise import _packing
    from packwise._modules import replace

    return replace.unpack(_packing.checked_model(model), _packing.patterns(patterns))


def set_exact(model: "nn.Module", exact: bool = True) -> "AbstractContextManager[None]":
    """Switch a loaded model between the precision of float32 and eight-bit activations.

    It takes effect at once. In a `with` statement, the old setting comes back at the end.
    """
    from packwise import _analysis

    return _analysis.set_exact(model, exact)


# A type checker would take this for the source of every other name, too.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name != "PackConfig":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from packwise._packing.quantizer import PackConfig

        return PackConfig
