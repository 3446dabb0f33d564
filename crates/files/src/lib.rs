//! What every reader and writer of users' files has in common. It is apart from `packwise-gguf` so that a change here
//! does not rebuild the kernels.

#![forbid(unsafe_code)]

mod identity;
mod json;
mod text;

pub use identity::{is_same_file, is_standard_input, is_standard_output};
pub use json::parse_python_json;
pub use text::{MalformedText, decode_text};
