//! Memory-maps files of other formats, such as safetensors, so that all use of mmap is in this crate.

use std::path::Path;
use std::sync::Arc;

use crate::storage::Storage;
use crate::{Error, Tensor, TensorInfo};

/// Any file, mapped read-only. Cloning is cheap.
#[derive(Clone)]
pub struct MappedFile(Arc<Storage>);

impl MappedFile {
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Self(Arc::new(Storage::map(path.as_ref())?)))
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// The tensor whose data begins at `offset`, or `None` if the file ends before it does.
    pub fn tensor(&self, info: TensorInfo, offset: usize) -> Option<Tensor> {
        (offset.checked_add(info.byte_len())? <= self.bytes().len()).then(|| Tensor::view(info, self.0.clone(), offset))
    }
}
