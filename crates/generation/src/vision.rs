//! Makes prompts with images: joins the tokenizer and the template to the projector.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use packwise_arch::Description;
use packwise_engine::{Image, Projector, PromptImages};
use packwise_text::{ChatInput, ChatTemplate, ImageData, ImageTexts, Prompt, Tokenizer};
use packwise_vision::{ImageError, ImageFile, Layout};

/// The most images in one prompt.
const MAX_IMAGES: usize = 128;
/// Only Qwen's processors go past this, to four times as many.
pub const DEFAULT_MAX_IMAGE_TOKENS: usize = 4096;
const LOW_DETAIL_TOKENS: usize = 256;
/// The most bytes of image files in all the prompts that are waiting or running.
const MAX_HELD_BYTES: usize = 512 << 20;
/// How many images are remembered as sound, so that a conversation's later turns do not decode them again.
const REMEMBERED_IMAGES: usize = 1024;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum VisionError {
    #[error("there are {0} images, and the limit is {MAX_IMAGES}; send fewer")]
    TooManyImages(usize),
    #[error("{name} {cause}")]
    Image { name: String, cause: ImageError },
    #[error("the images that are waiting take over {} MiB; send fewer or smaller ones", MAX_HELD_BYTES >> 20)]
    Busy,
    #[error("the projector is for another model: this one's vocabulary has no special token {0}")]
    MissingToken(&'static str),
    #[error(transparent)]
    Text(#[from] packwise_text::Error),
    #[error(transparent)]
    Engine(#[from] packwise_engine::Error),
}

/// A model's loaded projector, and what it takes to put images in a prompt.
pub struct Vision {
    projector: Arc<Projector>,
    filler: (&'static str, u32),
    max_tokens: usize,
    held_bytes: Arc<AtomicUsize>,
    /// The hashes of files that have been decoded, newest first.
    sound: Mutex<VecDeque<blake3::Hash>>,
}

/// A file's share of [`MAX_HELD_BYTES`].
struct HeldBytes {
    bytes: Arc<[u8]>,
    total: Arc<AtomicUsize>,
}

/// An image whose header has been read.
struct Measured<'a> {
    data: &'a ImageData,
    name: String,
    file: ImageFile<HeldBytes>,
    layout: Layout,
}

impl Vision {
    /// An image is scaled down to `max_tokens`, as far as the model allows.
    pub fn new(projector: Projector, tokenizer: &Tokenizer, max_tokens: usize) -> Result<Self, VisionError> {
        let markup = projector.tower().markup;
        tokenizer.special_id(markup.placeholder).ok_or(VisionError::MissingToken(markup.placeholder))?;
        let filler = markup.fillers.iter().find_map(|&token| Some((token, tokenizer.special_id(token)?)));
        let filler = filler.ok_or(VisionError::MissingToken(markup.fillers[0]))?;
        Ok(Self {
            projector: Arc::new(projector),
            filler,
            max_tokens,
            held_bytes: Arc::default(),
            sound: Mutex::default(),
        })
    }

    pub fn projector(&self) -> &Projector {
        &self.projector
    }

    /// Fails if an image is over the limits or damaged.
    pub fn check(&self, image: &ImageData) -> Result<(), VisionError> {
        self.images(self.measure([image].into_iter())?).map(drop)
    }

    /// Applies the chat template. No image is decoded if the prompt has over `limit` tokens.
    pub fn chat(
        &self,
        template: &ChatTemplate,
        tokenizer: &Tokenizer,
        chat: &ChatInput,
        limit: usize,
    ) -> Result<(Prompt, PromptImages), VisionError> {
        let (measured, markup) = (self.measure(chat.images())?, self.projector.tower().markup);
        let images: Vec<_> =
            measured.iter().map(|image| (image.data, image.layout.text(markup, self.filler.0))).collect();
        let (placeholder, around_placeholder) = (markup.placeholder, markup.around_placeholder);
        let texts = ImageTexts { placeholder, around_placeholder, filler: self.filler.0, images: &images };
        let prompt = template.apply_with_images(tokenizer, chat, &texts, limit)?;
        check_length(&prompt.ids, limit)?;
        let images = self.images(measured)?;
        let ordered = prompt.image_order.iter().map(|&index| images[index].clone()).collect();
        let images = PromptImages::new(&prompt.ids, self.filler.1, ordered)?;
        Ok((prompt, images))
    }

    /// The ids of a text to be continued. The images take the places of the model's placeholder tokens, or if the text
    /// has none come before it.
    pub fn completion(
        &self,
        tokenizer: &Tokenizer,
        text: &str,
        images: &[ImageData],
        limit: usize,
    ) -> Result<(Vec<u32>, PromptImages), VisionError> {
        let (measured, markup) = (self.measure(images.iter())?, self.projector.tower().markup);
        let text = match text.matches(markup.placeholder).count() {
            0 => markup.around_placeholder.join(markup.placeholder).repeat(images.len()) + text,
            count if count == images.len() => text.to_owned(),
            count => {
                let problem =
                    format!("the prompt has {} {count} times, for {} images", markup.placeholder, images.len());
                return Err(packwise_text::Error::Conversation(problem).into());
            }
        };
        let mut texts = measured.iter().map(|image| image.layout.text(markup, self.filler.0));
        let parts = text.split(markup.placeholder).map(|part| part.to_owned() + &texts.next().unwrap_or_default());
        let ids = tokenizer.encode(&parts.collect::<String>());
        check_length(&ids, limit)?;
        let images = PromptImages::new(&ids, self.filler.1, self.images(measured)?)?;
        Ok((ids, images))
    }

    /// Places images in ids that already have the model's token for each embedding.
    pub fn place(&self, ids: &[u32], images: &[ImageData]) -> Result<PromptImages, VisionError> {
        Ok(PromptImages::new(ids, self.filler.1, self.images(self.measure(images.iter())?)?)?)
    }

    fn measure<'a>(&self, images: impl Iterator<Item = &'a ImageData>) -> Result<Vec<Measured<'a>>, VisionError> {
        let images: Vec<&ImageData> = images.collect();
        if images.len() > MAX_IMAGES {
            return Err(VisionError::TooManyImages(images.len()));
        }
        let measure = |(index, data): (usize, &'a ImageData)| {
            let name = data.name.clone().unwrap_or_else(|| format!("image {}", index + 1));
            let file = match ImageFile::open(HeldBytes::new(&data.bytes, &self.held_bytes)?) {
                Ok(file) => file,
                Err(cause) => return Err(VisionError::Image { name, cause }),
            };
            let max_tokens = if data.is_low_detail { self.max_tokens.min(LOW_DETAIL_TOKENS) } else { self.max_tokens };
            Ok(Measured { data, name, layout: Layout::new(self.projector.tower(), file.size(), max_tokens), file })
        };
        images.into_iter().enumerate().map(measure).collect()
    }

    /// Each image is decoded here to refuse a damaged one at once, and again if it has to be encoded. In between, a
    /// prompt holds only the file, which may be a thousandth of its pixels.
    fn images(&self, measured: Vec<Measured>) -> Result<Vec<Image>, VisionError> {
        let image = |Measured { data, name, file, layout }| {
            let hash = blake3::hash(&data.bytes);
            let sound = || self.sound.lock().unwrap_or_else(PoisonError::into_inner);
            if !sound().contains(&hash) {
                file.decode().map_err(|cause| VisionError::Image { name, cause })?;
                let mut sound = sound();
                sound.push_front(hash);
                sound.truncate(REMEMBERED_IMAGES);
            }
            let tiles = layout.tile_sizes();
            let pixels = move || file.decode().map(|image| layout.tiles(image)).map_err(|error| error.to_string());
            Ok(Image::new(&self.projector, hash.as_bytes(), &tiles, Arc::new(pixels))?)
        };
        measured.into_iter().map(image).collect()
    }
}

/// What to say of a model that is given an image and has no projector.
pub fn cannot_see(name: &str, model: &Description) -> String {
    let remedy = match model.may_have_projector() {
        true => "if it is a vision model, put its mmproj file beside it or name that with --mmproj",
        false => "use a vision model, such as Qwen3.5, Gemma 4 or SmolVLM",
    };
    format!("{name} cannot see images: {remedy}")
}

fn check_length(ids: &[u32], limit: usize) -> Result<(), packwise_text::Error> {
    if ids.len() > limit { Err(packwise_text::Error::TooLong { tokens: ids.len() }) } else { Ok(()) }
}

impl HeldBytes {
    fn new(bytes: &Arc<[u8]>, total: &Arc<AtomicUsize>) -> Result<Self, VisionError> {
        let before = total.fetch_add(bytes.len(), Ordering::Relaxed);
        let held = Self { bytes: bytes.clone(), total: total.clone() };
        if before + bytes.len() > MAX_HELD_BYTES { Err(VisionError::Busy) } else { Ok(held) }
    }
}

impl AsRef<[u8]> for HeldBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for HeldBytes {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes.len(), Ordering::Relaxed);
    }
}
