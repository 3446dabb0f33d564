//! Streams a version 3 file. The tensors are declared first, so their data never has to be held.

use std::collections::{HashSet, VecDeque};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use crate::cursor::check_limit;
use crate::file::{SHARD_COUNT, SHARD_INDEX, TOTAL_TENSORS};
use crate::header::{MAGIC, alignment};
use crate::value::{ARRAY_ID, BOOL_ID, STRING_ID, with_numbers};
use crate::{Array, Error, FormatError, Metadata, ShardName, StagedFile, TensorInfo, Value};

/// A file being written. Nothing appears on disk until [`Self::finish`].
///
/// ```
/// # use packwise_gguf::*;
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("ones.gguf");
/// let ones = TensorInfo::new("ones", TensorType::I8, &[4])?;
/// let mut writer = Writer::create(&path, &Metadata::new(), &[ones])?;
/// writer.write(&[1; 4])?;
/// writer.finish()?;
/// assert_eq!(Gguf::open(&path)?.tensors()[0].data(), [1; 4]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Writer {
    shards: Vec<StagedFile>,
    pending: VecDeque<Pending>,
    declared: u64,
    given: u64,
}

/// What is still to be written of one tensor.
#[derive(Debug)]
struct Pending {
    shard: usize,
    bytes: usize,
    padding: usize,
}

impl Writer {
    /// Begins a single file.
    pub fn create(path: impl AsRef<Path>, metadata: &Metadata, tensors: &[TensorInfo]) -> Result<Self, Error> {
        Self::create_split(path, metadata, tensors, u64::MAX)
    }

    /// Begins a file whose shards each hold at most `shard_bytes` of tensor data, or else one tensor.
    ///
    /// If more than one is needed, `model.gguf` becomes `model-00001-of-00003.gguf` and so on.
    pub fn create_split(
        path: impl AsRef<Path>,
        metadata: &Metadata,
        tensors: &[TensorInfo],
        shard_bytes: u64,
    ) -> Result<Self, Error> {
        let path = path.as_ref();
        let groups = partition(tensors, shard_bytes);
        let alignment = check(metadata, tensors, groups.len()).map_err(Error::format(path))?;
        let declared = tensors.iter().map(|info| info.byte_len() as u64).sum();
        let mut writer = Self { shards: Vec::new(), pending: VecDeque::new(), declared, given: 0 };
        for (shard, group) in groups.iter().enumerate() {
            let header = shard_header(metadata, &groups, shard, alignment);
            let mut file = StagedFile::create(shard_path(path, shard, groups.len()))?;
            append(&mut file, &header, padding(header.len(), alignment))?;
            writer.shards.push(file);
            let sizes = group.iter().map(TensorInfo::byte_len).filter(|&bytes| bytes > 0);
            writer.pending.extend(sizes.map(|bytes| Pending { shard, bytes, padding: padding(bytes, alignment) }));
        }
        Ok(writer)
    }

    /// The size of what [`Self::create_split`] would write, over all the shards.
    pub fn file_bytes(metadata: &Metadata, tensors: &[TensorInfo], shard_bytes: u64) -> Result<u64, FormatError> {
        let groups = partition(tensors, shard_bytes);
        let alignment = check(metadata, tensors, groups.len())?;
        let headers = (0..groups.len()).map(|shard| shard_header(metadata, &groups, shard, alignment).len());
        let parts = headers.chain(tensors.iter().map(TensorInfo::byte_len));
        Ok(parts.map(|bytes| bytes.next_multiple_of(alignment) as u64).sum())
    }

    /// The paths that [`Self::finish`] will create or replace.
    pub fn paths(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.shards.iter().map(StagedFile::target)
    }

    /// Appends tensor data, in the order declared and in pieces of any size. Padding is added as needed.
    pub fn write(&mut self, mut data: &[u8]) -> Result<(), Error> {
        self.given += data.len() as u64;
        while !data.is_empty() {
            let Some(tensor) = self.pending.front_mut() else { return Err(self.wrong_length()) };
            let piece;
            (piece, data) = data.split_at(data.len().min(tensor.bytes));
            tensor.bytes -= piece.len();
            let complete = tensor.bytes == 0;
            append(&mut self.shards[tensor.shard], piece, if complete { tensor.padding } else { 0 })?;
            if complete {
                self.pending.pop_front();
            }
        }
        Ok(())
    }

    /// Puts all the shards in place, or on failure none, and returns the path of each.
    pub fn finish(self) -> Result<Vec<PathBuf>, Error> {
        if self.given != self.declared {
            return Err(self.wrong_length());
        }
        let paths = self.paths().map(Path::to_owned).collect();
        StagedFile::commit_all(self.shards)?;
        Ok(paths)
    }

    fn wrong_length(&self) -> Error {
        Error::format(self.shards[0].target())(FormatError::DataLength { expected: self.declared, given: self.given })
    }
}

/// Refuses what the reader would refuse, and returns the alignment.
fn check(metadata: &Metadata, tensors: &[TensorInfo], shards: usize) -> Result<usize, FormatError> {
    check_limit("the count of shards", shards as u64, u16::MAX.into())?;
    let mut names = HashSet::new();
    match tensors.iter().find(|info| !names.insert(info.name())) {
        Some(info) => Err(FormatError::Duplicate { what: "tensor", name: info.name().to_owned() }),
        None => alignment(metadata),
    }
}

fn partition(tensors: &[TensorInfo], shard_bytes: u64) -> Vec<&[TensorInfo]> {
    let (mut groups, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (index, info) in tensors.iter().enumerate() {
        if index > start && bytes + info.byte_len() as u64 > shard_bytes {
            groups.push(&tensors[start..index]);
            (start, bytes) = (index, 0);
        }
        bytes += info.byte_len() as u64;
    }
    groups.push(&tensors[start..]);
    groups
}

fn shard_path(path: &Path, index: usize, count: usize) -> PathBuf {
    if count == 1 {
        return path.to_owned();
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.with_file_name(ShardName::first(name.strip_suffix(".gguf").unwrap_or(&name), count).sibling(index + 1))
}

fn padding(bytes: usize, alignment: usize) -> usize {
    bytes.next_multiple_of(alignment) - bytes
}

fn append(file: &mut StagedFile, bytes: &[u8], zeros: usize) -> Result<(), Error> {
    let written = file.write_all(bytes).and_then(|()| io::copy(&mut io::repeat(0).take(zeros as u64), file));
    written.map(drop).map_err(Error::io("write", file.target()))
}

fn shard_header(metadata: &Metadata, groups: &[&[TensorInfo]], shard: usize, alignment: usize) -> Vec<u8> {
    let mut placement = Metadata::new();
    if groups.len() > 1 {
        placement.set(SHARD_INDEX, shard as u16);
        placement.set(SHARD_COUNT, groups.len() as u16);
        placement.set(TOTAL_TENSORS, groups.iter().map(|group| group.len()).sum::<usize>() as i32);
    }
    // The first shard has the model's keys. Every shard needs the alignment, and the keys of an earlier split are
    // dropped.
    let inherited = metadata.iter().filter(|&(key, _)| match key {
        SHARD_INDEX | SHARD_COUNT | TOTAL_TENSORS => false,
        _ => shard == 0 || key == "general.alignment",
    });
    encode_header(&inherited.chain(placement.iter()).collect::<Vec<_>>(), groups[shard], alignment)
}

fn encode_header(entries: &[(&str, &Value)], tensors: &[TensorInfo], alignment: usize) -> Vec<u8> {
    let mut out = Encoder(MAGIC.to_vec());
    out.u32(3);
    out.size(tensors.len());
    out.size(entries.len());
    for (key, value) in entries {
        out.string(key.as_bytes());
        out.value(value);
    }
    let mut offset = 0;
    for info in tensors {
        out.string(info.name().as_bytes());
        out.u32(info.dims().len() as u32);
        info.dims().iter().for_each(|&dim| out.size(dim));
        out.u32(info.kind().id());
        out.size(offset);
        offset += info.byte_len().next_multiple_of(alignment);
    }
    out.0
}

struct Encoder(Vec<u8>);

impl Encoder {
    fn u32(&mut self, number: u32) -> &mut Self {
        self.0.extend(number.to_le_bytes());
        self
    }

    fn size(&mut self, size: usize) {
        self.0.extend((size as u64).to_le_bytes());
    }

    fn string(&mut self, bytes: &[u8]) {
        self.size(bytes.len());
        self.0.extend(bytes);
    }

    fn begin_array(&mut self, item_type: u32, count: usize) -> &mut Vec<u8> {
        self.u32(item_type).size(count);
        &mut self.0
    }
}

macro_rules! value_writers {
    ($($variant:ident $number:ident $id:literal),*) => {
        impl Encoder {
            fn value(&mut self, value: &Value) {
                match value {
                    $(Value::$variant(number) => self.u32($id).0.extend(number.to_le_bytes()),)*
                    Value::Bool(flag) => self.u32(BOOL_ID).0.push(u8::from(*flag)),
                    Value::String(text) => self.u32(STRING_ID).string(text.as_bytes()),
                    Value::Array(array) => self.u32(ARRAY_ID).array(array),
                }
            }

            fn array(&mut self, array: &Array) {
                let count = array.len();
                match array {
                    $(Array::$variant(items) => {
                        self.begin_array($id, count).extend(items.iter().flat_map(|item| item.to_le_bytes()));
                    })*
                    Array::Bool(items) => self.begin_array(BOOL_ID, count).extend(items.iter().copied().map(u8::from)),
                    Array::String(items) => {
                        self.begin_array(STRING_ID, count);
                        (0..count).filter_map(|index| items.bytes(index)).for_each(|item| self.string(item));
                    }
                    Array::Array(items) => {
                        self.begin_array(ARRAY_ID, count);
                        items.iter().for_each(|item| self.array(item));
                    }
                }
            }
        }
    };
}

with_numbers!(value_writers);
