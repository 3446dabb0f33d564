"""Run GGUF models in transformers with their weights left packed in the mapped file."""

# torch and transformers take seconds to import and the `packwise` command needs neither, so each function imports
# what it uses.

from packwise._native import VERSION as __version__

__all__ = ["__version__", "disable", "enable"]


def enable(*, exact: bool = False) -> None:
    """Make transformers' `from_pretrained(..., gguf_file=...)` keep weights packed.

    With `exact`, models loaded from now on compute in float32 throughout, and not on eight-bit activations.
    """
    from packwise._adapter import loader

    loader.install(exact)


def disable() -> None:
    """Give GGUF files back to transformers' own loader. Models that are already loaded keep working."""
    from packwise._adapter import loader

    loader.uninstall()
