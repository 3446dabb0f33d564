//! The names of a split file's shards: `model-00001-of-00003.gguf`.

/// A file name that marks one shard of several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardName<'a> {
    stem: &'a str,
    suffix: &'a str,
    number: usize,
    count: usize,
}

impl<'a> ShardName<'a> {
    /// Splits a name that holds `-NNNNN-of-NNNNN`.
    pub fn parse(name: &'a str) -> Option<Self> {
        fn digits(text: &str) -> Option<usize> {
            text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
        }
        name.rmatch_indices("-of-").find_map(|(at, _)| {
            let (stem, number) = name[..at].split_at_checked(at.checked_sub(5)?)?;
            let (count, suffix) = name[at + 4..].split_at_checked(5)?;
            Some(Self { stem: stem.strip_suffix('-')?, suffix, number: digits(number)?, count: digits(count)? })
        })
    }

    pub(crate) fn first(stem: &'a str, count: usize) -> Self {
        Self { stem, suffix: ".gguf", number: 1, count }
    }

    /// The part of the name before the numbers.
    pub fn stem(&self) -> &'a str {
        self.stem
    }

    /// Which shard this is, counting from 1.
    pub fn number(&self) -> usize {
        self.number
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// The name of shard `number`, counting from 1.
    pub fn sibling(&self, number: usize) -> String {
        format!("{}-{number:05}-of-{:05}{}", self.stem, self.count, self.suffix)
    }
}
