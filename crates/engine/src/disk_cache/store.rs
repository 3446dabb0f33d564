//! A folder of checksummed entries within a size, from which the least recently used are deleted.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use blake3::Hasher;

/// Only files with this suffix are counted and deleted. Temporary files have it too, so that those which a killed
/// process leaves are deleted in their turn.
const SUFFIX: &str = ".packwise-kv";
const CHECKSUM_BYTES: usize = blake3::OUT_LEN;

#[derive(Clone, Copy)]
struct Entry {
    bytes: u64,
    /// Kept as the file's modification time.
    used_at: SystemTime,
}

pub(super) struct Store {
    folder: PathBuf,
    capacity: u64,
    bytes: u64,
    entries: HashMap<String, Entry>,
    by_use: BTreeSet<(SystemTime, String)>,
}

impl Store {
    pub fn open(folder: &Path, capacity: u64) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        // Finds out now whether the folder can be written.
        tempfile::tempfile_in(folder)?;
        let mut store =
            Self { folder: folder.to_owned(), capacity, bytes: 0, entries: HashMap::new(), by_use: BTreeSet::new() };
        for file in fs::read_dir(folder)?.flatten() {
            if let Some(name) = file.file_name().to_string_lossy().strip_suffix(SUFFIX)
                && let Ok(status) = file.metadata()
                && status.is_file()
            {
                store.insert(name, Entry { bytes: status.len(), used_at: status.modified()? });
            }
        }
        store.make_room(0);
        Ok(store)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// The size of the file for an entry.
    pub fn file_bytes(contents: usize) -> u64 {
        (contents + CHECKSUM_BYTES) as u64
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// Fills `contents`. An entry that cannot be read, or that fails its checksum, is deleted.
    pub fn read(&mut self, name: &str, contents: &mut [u8]) -> io::Result<()> {
        let mut read = || {
            let (mut file, mut stored) = (File::open(self.path(name))?, [0; CHECKSUM_BYTES]);
            file.read_exact(&mut stored)?;
            file.read_exact(contents)?;
            if checksum(name, contents) == stored { Ok(()) } else { Err(io::Error::other("its checksum is wrong")) }
        };
        read().inspect_err(|_| self.delete(name))
    }

    /// There is no fsync: after a power failure, the checksum tells.
    pub fn write(&mut self, name: &str, contents: &[u8]) -> io::Result<()> {
        let bytes = Self::file_bytes(contents.len());
        self.make_room(bytes);
        let mut file = tempfile::Builder::new().suffix(SUFFIX).tempfile_in(&self.folder)?;
        file.write_all(checksum(name, contents).as_bytes())?;
        file.write_all(contents)?;
        file.persist(self.path(name))?;
        self.insert(name, Entry { bytes, used_at: self.next_time() });
        Ok(())
    }

    /// Marks an entry as the most recently used, if there is one of this name.
    pub fn touch(&mut self, name: &str) {
        let Some(&entry) = self.entries.get(name) else { return };
        let used_at = self.next_time();
        match File::options().write(true).open(self.path(name)).and_then(|file| file.set_modified(used_at)) {
            Ok(()) => self.insert(name, Entry { used_at, ..entry }),
            Err(_) => self.delete(name),
        }
    }

    /// Now, or later than every entry if the clock is coarse or has been set back.
    fn next_time(&self) -> SystemTime {
        let now = SystemTime::now();
        self.by_use.last().map_or(now, |(latest, _)| now.max(*latest + Duration::from_micros(1)))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}{SUFFIX}"))
    }

    fn make_room(&mut self, bytes: u64) {
        while self.bytes + bytes > self.capacity
            && let Some((_, oldest)) = self.by_use.first().cloned()
        {
            self.delete(&oldest);
        }
    }

    fn insert(&mut self, name: &str, entry: Entry) {
        self.forget(name);
        self.bytes += entry.bytes;
        self.by_use.insert((entry.used_at, name.to_owned()));
        self.entries.insert(name.to_owned(), entry);
    }

    fn delete(&mut self, name: &str) {
        let _ = fs::remove_file(self.path(name));
        self.forget(name);
    }

    fn forget(&mut self, name: &str) {
        if let Some((name, entry)) = self.entries.remove_entry(name) {
            self.bytes -= entry.bytes;
            self.by_use.remove(&(entry.used_at, name));
        }
    }
}

/// It covers the name, so that one entry's file cannot pass for another's.
fn checksum(name: &str, contents: &[u8]) -> blake3::Hash {
    Hasher::new().update(name.as_bytes()).update(contents).finalize()
}
