//! CPU kernels that compute on packed GGUF blocks.
