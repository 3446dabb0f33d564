//! Reads and writes the GGUF container.

mod tensor_type;

pub use tensor_type::TensorType;
