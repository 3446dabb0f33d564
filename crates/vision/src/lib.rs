//! From an image file to the pixels that a vision tower takes, and to the text that stands for them in a prompt.
//!
//! [`ImageFile::open`] reads only the header. With the size from there, [`Layout::new`] says how a model resizes and tiles
//! the image, and so how many tokens it takes. [`Layout::tiles`] then makes those tiles from the decoded image.

#![forbid(unsafe_code)]
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod decode;
mod layout;
mod resize;
mod sizing;

pub use decode::{ImageError, ImageFile, MAX_IMAGE_BYTES};
pub use layout::Layout;
pub use resize::Rgb;

/// A width and a height, in pixels.
pub type Size = [usize; 2];
