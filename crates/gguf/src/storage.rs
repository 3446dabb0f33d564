//! The bytes behind a shard: an mmap, or an owned buffer.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use crate::Error;

pub(crate) struct Storage {
    pub(crate) path: PathBuf,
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
        Ok(Self { path: path.to_owned(), bytes: Bytes::Mapped(mapping) })
    }

    pub(crate) fn own(bytes: Vec<u8>) -> Self {
        Self { path: "(memory)".into(), bytes: Bytes::Owned(bytes) }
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
