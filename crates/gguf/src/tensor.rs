//! A tensor's description, and a view of its bytes.

use std::fmt;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use crate::cursor::check_limit;
use crate::storage::Storage;
use crate::{FormatError, TensorType, limits};

/// A tensor's name, type and shape. Its rows fill whole blocks, and none of its sizes overflows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    name: String,
    kind: TensorType,
    dims: Vec<usize>,
}

impl TensorInfo {
    /// `dims` are in GGUF's order: the length of a row comes first, the reverse of PyTorch's.
    pub fn new(name: impl Into<String>, kind: TensorType, dims: &[usize]) -> Result<Self, FormatError> {
        let info = Self { name: name.into(), kind, dims: dims.to_vec() };
        check_limit("the length of a name", info.name.len() as u64, limits::NAME_BYTES)?;
        check_limit("a tensor's count of dimensions", dims.len() as u64, limits::DIMENSIONS)?;
        if !info.row_len().is_multiple_of(kind.block_values()) {
            return Err(FormatError::RaggedRow { row: info.row_len(), tensor: info.name, kind });
        }
        // An empty dimension counts as 1, so that any product of the others is safe as well.
        let values = dims.iter().try_fold(1_usize, |product, &dim| product.checked_mul(dim.max(1)));
        match values.and_then(|values| (values / kind.block_values()).checked_mul(kind.block_bytes())) {
            Some(_) => Ok(info),
            None => Err(FormatError::Overflow(info.name)),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn kind(&self) -> TensorType {
        self.kind
    }

    /// The shape in GGUF's order: the length of a row comes first, the reverse of PyTorch's.
    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// The number of values in a row.
    pub fn row_len(&self) -> usize {
        self.dims.first().copied().unwrap_or(1)
    }

    /// The number of rows, over all the outer dimensions.
    pub fn rows(&self) -> usize {
        self.dims.iter().skip(1).product()
    }

    /// The number of values.
    pub fn values(&self) -> usize {
        self.dims.iter().product()
    }

    /// The size of a row in bytes.
    pub fn row_bytes(&self) -> usize {
        self.row_len() / self.kind.block_values() * self.kind.block_bytes()
    }

    /// The size of the data in bytes.
    pub fn byte_len(&self) -> usize {
        self.rows() * self.row_bytes()
    }
}

/// A tensor with its data. Cloning is cheap, and each clone keeps the file mapped.
#[derive(Clone)]
pub struct Tensor(Arc<View>);

struct View {
    info: TensorInfo,
    storage: Arc<Storage>,
    offset: usize,
    end: usize,
}

impl Tensor {
    /// The caller has checked that the tensor lies inside `storage`.
    pub(crate) fn view(info: TensorInfo, storage: Arc<Storage>, offset: usize) -> Self {
        Self(Arc::new(View { end: offset + info.byte_len(), info, storage, offset }))
    }

    /// A tensor that lives in memory and not in a file.
    pub fn from_bytes(info: TensorInfo, data: Vec<u8>) -> Result<Self, FormatError> {
        if data.len() != info.byte_len() {
            return Err(FormatError::DataLength { expected: info.byte_len() as u64, given: data.len() as u64 });
        }
        Ok(Self::view(info, Arc::new(Storage::own(data)), 0))
    }

    pub fn info(&self) -> &TensorInfo {
        &self.0.info
    }

    /// The raw bytes, borrowed from the mapping. They are aligned only as well as the file is, usually to 32 bytes.
    #[inline]
    pub fn data(&self) -> &[u8] {
        &self.0.storage.bytes()[self.0.offset..self.0.end]
    }

    /// The shard that holds the data.
    pub fn path(&self) -> &Path {
        &self.0.storage.path
    }

    /// Where the data begins, in bytes from the start of its shard.
    pub fn offset(&self) -> usize {
        self.0.offset
    }

    /// Some of the rows, as a matrix that shares this tensor's data. Panics if they are out of range.
    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows(), "{self:?} has no rows {rows:?}");
        let info = TensorInfo { dims: vec![self.row_len(), rows.len()], ..self.info().clone() };
        Self::view(info, self.0.storage.clone(), self.0.offset + rows.start * self.row_bytes())
    }

    /// Advises the system that the data will not be needed soon (`MADV_DONTNEED`), so that a pass over a large file
    /// keeps little of it resident.
    pub fn release(&self) {
        self.0.storage.release(self.0.offset..self.0.end);
    }
}

impl Deref for Tensor {
    type Target = TensorInfo;

    fn deref(&self) -> &TensorInfo {
        self.info()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?}, {}, {:?})", self.name(), self.kind(), self.dims())
    }
}
