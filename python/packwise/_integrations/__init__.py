"""Glue to other libraries: what packwise registers with them, and what it patches in them."""
