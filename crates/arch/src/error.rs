//! Why a file or checkpoint cannot be described.

pub type Result<T> = std::result::Result<T, Error>;

/// A file that is cut short is refused when it is opened, so fetching this one again would not help.
const MISSING: &str = "the model was saved without it, or in a layout that packwise does not know. Use another \
                       publisher's file, or `packwise convert` the original checkpoint";

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("the architecture {name:?} is not supported; packwise knows {known}")]
    UnknownArchitecture { name: String, known: String },
    #[error("this file is a multimodal projector (mmproj), not a language model; use the model's main GGUF file")]
    Projector,
    #[error("the vision tower {name:?} is not supported; packwise knows {known}")]
    UnknownProjector { name: String, known: String },
    #[error("packwise cannot read the vision tower in a {0:?} file; name the model's projector file with --mmproj")]
    UnknownBundle(String),
    #[error("this file is not a multimodal projector; the name of one usually has \"mmproj\" in it")]
    NotAProjector,
    #[error("this projector has no vision tower, and packwise does not run audio")]
    NoVisionTower,
    #[error("the projector is for another model: {0}; use the mmproj file that was published with this one")]
    ForeignProjector(String),
    #[error("this file is a {0}, not a model; use the model's own GGUF file")]
    NotAModel(String),
    #[error("{0} is missing; {MISSING}")]
    MissingSetting(String),
    #[error("{name} is {value}, but it must be {expected}")]
    BadSetting { name: String, value: String, expected: String },
    #[error("{name} = {value} may change the result, and packwise does not implement it for this architecture")]
    UnsupportedSetting { name: String, value: String },
    #[error("the tensor {0} is missing; {MISSING}")]
    MissingTensor(String),
    #[error("the tensor {name} has the shape {found:?}, but the model's settings call for {expected:?}")]
    Shape { name: String, found: Vec<usize>, expected: Vec<usize> },
    #[error("the tensor {name} {problem}")]
    BadTensor { name: String, problem: String },
    #[error("packwise has no use for these tensors in this architecture, and the result may be wrong without: {0}")]
    UnusedTensors(String),
    #[error("the adapter is for another model: its update of {0} does not fit this one")]
    Adapter(String),
}

impl Error {
    pub(crate) fn unused(mut names: Vec<&str>) -> Self {
        const SHOWN: usize = 8;
        names.sort_unstable();
        let more = names.len().saturating_sub(SHOWN);
        let listed = names[..names.len() - more].join(", ");
        Self::UnusedTensors(if more > 0 { format!("{listed} and {more} more") } else { listed })
    }
}
