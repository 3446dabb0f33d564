//! Locks between processes, which `huggingface_hub` takes and honours too.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{process, thread};

use crate::cache::make_parent;
use crate::{Error, Result};

const POLL: Duration = Duration::from_millis(100);

/// Held until it is dropped.
#[derive(Debug)]
pub struct Lock {
    _file: File,
    /// Where the file system has no locks, a file whose existence is the lock.
    marker: Option<PathBuf>,
}

impl Lock {
    /// Waits for the lock. `activity` says what its holder is doing.
    pub(crate) fn take(path: &Path, activity: &str) -> Result<Self> {
        make_parent(path)?;
        // Windows cannot lock a file that is open only for appending.
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let file = file.map_err(Error::io("create", path))?;
        // Users who share a cache through a group must be able to open each other's locks.
        #[cfg(unix)]
        let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o664));
        let failure = |cause| Error::Lock { path: path.to_owned(), cause };
        let mut marker = None;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                tracing::info!("waiting for another process that is {activity}");
                file.lock().map_err(failure)?;
            }
            Err(TryLockError::Error(cause)) if cause.kind() == ErrorKind::Unsupported => {
                marker = Some(create_marker(path.with_added_extension("soft"), activity)?);
            }
            Err(TryLockError::Error(cause)) => return Err(failure(cause)),
        }
        Ok(Self { _file: file, marker })
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(marker) = &self.marker {
            let _ = fs::remove_file(marker);
        }
    }
}

/// Takes the lock as filelock's `SoftFileLock` does. Unlike a real lock, it outlives a process that is killed.
fn create_marker(path: PathBuf, activity: &str) -> Result<PathBuf> {
    let mut has_waited = false;
    loop {
        match File::create_new(&path) {
            Ok(mut file) => {
                // filelock removes a marker that does not hold a process id and a host's name.
                let _ = file.write_all(format!("{}\npackwise\n", process::id()).as_bytes());
                return Ok(path);
            }
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                if !has_waited {
                    tracing::info!(
                        "waiting for another process that is {activity}; if there is none, delete {}",
                        path.display()
                    );
                }
                has_waited = true;
                thread::sleep(POLL);
            }
            Err(cause) => return Err(Error::Lock { path, cause }),
        }
    }
}
