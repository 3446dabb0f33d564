//! The encoders, which give embeddings or scores and no logits.

pub(super) use super::bert::FAMILIES;
