//! The bytes behind a shard: an mmap, or an owned buffer.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use memmap2::Mmap;

use crate::Error;
use crate::watch::Watch;

pub(crate) struct Storage {
    pub(crate) path: PathBuf,
    /// The file's status when it was mapped.
    status: Option<Metadata>,
    /// Declared before `bytes`, so that it ends before the mapping does.
    watch: OnceLock<Watch>,
    bytes: Bytes,
}

enum Bytes {
    Mapped(Mmap),
    Owned(Vec<u8>),
}

impl Storage {
    #[allow(unsafe_code)]
    pub(crate) fn map(path: &Path) -> Result<Self, Error> {
        // Checked before opening, because opening a named pipe would wait for a writer.
        if !path.metadata().map_err(Error::io("open", path))?.is_file() {
            return Err(Error::io("map", path)(io::Error::other("it is not a regular file")));
        }
        let file = File::open(path).map_err(Error::io("open", path))?;
        // SAFETY: the mapping is read-only, and is sound while nobody changes the file in place. No program
        // that maps files can enforce that; our own writers replace a file by renaming, which leaves it intact.
        let mapping = unsafe { Mmap::map(&file) }.map_err(Error::io("map", path))?;
        Ok(Self {
            path: path.to_owned(),
            status: file.metadata().ok(),
            watch: OnceLock::new(),
            bytes: Bytes::Mapped(mapping),
        })
    }

    pub(crate) fn own(bytes: Vec<u8>) -> Self {
        Self { path: "(memory)".into(), status: None, watch: OnceLock::new(), bytes: Bytes::Owned(bytes) }
    }

    pub(crate) fn watch(&self) {
        if let Bytes::Mapped(mapping) = &self.bytes {
            self.watch.get_or_init(|| Watch::new(mapping));
        }
    }

    pub(crate) fn check_unchanged(&self) -> Result<(), Error> {
        match self.watch.get().zip(self.status.as_ref()) {
            Some((watch, status)) if watch.has_changed(&self.path, status) => {
                Err(Error::Changed { path: self.path.clone() })
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        match &self.bytes {
            Bytes::Mapped(mapping) => mapping,
            Bytes::Owned(bytes) => bytes,
        }
    }

    /// Asks that whatever is not cached yet be read into huge pages.
    pub(crate) fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        if let Bytes::Mapped(mapping) = &self.bytes {
            // This is only advice, and its failure is harmless.
            let _ = mapping.advise(memmap2::Advice::HugePage);
        }
    }

    /// Takes a range's pages out of this process's resident set. They come back if they are read again.
    #[allow(unsafe_code, unused_variables)]
    pub(crate) fn release(&self, range: Range<usize>) {
        #[cfg(unix)]
        if let Bytes::Mapped(mapping) = &self.bytes {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the mapping is shared, read-only and backed by a file, so a dropped page is read back with
            // the same contents. This is only advice, and its failure is harmless.
            let _ = unsafe { mapping.unchecked_advise_range(advice, range.start, range.len()) };
        }
    }
}
