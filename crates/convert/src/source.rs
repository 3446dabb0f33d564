//! A model under its GGUF names, read a matrix at a time.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use packwise_arch::{Description, Link, Role, is_projector};
use packwise_gguf::{Gguf, Metadata, Tensor, TensorInfo, TensorType};

use crate::{Result, checkpoint};

/// What a conversion reads. Opening one maps its files and checks their names and shapes, but reads no weights.
pub struct Source {
    pub(crate) metadata: Metadata,
    pub(crate) description: Description,
    pub(crate) weights: Vec<Weight>,
    pub(crate) files: Vec<PathBuf>,
    pub(crate) quantization: Option<String>,
    pub(crate) gguf: Option<Gguf>,
}

type ReadMatrix = dyn Fn(usize) -> Result<Tensor> + Send + Sync;

/// One tensor of a source, seen as a stack of matrices.
pub struct Weight {
    /// The type is the smallest that holds the values exactly.
    pub(crate) info: TensorInfo,
    /// `None` for a tensor that the text model does not use, which is passed on as it is.
    pub(crate) role: Option<Role>,
    pub(crate) read: Box<ReadMatrix>,
    /// The number of parts that its rows come in, if they are not its matrices, as for a table too large to read at once.
    pub(crate) shards: Option<usize>,
}

impl Source {
    /// The file may be a language model or a projector.
    pub fn from_gguf(file: &Gguf) -> Result<Self> {
        let description =
            if is_projector(file) { Description::projector(file, None)? } else { Description::from_gguf(file)? };
        // An MTP block that cannot be described is passed on as it is.
        let mtp = Description::mtp(file).unwrap_or(None);
        let links = mtp.iter().chain([&description]).flat_map(Description::links);
        let roles: HashMap<&str, Role> = links.map(|link| (&*link.tensor, link.role)).collect();
        let weight = |tensor: &Tensor| Weight::stored(tensor.clone(), roles.get(tensor.name()).copied());
        let weights: Vec<Weight> = file.tensors().iter().map(weight).collect();
        let is_quantized = |kind: TensorType| kind.block_values() > 1 || kind == TensorType::F8_E4M3;
        let packed = weights.iter().map(Weight::info).filter(|info| is_quantized(info.kind()));
        let quantization = packed.min_by_key(|info| 256 / info.kind().block_values() * info.kind().block_bytes());
        Ok(Self {
            metadata: file.metadata().clone(),
            quantization: quantization.map(|info| info.kind().to_string()),
            files: file.paths().map(Path::to_owned).collect(),
            gguf: Some(file.clone()),
            description,
            weights,
        })
    }

    /// Opens a folder with `config.json`, a tokenizer and safetensors weights, which may be quantized.
    pub fn from_checkpoint(folder: &Path, name: &str) -> Result<Self> {
        checkpoint::open(folder, name)
    }

    /// The vision tower of such a checkpoint, for a projector file (mmproj).
    pub fn projector_from_checkpoint(folder: &Path, name: &str) -> Result<Self> {
        checkpoint::projector::open(folder, name)
    }

    pub fn weights(&self) -> &[Weight] {
        &self.weights
    }

    /// Whether a weight belongs to the MTP block, and so affects only the speed of speculative decoding.
    pub fn is_mtp(&self, weight: &Weight) -> bool {
        let layers = self.description.blueprint().layers.len();
        weight.role.is_some() && weight.info.name().starts_with(&format!("blk.{layers}."))
    }

    /// The files that it is read from.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// The source itself, if it is a GGUF file.
    pub fn gguf(&self) -> Option<&Gguf> {
        self.gguf.as_ref()
    }

    /// How the source is quantized already, if it is: the name of its coarsest type, or of its format.
    pub fn quantization(&self) -> Option<&str> {
        self.quantization.as_deref()
    }
}

impl Weight {
    pub(crate) fn stored(tensor: Tensor, role: Option<Role>) -> Self {
        let (info, rows) = (tensor.info().clone(), matrix_rows(&tensor));
        let read = move |index| Ok(tensor.slice_rows(index * rows..(index + 1) * rows));
        Self { info, role, read: Box::new(read), shards: None }
    }

    /// The same values as a tensor of the link's stored shape, which may have more axes than its one matrix.
    pub(crate) fn stored_as(self, link: &Link) -> Result<Self> {
        let Some(shape) = &link.storage.stored_shape else { return Ok(self) };
        let dims: Vec<usize> = shape.iter().rev().copied().collect();
        Ok(Self { info: TensorInfo::new(self.info.name(), self.info.kind(), &dims)?, shards: Some(1), ..self })
    }

    /// The name, the shape, and the type that the source has it in.
    pub fn info(&self) -> &TensorInfo {
        &self.info
    }

    /// The type that it has in every mix, or `None` for a matrix whose type the mix chooses.
    pub fn fixed_kind(&self) -> Option<TensorType> {
        match self.role {
            Some(Role::Matrix | Role::Table) => None,
            Some(Role::Indices) => Some(TensorType::I32),
            Some(_) => Some(TensorType::F32),
            None => Some(self.info.kind()),
        }
    }

    /// The number of matrices: one, or one for each expert or shard.
    pub(crate) fn matrices(&self) -> usize {
        self.shards.unwrap_or(self.info.dims().iter().skip(2).product())
    }

    /// One matrix, in any type that can be dequantized. It is a view of the file wherever no transform applies.
    pub(crate) fn matrix(&self, index: usize) -> Result<Tensor> {
        (self.read)(index)
    }
}

pub(crate) fn matrix_rows(info: &TensorInfo) -> usize {
    info.dims().get(1).copied().unwrap_or(1)
}
