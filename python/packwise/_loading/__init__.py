"""Loads configs, tokenizers and models from GGUF files, behind transformers' `from_pretrained`."""

import packwise._integrations.hf  # noqa: F401 (it refuses another version of transformers, before any import fails)
