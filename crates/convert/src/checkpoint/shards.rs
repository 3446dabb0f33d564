//! The safetensors files of a checkpoint, memory-mapped.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::Range;
use std::path::Path;

use packwise_gguf::{MappedFile, Tensor, TensorInfo, TensorType};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::read_json;
use crate::{Error, Result};

const INDEX: &str = "model.safetensors.index.json";

/// A tensor in a mapped safetensors file.
#[derive(Clone)]
pub(crate) struct SafeTensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    file: MappedFile,
    range: Range<usize>,
}

impl SafeTensor {
    pub fn bytes(&self) -> &[u8] {
        &self.file.bytes()[self.range.clone()]
    }

    /// The number of values.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The first of the tensor's slices along its outermost axis, if all of them are equal.
    pub fn repeated_slice(&self) -> Option<Self> {
        let (&copies, shape) = self.shape.split_first()?;
        let length = self.range.len().checked_div(copies).filter(|&length| length > 0)?;
        let first = Self { shape: shape.to_vec(), range: self.range.start..self.range.start + length, ..self.clone() };
        self.bytes().chunks(length).all(|slice| slice == first.bytes()).then_some(first)
    }

    pub fn float_kind(&self) -> Result<TensorType> {
        match self.dtype {
            Dtype::F32 => Ok(TensorType::F32),
            Dtype::F16 => Ok(TensorType::F16),
            Dtype::BF16 => Ok(TensorType::BF16),
            other => Err(Error::tensor(
                &self.name,
                format!("is {other}, but a weight must be F32, F16 or BF16, or have scales and a quantization_config"),
            )),
        }
    }

    /// Part `index` of the values, taken as consecutive matrices with these dimensions in GGUF's order.
    pub fn part(&self, index: usize, dims: [usize; 2]) -> Result<Tensor> {
        let info = TensorInfo::new(&self.name, self.float_kind()?, &dims)?;
        let start = self.range.start + index * info.byte_len();
        let inside = start + info.byte_len() <= self.range.end;
        self.file.tensor(info, start).filter(|_| inside).ok_or_else(|| Error::tensor(&self.name, "is too short"))
    }

    /// Takes the tensor's pages out of the resident set.
    pub fn release(&self) {
        let info = TensorInfo::new("", TensorType::I8, &[self.range.len()]).ok();
        info.and_then(|info| self.file.tensor(info, self.range.start)).inspect(Tensor::release);
    }
}

/// Every tensor of the checkpoint in `folder`, by name.
pub(super) fn read(folder: &Path) -> Result<BTreeMap<String, SafeTensor>> {
    read_files(folder, file_names(folder)?)
}

pub(crate) fn read_files(
    folder: &Path,
    names: impl IntoIterator<Item = String>,
) -> Result<BTreeMap<String, SafeTensor>> {
    let mut tensors = BTreeMap::new();
    for name in names {
        let path = folder.join(name);
        let file = MappedFile::open(&path)?;
        let (header_bytes, header) = SafeTensors::read_metadata(file.bytes())
            .map_err(|error| Error::file(&path, explain(&error, file.bytes())))?;
        for (name, about) in header.tensors() {
            let range = 8 + header_bytes + about.data_offsets.0..8 + header_bytes + about.data_offsets.1;
            let stored = SafeTensor {
                name: name.clone(),
                dtype: about.dtype,
                shape: about.shape.clone(),
                file: file.clone(),
                range,
            };
            if let Some(SafeTensor { name, .. }) = tensors.insert(name, stored) {
                return Err(Error::file(
                    &path,
                    format!("another file has {name} too; keep one set of weights in the folder"),
                ));
            }
        }
    }
    Ok(tensors)
}

/// The names of the tensors that the index lists, if there is one.
pub(super) fn indexed_names(folder: &Path) -> Result<Vec<String>> {
    let index = read_json(&folder.join(INDEX))?.unwrap_or_default();
    Ok(index["weight_map"].as_object().into_iter().flat_map(|map| map.keys().cloned()).collect())
}

/// As in transformers, `model.safetensors` comes first and the index second.
fn file_names(folder: &Path) -> Result<BTreeSet<String>> {
    let entries = fs::read_dir(folder).map_err(|error| Error::file(folder, error))?;
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let present: BTreeSet<String> =
        names.filter(|name| name.ends_with(".safetensors") && !name.starts_with('.')).collect();
    if let Some(single) = present.get("model.safetensors") {
        return Ok([single.clone()].into());
    }
    let index = read_json(&folder.join(INDEX))?.unwrap_or_default();
    let listed = index["weight_map"].as_object().into_iter().flatten().filter_map(|(_, file)| file.as_str());
    let listed: BTreeSet<String> = listed.map(str::to_owned).collect();
    // An EXL2 folder often keeps the index of the checkpoint that it was made from.
    if listed.is_disjoint(&present) {
        return Ok(present);
    }
    match listed.difference(&present).next() {
        Some(missing) => Err(Error::file(folder, format!("it lacks {missing}, which {INDEX} lists"))),
        None => Ok(listed),
    }
}

fn explain(error: &SafeTensorError, bytes: &[u8]) -> String {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    match error {
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; run `git lfs pull` to fetch the real file".into()
        }
        HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => {
            "it is truncated, or not the size that its header says; download it again".into()
        }
        _ => format!("it is not a valid safetensors file ({error})"),
    }
}
