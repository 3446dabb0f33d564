//! The input of a forward pass.

use packwise_arch::blueprint::POSITION_AXES;

use crate::{PromptImages, Sequence};

/// A token's position in time, height and width. Only a model with M-RoPE reads more than the first.
pub type Position = [u32; POSITION_AXES];

/// Which tokens' logits a [`Feed`] asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Want {
    Nothing,
    Last,
    All,
}

/// Tokens to append to a sequence.
#[derive(Debug)]
#[non_exhaustive]
pub struct Feed<'a> {
    pub sequence: &'a mut Sequence,
    pub tokens: &'a [u32],
    pub want: Want,
    pub(crate) embeddings: Option<&'a [f32]>,
    pub(crate) positions: Option<&'a [Position]>,
    pub(crate) images: Option<&'a PromptImages>,
}

impl<'a> Feed<'a> {
    pub fn new(sequence: &'a mut Sequence, tokens: &'a [u32], want: Want) -> Self {
        Self { sequence, tokens, want, embeddings: None, positions: None, images: None }
    }

    /// Asks for the logits of the token that follows.
    pub fn last(sequence: &'a mut Sequence, tokens: &'a [u32]) -> Self {
        Self::new(sequence, tokens, Want::Last)
    }

    /// Gives each token's input embedding, `[tokens, hidden]`, as `inputs_embeds` does in transformers. The ids are
    /// then read only by a model with per-layer embeddings.
    pub fn with_embeddings(self, embeddings: &'a [f32]) -> Self {
        Self { embeddings: Some(embeddings), ..self }
    }

    /// Gives the [encoded](PromptImages::encode) images of the sequence's prompt. Every feed of that sequence needs them,
    /// since they decide the positions of later tokens too.
    pub fn with_images(self, images: &'a PromptImages) -> Self {
        Self { images: Some(images).filter(|images| !images.is_empty()), ..self }
    }

    /// Gives each token's position. Without this, tokens count on from the greatest position of the feed before.
    pub fn with_positions(self, positions: &'a [Position]) -> Self {
        Self { positions: Some(positions), ..self }
    }
}
