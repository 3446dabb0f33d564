//! Why a conversion was refused.

use std::path::{Path, PathBuf};

use packwise_gguf::TensorType;

use crate::Mix;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot use {}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("the tensor {name} {problem}")]
    Tensor { name: String, problem: String },
    #[error("the tensor {name} holds {value:e}, which is too large for {kind}; use BF16 or F32")]
    TooLarge { name: String, value: f32, kind: TensorType },
    #[error("the checkpoint is quantized with {0}, which packwise cannot read; use the model's unquantized checkpoint")]
    Quantized(String),
    #[error("{} is part of the source; write the result under another name", .0.display())]
    Overwrite(PathBuf),
    #[error("the importance matrix is for another model: {0}")]
    Imatrix(String),
    #[error("{0} ruins a model unless it is calibrated; write it with `packwise convert --type {0}`, which does that")]
    Uncalibrated(Mix),
    #[error("the adapter {0}")]
    Adapter(String),
    #[error(transparent)]
    Gguf(#[from] packwise_gguf::Error),
    #[error(transparent)]
    Format(#[from] packwise_gguf::FormatError),
    #[error(transparent)]
    Architecture(#[from] packwise_arch::Error),
    #[error(transparent)]
    Tokenizer(#[from] packwise_text::Error),
    #[error(transparent)]
    Kernel(#[from] packwise_kernels::Error),
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl ToString) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }

    pub(crate) fn tensor(name: &str, problem: impl ToString) -> Self {
        Self::Tensor { name: name.to_owned(), problem: problem.to_string() }
    }
}
