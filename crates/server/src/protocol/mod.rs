//! The wire formats.
//!
//! An API is one module that exports its `routes` and its `error_body`. Each of its routes that generates text
//! implements [`generate::Protocol`].

pub(crate) mod anthropic;
mod fields;
mod generate;
mod json_body;
mod json_request;
pub(crate) mod ollama;
pub(crate) mod openai;
mod output;
mod response;
pub(crate) mod tokenize;
mod unsupported;

pub(crate) use response::{ErrorBody, json_response, write_error_body};
