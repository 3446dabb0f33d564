//! Measures models by running them: perplexity, importance matrices, the best mix of types for a size, error
//! feedback for quantization, and the differences between two versions of one model.

#![forbid(unsafe_code)]

mod budget;
mod calibration;
mod compare;
mod corpus;
mod distribution;
mod gptq;
mod journal;
mod perplexity;
mod report;

use std::io;
use std::path::{Path, PathBuf};

pub use budget::{Budget, Sensitivities};
pub use calibration::calibrate;
pub use compare::{Candidate, Comparison, Subject, compare, compare_with_projectors};
pub use corpus::{Corpus, Text};
pub use perplexity::{Perplexity, perplexity};

#[doc(hidden)]
pub use {calibration::Calibration, calibration::directions, gptq::gptq, journal::Journal};

pub type Result<T> = std::result::Result<T, Error>;

/// Called now and then with the steps done and their total.
pub type Progress<'a> = &'a dyn Fn(usize, usize);

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{name} has {tokens} tokens, but a chunk needs {needed}; give a longer text or a smaller --ctx")]
    ShortText { name: String, tokens: usize, needed: usize },
    #[error("the model's output is not finite, so its weights are damaged")]
    NotFinite,
    #[error("no mix is that small: the smallest is {bytes} bytes, or {bits:.2} bits per weight")]
    Budget { bytes: u64, bits: f64 },
    #[error("cannot use {}: {error}", path.display())]
    Io { path: PathBuf, error: io::Error },
    #[error(transparent)]
    Gguf(#[from] packwise_gguf::Error),
    #[error(transparent)]
    Format(#[from] packwise_gguf::FormatError),
    #[error(transparent)]
    Kernel(#[from] packwise_kernels::Error),
    #[error(transparent)]
    Architecture(#[from] packwise_arch::Error),
    #[error(transparent)]
    Convert(#[from] packwise_convert::Error),
    #[error(transparent)]
    Engine(#[from] packwise_engine::Error),
    #[error(transparent)]
    Text(#[from] packwise_text::Error),
}

impl Error {
    fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |error| Self::Io { path: path.to_owned(), error }
    }
}
