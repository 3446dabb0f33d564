//! A GGUF file's header, description and tokenizer. Python maps the tensors itself, so that they can be written to.

use std::path::PathBuf;

use packwise_arch::Description;
use packwise_gguf::{Gguf, ShardName, Value};
use packwise_text::{ChatTemplate, Tokenizer};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::refusal;

#[pyclass(frozen)]
pub struct File(Gguf);

#[derive(IntoPyObject)]
struct Location {
    name: String,
    kind: &'static str,
    /// Outermost axis first.
    shape: Vec<usize>,
    path: PathBuf,
    offset: usize,
    size: usize,
}

#[derive(IntoPyObject)]
struct Vocabulary {
    /// The text of a `tokenizer.json`.
    json: String,
    bos: Option<u32>,
    eos: Option<u32>,
    warning: Option<String>,
}

#[pyfunction]
pub fn huge_pages_suit(model_bytes: u64) -> bool {
    packwise_gguf::huge_pages::suit(model_bytes)
}

#[pymethods]
impl File {
    #[new]
    fn open(py: Python, path: PathBuf) -> PyResult<Self> {
        py.detach(|| Gguf::open(path)).map(Self).map_err(refusal)
    }

    /// A string, number or boolean from the metadata.
    fn get(&self, py: Python, key: &str) -> PyResult<Py<PyAny>> {
        let value = self.0.get(key);
        match (self.0.metadata().optional::<&str>(key), value.and_then(Value::as_integer)) {
            (Ok(text), _) => text.into_py_any(py),
            _ if matches!(value, Some(Value::Bool(_))) => (value == Some(&Value::Bool(true))).into_py_any(py),
            (_, Some(integer)) => integer.into_py_any(py),
            _ => value.and_then(Value::as_float).into_py_any(py),
        }
    }

    fn keys(&self) -> Vec<&str> {
        self.0.metadata().iter().map(|(key, _)| key).collect()
    }

    fn tensors(&self) -> Vec<Location> {
        let locate = |tensor: &packwise_gguf::Tensor| Location {
            name: tensor.name().into(),
            kind: tensor.kind().name(),
            shape: tensor.dims().iter().rev().copied().collect(),
            path: tensor.path().into(),
            offset: tensor.offset(),
            size: tensor.byte_len(),
        };
        self.0.tensors().iter().map(locate).collect()
    }

    /// The model's class, config and links as JSON, or `None` if its architecture is not described.
    fn describe(&self) -> PyResult<Option<String>> {
        match Description::from_gguf(&self.0) {
            Ok(description) => Ok(Some(description.for_transformers().to_string())),
            Err(packwise_arch::Error::UnknownArchitecture { .. }) => Ok(None),
            Err(error) => Err(refusal(format!("{}: {error}", self.0.path().display()))),
        }
    }

    /// The same for the vision tower in this file, which must go with `model`.
    fn describe_projector(&self, model: &Self) -> PyResult<String> {
        let description =
            Description::from_gguf(&model.0).and_then(|model| Description::projector(&self.0, Some(&model)));
        let description = description.map_err(|error| refusal(format!("{}: {error}", self.0.path().display())))?;
        Ok(description.for_transformers().to_string())
    }

    fn bundles_tower(&self) -> bool {
        packwise_arch::bundles_tower(&self.0)
    }

    fn may_have_projector(&self) -> bool {
        Description::from_gguf(&self.0).is_ok_and(|model| model.may_have_projector())
    }

    fn token_id(&self, token: &str) -> Option<usize> {
        packwise_convert::token_id(self.0.metadata(), token)
    }

    fn vocabulary(&self) -> PyResult<Vocabulary> {
        let tokenizer = self.tokenizer()?;
        let warning = tokenizer.warning().map(Into::into);
        Ok(Vocabulary { json: tokenizer.to_tokenizer_json(), bos: tokenizer.bos(), eos: tokenizer.eos(), warning })
    }

    /// Every token with which the model ends its turn.
    fn end_ids(&self) -> PyResult<Vec<u32>> {
        Ok(self.tokenizer()?.end_ids().to_vec())
    }

    /// A list of integers from the metadata.
    fn integers(&self, key: &str) -> PyResult<Option<Vec<i64>>> {
        self.0.metadata().optional(key).map_err(refusal)
    }

    fn chat_template(&self) -> PyResult<Option<&str>> {
        ChatTemplate::source(self.0.metadata()).map_err(refusal)
    }
}

impl File {
    fn tokenizer(&self) -> PyResult<Tokenizer> {
        Tokenizer::from_gguf(&self.0).map_err(refusal)
    }
}

#[pyfunction]
pub fn architectures() -> Vec<&'static str> {
    packwise_arch::architectures().collect()
}

/// Which of the files of a folder or a repository is the projector of the file `model`.
#[pyfunction]
pub fn projector_file(files: Vec<String>, model: &str) -> Option<String> {
    packwise_hub::projector_file(&files, model).map(str::to_owned)
}

/// The names of all the shards of the file that this name belongs to; none if it is not a shard's.
#[pyfunction]
pub fn shard_names(name: &str) -> Vec<String> {
    ShardName::parse(name).map_or(Vec::new(), |name| (1..=name.count()).map(|number| name.sibling(number)).collect())
}
