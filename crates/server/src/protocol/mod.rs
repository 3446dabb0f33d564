//! The wire formats.
//!
//! An API is one module that exports its `routes` and its `error_body`. Each of its routes that generates text
//! implements [`generate::Protocol`].

mod generate;
mod json_body;
pub(crate) mod openai;
mod response;

pub(crate) use response::{ErrorBody, json_response, write_error_body};
