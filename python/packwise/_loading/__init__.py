"""Loads configs, tokenizers and models from GGUF files, behind transformers' `from_pretrained`."""
