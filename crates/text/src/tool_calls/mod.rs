//! Tool-call formats.
//!
//! A format's [`Syntax`] is described once, and the parser, the grammar and the writer all follow it. To add a format,
//! describe it in `formats` and list it in [`FORMATS`].

mod arguments;
mod format;
mod formats;
mod pattern;
mod reader;
mod schema;
mod syntax;

pub(crate) use format::{Opening, ToolCallFormat};
pub(crate) use formats::{FORMATS, TAUGHT};
pub(crate) use pattern::{Input, MAX_LOOKAHEAD, Stop};
pub(crate) use reader::{CallReader, ReadCall};
pub(crate) use schema::parameters;
