//! Converts checkpoints to GGUF.
