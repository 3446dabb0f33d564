//! Images in messages.
//!
//! A message's content is one string, so that it can be merged, escaped and wrapped like any text. An image stands in it
//! as a line of its own, a marker with a random id that no text can guess.

use std::fmt;
use std::sync::Arc;

use data_url::{DataUrl, forgiving_base64};

/// Begins a marker. It is a Unicode noncharacter.
pub(crate) const MARKER_START: char = '\u{FDD4}';

/// The bytes of an image file. Cloning is cheap.
#[derive(Clone)]
#[non_exhaustive]
pub struct ImageData {
    pub bytes: Arc<[u8]>,
    /// What messages call it, such as its file's name.
    pub name: Option<String>,
    /// Whether the client asked for few tokens.
    pub is_low_detail: bool,
    marker: String,
}

/// Why a request's image cannot be read. Its text is meant to follow the message's location.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ImageDataError {
    #[error(
        "has an image that is not given as data. The server fetches no URL and opens no file: send the image itself, in base64"
    )]
    NotData,
    #[error("has an image whose data is not valid base64")]
    NotBase64,
}

impl ImageData {
    pub fn new(bytes: impl Into<Arc<[u8]>>) -> Self {
        let marker = format!("{MARKER_START}{:032x}", fastrand::u128(..));
        Self { bytes: bytes.into(), name: None, is_low_detail: false, marker }
    }

    pub fn from_data_url(url: &str) -> Result<Self, ImageDataError> {
        let url = DataUrl::process(url).map_err(|_| ImageDataError::NotData)?;
        url.decode_to_vec().map(|(bytes, _)| Self::new(bytes)).map_err(|_| ImageDataError::NotBase64)
    }

    pub fn from_base64(text: &str) -> Result<Self, ImageDataError> {
        forgiving_base64::decode_to_vec(text.as_bytes()).map(Self::new).map_err(|_| ImageDataError::NotBase64)
    }

    /// What stands for the image in [`Message::content`](crate::Message::content). Join it to other parts with a newline.
    pub fn marker(&self) -> &str {
        &self.marker
    }
}

impl fmt::Debug for ImageData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ImageData({} bytes)", self.bytes.len())
    }
}
