//! Decodes PNG, JPEG, WebP and GIF to upright 8-bit RGB, within limits.

use std::io::Cursor;
use std::sync::{Mutex, PoisonError};

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::{Rgb, Size};

/// The largest image file.
pub const MAX_IMAGE_BYTES: usize = 32 << 20;
const MAX_PIXELS: u64 = 64_000_000;
/// The most memory for the decoded pixels, which with 16 bits and alpha take 8 bytes each.
const MAX_DECODED_BYTES: u64 = 256_000_000;
const MAX_SIDE: u32 = 32_768;
/// The most that one side may be of the other.
const MAX_ASPECT_RATIO: u32 = 200;

/// What is wrong with an image, in words that follow its name.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ImageError {
    #[error("is larger than the limit of {} MiB; scale it down or save it as a JPEG", MAX_IMAGE_BYTES >> 20)]
    TooManyBytes,
    #[error(
        "has {width} by {height} pixels, and the limits are {} million in all, {MAX_SIDE} on a side and {} MB decoded; \
         scale it down",
        MAX_PIXELS / 1_000_000,
        MAX_DECODED_BYTES / 1_000_000
    )]
    TooManyPixels { width: u32, height: u32 },
    #[error("has {width} by {height} pixels, and one side may be at most {MAX_ASPECT_RATIO} times the other; crop it")]
    TooNarrow { width: u32, height: u32 },
    #[error("is not a PNG, JPEG, WebP or GIF file; convert it to one of those")]
    UnknownFormat,
    #[error("is damaged or cut short: {0}")]
    Damaged(String),
}

impl From<image::ImageError> for ImageError {
    fn from(error: image::ImageError) -> Self {
        Self::Damaged(error.to_string())
    }
}

/// An image file whose header has been checked.
pub struct ImageFile<B> {
    bytes: B,
    size: Size,
}

impl<B: AsRef<[u8]>> ImageFile<B> {
    /// Checks the limits, without decoding any pixels.
    pub fn open(bytes: B) -> Result<Self, ImageError> {
        if bytes.as_ref().len() > MAX_IMAGE_BYTES {
            return Err(ImageError::TooManyBytes);
        }
        let mut decoder = decoder(bytes.as_ref())?;
        let (width, height) = decoder.dimensions();
        let (short, long) = (width.min(height), width.max(height));
        let pixels = u64::from(width) * u64::from(height);
        if pixels > MAX_PIXELS || long > MAX_SIDE || decoder.total_bytes() > MAX_DECODED_BYTES {
            return Err(ImageError::TooManyPixels { width, height });
        }
        if short == 0 || long > short * MAX_ASPECT_RATIO {
            return Err(ImageError::TooNarrow { width, height });
        }
        let size = match decoder.orientation()? {
            Orientation::Rotate90
            | Orientation::Rotate270
            | Orientation::Rotate90FlipH
            | Orientation::Rotate270FlipH => [height, width],
            _ => [width, height],
        };
        drop(decoder);
        Ok(Self { bytes, size: size.map(|side| side as usize) })
    }

    /// The size once any EXIF rotation is applied.
    pub fn size(&self) -> Size {
        self.size
    }

    /// The picture, or the first of an animation, upright and over a white background.
    pub fn decode(&self) -> Result<Rgb, ImageError> {
        // One at a time, so that the limits bound the memory of the whole process.
        static DECODING: Mutex<()> = Mutex::new(());
        let _turn = DECODING.lock().unwrap_or_else(PoisonError::into_inner);
        let mut decoder = decoder(self.bytes.as_ref())?;
        let orientation = decoder.orientation()?;
        let mut image = match image::guess_format(self.bytes.as_ref())? {
            ImageFormat::Jpeg => decode_jpeg(self.bytes.as_ref(), decoder.dimensions())?,
            _ => DynamicImage::from_decoder(decoder)?,
        };
        image.apply_orientation(orientation);
        let pixels =
            if image.has_alpha() { over_white(image.into_rgba8().into_raw()) } else { image.into_rgb8().into_raw() };
        Ok(Rgb { size: self.size, pixels })
    }
}

fn decoder(bytes: &[u8]) -> Result<impl ImageDecoder, ImageError> {
    let format = image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled);
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format.ok_or(ImageError::UnknownFormat)?);
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODED_BYTES);
    reader.limits(limits);
    Ok(reader.into_decoder()?)
}

/// `image` has this decoder too, but in a mode that fills whatever is damaged or missing with grey.
fn decode_jpeg(bytes: &[u8], (width, height): (u32, u32)) -> Result<DynamicImage, ImageError> {
    let damaged = |error: DecodeErrors| ImageError::Damaged(error.to_string().trim().to_owned());
    let options = DecoderOptions::default().set_max_width(MAX_SIDE as usize).set_max_height(MAX_SIDE as usize);
    // Cameras' headers often have harmless faults.
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options.set_strict_mode(false));
    decoder.decode_headers().map_err(damaged)?;
    decoder.set_options(options.set_strict_mode(true).jpeg_set_out_colorspace(ColorSpace::RGB));
    let image = RgbImage::from_raw(width, height, decoder.decode().map_err(damaged)?);
    image.map(Into::into).ok_or_else(|| ImageError::Damaged("it has fewer pixels than its header says".into()))
}

/// Turns RGBA into RGB, in place.
fn over_white(mut pixels: Vec<u8>) -> Vec<u8> {
    let count = pixels.len() / 4;
    for pixel in 0..count {
        let alpha = u32::from(pixels[4 * pixel + 3]);
        for channel in 0..3 {
            let blended = u32::from(pixels[4 * pixel + channel]) * alpha + 255 * (255 - alpha);
            pixels[3 * pixel + channel] = ((blended + 127) / 255) as u8;
        }
    }
    pixels.truncate(3 * count);
    pixels
}
