//! Where a prompt's images are, and what that means for its positions, its chunks and its place in a cache.

use std::ops::Range;
use std::time::{Duration, Instant};

use packwise_arch::blueprint::ImageAttention;

use super::encoder::Embeddings;
use super::{Image, ImageEncoder};
use crate::{Error, Model, Position, Result};

/// Is set in the keys of an image's tokens, and in no token id.
const IMAGE_KEY: u32 = 1 << 31;

/// The images of one prompt. Tokens are counted from the start of the prompt's sequence.
#[derive(Clone, Debug, Default)]
pub struct PromptImages(Vec<PlacedImage>);

#[derive(Clone, Debug)]
struct PlacedImage {
    image: Image,
    /// The index in the prompt of each of its tokens. There may be text between them.
    slots: Vec<usize>,
    /// The position of its first token.
    position: usize,
    /// From when they have been computed until the model has read them.
    embeddings: Option<Embeddings>,
}

impl PlacedImage {
    fn range(&self) -> Range<usize> {
        self.slots[0]..self.slots[self.slots.len() - 1] + 1
    }

    fn attention(&self) -> ImageAttention {
        self.image.projector.tower().image_attention
    }

    /// The position of the token in `slot`, which is its first or any later one.
    fn position(&self, slot: usize) -> Position {
        let (range, first) = (self.range(), self.position);
        let [columns, rows] = self.image.token_grid(0);
        let offset = slot - range.start;
        let position = match self.image.projector.has_mrope {
            true if range.contains(&slot) => [first, first + offset / columns, first + offset % columns],
            true => [first + columns.max(rows) + slot - range.end; 3],
            false => [first + offset; 3],
        };
        position.map(|axis| axis as u32)
    }
}

impl PromptImages {
    /// Gives the tokens of `prompt` that are `filler` to the images, in order.
    pub fn new(prompt: &[u32], filler: u32, images: Vec<Image>) -> Result<Self> {
        let mut slots = (0..prompt.len()).filter(|&slot| prompt[slot] == filler);
        let (found, needed) = (slots.clone().count(), images.iter().map(Image::tokens).sum());
        if found != needed {
            return Err(Error::ImageTokens { filler, found, needed });
        }
        let mut placed = Self::default();
        for image in images {
            let slots: Vec<usize> = slots.by_ref().take(image.tokens()).collect();
            let position = placed.position(slots[0])[0] as usize;
            placed.0.push(PlacedImage { image, slots, position, embeddings: None });
        }
        Ok(placed)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Runs the projector on every image, as a [`Feed`](crate::Feed::with_images) requires. A scheduler does this itself.
    pub fn encode(&mut self, model: &Model) -> Result<()> {
        let mut encoder = ImageEncoder::new(model)?;
        for placed in &mut self.0 {
            while placed.embeddings.is_none() {
                placed.embeddings = encoder.advance(&placed.image, Instant::now() + Duration::from_secs(60))?;
            }
        }
        Ok(())
    }

    /// Where a feed that starts at `tokens.start` may end: at `tokens.end`, unless an image whose tokens see each other
    /// is among them. Such an image is fed whole, and by itself.
    pub fn chunk_end(&self, tokens: Range<usize>) -> usize {
        match self.overlapping(tokens.clone()).find(|placed| placed.attention() != ImageAttention::Causal) {
            Some(placed) if placed.range().start > tokens.start => placed.range().start,
            Some(placed) => placed.range().end,
            None => tokens.end,
        }
    }

    /// Checks that the model can take these tokens in one feed.
    pub(crate) fn check(&self, tokens: Range<usize>, model: &Model) -> Result<()> {
        for placed in self.overlapping(tokens.clone()) {
            let (range, sees_ahead) = (placed.range(), placed.attention() != ImageAttention::Causal);
            if placed.embeddings.is_none() || (sees_ahead && (range.start < tokens.start || range.end > tokens.end)) {
                return Err(Error::ImageNotReady);
            }
        }
        self.check_model(model)
    }

    pub(crate) fn check_model(&self, model: &Model) -> Result<()> {
        let hidden = model.description().blueprint().hidden;
        for tower in self.0.iter().map(|placed| placed.image.projector.tower()) {
            if tower.output != hidden {
                return Err(Error::EmbeddingsLength { values: tower.output, tokens: 1, hidden });
            }
        }
        Ok(())
    }

    /// How the tokens of a chunk that starts here see each other.
    pub(crate) fn attention_at(&self, slot: usize) -> ImageAttention {
        self.overlapping(slot..slot + 1).next().map_or(ImageAttention::Causal, PlacedImage::attention)
    }

    pub(crate) fn position(&self, slot: usize) -> Position {
        let before = self.0.partition_point(|placed| placed.range().start <= slot);
        self.0[..before].last().map_or([slot as u32; _], |placed| placed.position(slot))
    }

    /// Each token of an image among these, with its embedding and then its deepstack values.
    pub(crate) fn values(&self, tokens: Range<usize>) -> impl Iterator<Item = (usize, &[f32])> {
        let all = self.overlapping(tokens.clone()).flat_map(|placed| {
            let embeddings = placed.embeddings.as_ref().expect("the feed was checked");
            placed.slots.iter().copied().zip(embeddings.chunks_exact(embeddings.len() / placed.slots.len()))
        });
        all.filter(move |(slot, _)| tokens.contains(slot))
    }

    /// The prompt as caches know it: the tokens of each image are replaced by a hash of it, 31 bits in each.
    pub(crate) fn cache_keys(&self, prompt: &[u32]) -> Vec<u32> {
        let mut keys = prompt.to_vec();
        for placed in &self.0 {
            let mut stream = blake3::Hasher::new_keyed(placed.image.hash.as_bytes()).finalize_xof();
            for &slot in &placed.slots {
                let mut bytes = [0; 4];
                stream.fill(&mut bytes);
                keys[slot] = IMAGE_KEY | u32::from_le_bytes(bytes);
            }
        }
        keys
    }

    /// The longest prefix, of at most `length` tokens, that does not end within an image. Only such a prefix is reused,
    /// so that all of an image's hash is compared.
    pub(crate) fn whole_prefix(&self, length: usize) -> usize {
        self.overlapping(length..length).next().map_or(length, |placed| placed.range().start)
    }

    /// The number of tokens up to the end of the last image.
    pub(crate) fn end(&self) -> Option<usize> {
        self.0.last().map(|placed| placed.range().end)
    }

    /// The first image from `slot` on that has no embeddings, with its first token.
    pub(crate) fn next_to_encode(&self, slot: usize) -> Option<(usize, &Image)> {
        let placed = self.overlapping(slot..usize::MAX).find(|placed| placed.embeddings.is_none())?;
        Some((placed.range().start, &placed.image))
    }

    /// Whether both have one image at the same place, and this prompt's tokens from `slot` on reach into it.
    pub(crate) fn has_ahead(&self, slot: usize, other: &Self) -> bool {
        let is_same = |a: &PlacedImage, b: &PlacedImage| a.image.hash == b.image.hash && a.range() == b.range();
        self.overlapping(slot..usize::MAX).any(|ours| other.0.iter().any(|theirs| is_same(ours, theirs)))
    }

    /// Sets the embeddings of [the next image to encode](Self::next_to_encode).
    pub(crate) fn set_next(&mut self, slot: usize, embeddings: Embeddings) {
        let is_next = |placed: &&mut PlacedImage| placed.range().end > slot && placed.embeddings.is_none();
        self.0.iter_mut().find(is_next).expect("there is an image to encode").embeddings = Some(embeddings);
    }

    /// Frees the embeddings that only the first `length` tokens need.
    pub(crate) fn release(&mut self, length: usize) {
        self.0.iter_mut().filter(|placed| placed.range().end <= length).for_each(|placed| placed.embeddings = None);
    }

    fn overlapping(&self, tokens: Range<usize>) -> impl Iterator<Item = &PlacedImage> {
        self.0.iter().filter(move |placed| placed.range().start < tokens.end && tokens.start < placed.range().end)
    }
}
