//! Puts a conversation's images through its chat template, and then each image's own text in its place.

use serde_json::{Value, json};

use crate::Error;
use crate::image::{ImageData, MARKER_START};
use crate::tokenizer::escape_token;

/// How a model writes the images of one conversation.
#[derive(Clone, Copy, Default)]
pub struct ImageTexts<'a> {
    /// The token that the template writes for an image, and the text that it usually has before and after that.
    pub placeholder: &'a str,
    pub around_placeholder: [&'a str; 2],
    /// The token in the place of each embedding.
    pub filler: &'a str,
    /// Each image, with the text that replaces its placeholder.
    pub images: &'a [(&'a ImageData, String)],
}

impl ImageTexts<'_> {
    /// Turns the markers in a template's messages into parts of the type `image`, and returns the index of each image
    /// in the order in which they come. In the roles for which `takes_parts` is false, they become placeholders.
    pub(super) fn place(&self, messages: &mut [Value], takes_parts: impl Fn(&str) -> bool) -> Vec<usize> {
        let mut order = Vec::new();
        for message in messages.iter_mut().filter(|_| !self.images.is_empty()) {
            let Some(content) = message["content"].as_str() else { continue };
            let content = escape_token(&escape_token(content, self.placeholder), self.filler);
            let (texts, images) = self.split(&content);
            message["content"] = if !images.is_empty() && takes_parts(message["role"].as_str().unwrap_or_default()) {
                let text_part = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
                let after_image = |text: &&str| [Some(json!({"type": "image"})), text_part(text)];
                text_part(texts[0]).into_iter().chain(texts[1..].iter().flat_map(after_image).flatten()).collect()
            } else {
                texts.join(&self.around_placeholder.join(self.placeholder)).into()
            };
            order.extend(images);
        }
        order
    }

    /// The texts around a content's images, and the images' indices.
    fn split<'c>(&self, content: &'c str) -> (Vec<&'c str>, Vec<usize>) {
        let (mut texts, mut images, mut done) = (Vec::new(), Vec::new(), 0);
        for (start, _) in content.match_indices(MARKER_START) {
            let is_here = |(image, _): &(&ImageData, String)| content[start..].starts_with(image.marker());
            let Some(index) = self.images.iter().position(is_here) else { continue };
            let before = &content[done..start];
            texts.push(before.strip_suffix('\n').unwrap_or(before));
            images.push(index);
            done = start + self.images[index].0.marker().len();
            done += usize::from(content[done..].starts_with('\n'));
        }
        texts.push(&content[done..]);
        (texts, images)
    }

    /// Replaces the placeholders in a rendered text with the first images of `order`.
    pub(super) fn expand(&self, text: String, order: &[usize]) -> String {
        if order.is_empty() {
            return text;
        }
        let mut images = order.iter().map(|&index| self.images[index].1.as_str());
        text.split(self.placeholder).flat_map(|part| [part, images.next().unwrap_or_default()]).collect()
    }

    /// Fails unless the template has written each image once.
    pub(super) fn check(&self, text: &str, order: &[usize]) -> Result<(), Error> {
        let (count, mut sorted) = (self.images.len(), order.to_vec());
        sorted.sort_unstable();
        if count == 0 || (sorted.into_iter().eq(0..count) && text.matches(self.placeholder).count() == count) {
            return Ok(());
        }
        let (written, placeholder) = (text.matches(self.placeholder).count(), self.placeholder);
        Err(Error::Conversation(format!(
            "the conversation has {count} images, but the chat template wrote {placeholder} {written} times; put the \
             images in user messages, and keep that token out of tools and their calls"
        )))
    }
}
