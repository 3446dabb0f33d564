//! An open file, with all its shards.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::header::Header;
use crate::storage::Storage;
use crate::{Error, FormatError, Metadata, PartName, ShardName, Tensor, Value};

pub(crate) const SHARD_INDEX: &str = "split.no";
pub(crate) const SHARD_COUNT: &str = "split.count";
pub(crate) const TOTAL_TENSORS: &str = "split.tensors.count";

/// A GGUF file, memory-mapped and validated. Cloning is cheap.
#[derive(Clone)]
pub struct Gguf(Arc<Contents>);

#[derive(Clone)]
struct Contents {
    version: u32,
    metadata: Metadata,
    tensors: Vec<Tensor>,
    positions: HashMap<String, usize>,
    shards: Vec<Arc<Storage>>,
}

struct Shard {
    storage: Storage,
    header: Header,
    /// This shard's number, counting from 1, and the number of shards.
    numbering: (usize, usize),
}

impl Shard {
    fn read(storage: Storage) -> Result<Self, Error> {
        let parse = || {
            let header = Header::parse(storage.bytes(), storage.bytes().len())?;
            let number = |key| header.metadata.optional::<u16>(key).map(|n| usize::from(n.unwrap_or(0)));
            let numbering = (number(SHARD_INDEX)? + 1, number(SHARD_COUNT)?.max(1));
            Ok((header, numbering))
        };
        let (header, numbering) = parse().map_err(Error::format(&storage.path))?;
        Ok(Self { storage, header, numbering })
    }

    /// Every shard of the file that this one belongs to, in order.
    fn with_siblings(self) -> Result<Vec<Self>, Error> {
        let (number, count) = self.numbering;
        if count == 1 {
            return Ok(vec![self]);
        }
        let given = self.storage.path.clone();
        let name = given.file_name().and_then(|name| ShardName::parse(name.to_str()?));
        let name = name.filter(|name| (name.number(), name.count()) == self.numbering && number <= count);
        let name = name.ok_or_else(|| Error::format(&given)(FormatError::ShardRenamed { number, count }))?;
        let open = |number| {
            let path = given.with_file_name(name.sibling(number));
            if !path.exists() {
                return Err(Error::MissingShard { path, count });
            }
            let shard = Self::read(Storage::map(&path)?)?;
            if shard.numbering != (number, count) {
                return Err(Error::format(&path)(FormatError::WrongShard {
                    expected: (number, count),
                    found: shard.numbering,
                }));
            }
            Ok(shard)
        };
        let mut shards = (1..=count).filter(|&other| other != number).map(open).collect::<Result<Vec<_>, _>>()?;
        shards.insert(number - 1, self);
        Ok(shards)
    }
}

impl Gguf {
    /// Opens a file with mmap. Any shard of a split file opens all of them.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let shard = Shard::read(Storage::map(path)?).map_err(|error| match path.to_str().and_then(PartName::parse) {
            Some(part) => Error::format(path)(FormatError::Part { command: part.join_command() }),
            None => error,
        });
        Self::join(shard?.with_siblings()?)
    }

    /// Checks the header in the first bytes of a file, and returns a file with its metadata and no tensors, or `None`
    /// if the header goes on past them.
    #[doc(hidden)]
    pub fn from_start(bytes: &[u8]) -> Result<Option<Self>, FormatError> {
        let Header { version, metadata, .. } = match Header::parse(bytes, usize::MAX) {
            Err(FormatError::TruncatedHeader { .. }) => return Ok(None),
            header => header?,
        };
        let shards = vec![Arc::new(Storage::own(Vec::new()))];
        Ok(Some(Self(Arc::new(Contents { version, metadata, tensors: Vec::new(), positions: HashMap::new(), shards }))))
    }

    /// Reads a file that is in memory. It cannot be a shard.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self, Error> {
        Self::join(Shard::read(Storage::own(bytes))?.with_siblings()?)
    }

    fn join(mut shards: Vec<Shard>) -> Result<Self, Error> {
        let first = &mut shards[0];
        let (path, version) = (first.storage.path.clone(), first.header.version);
        let metadata = std::mem::take(&mut first.header.metadata);
        let mut file =
            Contents { version, metadata, tensors: Vec::new(), positions: HashMap::new(), shards: Vec::new() };
        if crate::huge_pages::suit(shards.iter().map(|shard| shard.storage.bytes().len() as u64).sum()) {
            shards.iter().for_each(|shard| shard.storage.prefer_huge_pages());
        }
        for shard in shards {
            let storage = Arc::new(shard.storage);
            for (info, offset) in shard.header.tensors {
                if file.positions.insert(info.name().to_owned(), file.tensors.len()).is_some() {
                    let duplicate = FormatError::Duplicate { what: "tensor", name: info.name().to_owned() };
                    return Err(Error::format(&storage.path)(duplicate));
                }
                file.tensors.push(Tensor::view(info, storage.clone(), offset));
            }
            file.shards.push(storage);
        }
        let found = file.tensors.len();
        match file.metadata.optional(TOTAL_TENSORS) {
            Ok(Some(expected)) if file.shards.len() > 1 && expected != found => {
                Err(Error::format(&path)(FormatError::ShardTensors { expected, found }))
            }
            _ => Ok(Self(Arc::new(file))),
        }
    }

    /// The same file with each of `tensors` in place of the one that has its name. Any others are ignored.
    pub fn with_tensors(&self, tensors: impl IntoIterator<Item = Tensor>) -> Self {
        let mut contents = Contents::clone(&self.0);
        for tensor in tensors {
            if let Some(&position) = self.0.positions.get(tensor.name()) {
                contents.tensors[position] = tensor;
            }
        }
        Self(Arc::new(contents))
    }

    /// Keeps the process alive if another program truncates the file. On Unix, reading a lost part of a mapping raises
    /// SIGBUS; after this call it gives zeros. Call [`check_unchanged`](Self::check_unchanged) before you use any
    /// result. This installs a signal handler.
    pub fn watch(&self) {
        self.0.shards.iter().for_each(|shard| shard.watch());
    }

    /// Fails if a [watched](Self::watch) file has been written to or truncated since it was opened. Renaming another
    /// file over it does no harm.
    pub fn check_unchanged(&self) -> Result<(), Error> {
        self.0.shards.iter().try_for_each(|shard| shard.check_unchanged())
    }

    pub fn version(&self) -> u32 {
        self.0.version
    }

    /// The keys and values. In a split file they are those of the first shard.
    pub fn metadata(&self) -> &Metadata {
        &self.0.metadata
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.metadata.get(key)
    }

    /// Every tensor, in the file's order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.0.tensors
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.0.positions.get(name).map(|&position| &self.0.tensors[position])
    }

    /// The path of the first shard.
    pub fn path(&self) -> &Path {
        &self.0.shards[0].path
    }

    /// The path of each shard, in order.
    pub fn paths(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.0.shards.iter().map(|shard| shard.path.as_path())
    }

    /// The size in bytes of all the shards.
    pub fn file_bytes(&self) -> u64 {
        self.0.shards.iter().map(|shard| shard.bytes().len() as u64).sum()
    }
}

impl fmt::Debug for Gguf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gguf({:?}, {} keys, {} tensors)", self.path(), self.metadata().len(), self.tensors().len())
    }
}
