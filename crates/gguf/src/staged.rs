//! Atomic file creation: the file appears under its name only when it is complete.
//!
//! On Linux it has no name until then (`O_TMPFILE`), so even a killed process leaves nothing behind. Elsewhere, and on
//! file systems that cannot do that, it is a hidden file that is removed on drop.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempPath};

use crate::{Error, huge_pages};

/// A file being written. Dropping it without [`Self::commit`] leaves the target as it was.
#[derive(Debug)]
pub struct StagedFile {
    file: File,
    /// Buffered bytes that do not fill a huge page yet.
    pending: Vec<u8>,
    temporary: Option<TempPath>,
    target: PathBuf,
}

impl StagedFile {
    pub fn create(target: impl AsRef<Path>) -> Result<Self, Error> {
        let target = target.as_ref();
        Self::try_create(target).map_err(Error::io("write", target))
    }

    fn try_create(target: &Path) -> io::Result<Self> {
        // Renaming would replace a device or a pipe, and would fail on a folder only after all the work.
        if target.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(io::Error::other("it exists and is not a regular file"));
        }
        let (file, temporary) = match tmpfile::create(folder(target)) {
            Some(file) => (file, None),
            None => {
                let (file, path) =
                    hidden_name_builder().make_in(folder(target), |path| File::create_new(path))?.into_parts();
                (file, Some(path))
            }
        };
        Ok(Self { file, pending: Vec::new(), temporary, target: target.to_owned() })
    }

    pub(crate) fn target(&self) -> &Path {
        &self.target
    }

    /// Flushes the file to disk, and puts it in the target's place.
    pub fn commit(self) -> Result<(), Error> {
        self.seal()?.publish()
    }

    /// Commits all the files, or on failure leaves every target as it was.
    pub(crate) fn commit_all(files: Vec<Self>) -> Result<(), Error> {
        // Whatever needs space on the disk happens here, before any target is touched.
        let mut sealed = files.into_iter().map(Self::seal).collect::<Result<Vec<_>, _>>()?;
        if sealed.len() == 1 {
            return sealed.remove(0).publish();
        }
        let (mut old, mut new) = (Vec::new(), Vec::new());
        let replace = || {
            // All the old files go first, so that not even a killed process leaves old and new shards side by side.
            for file in &sealed {
                old.extend(Sealed::set_aside(&file.target)?);
            }
            for file in sealed {
                let target = file.target.clone();
                file.publish()?;
                new.push(target);
            }
            Ok(())
        };
        let outcome = replace();
        if outcome.is_err() {
            for target in new {
                let _ = fs::remove_file(target);
            }
            for mut file in old {
                // If it cannot go back, it stays under its hidden name.
                file.temporary.disable_cleanup(true);
                let _ = file.publish();
            }
        }
        outcome
    }

    fn seal(self) -> Result<Sealed, Error> {
        let Self { mut file, pending, temporary, target } = self;
        let finish = || {
            file.write_all(&pending)?;
            file.sync_all()?;
            temporary.map_or_else(|| hidden_name(&target, |path| tmpfile::link(&file, path)), Ok)
        };
        let temporary = finish().map_err(Error::io("write", &target))?;
        Ok(Sealed { temporary, target })
    }
}

/// A complete file under a hidden name, which is removed on drop.
struct Sealed {
    temporary: TempPath,
    target: PathBuf,
}

impl Sealed {
    /// Moves the file at `target`, if there is one, to a hidden name.
    fn set_aside(target: &Path) -> Result<Option<Self>, Error> {
        if !target.symlink_metadata().is_ok_and(|existing| !existing.is_dir()) {
            return Ok(None);
        }
        let temporary = hidden_name(target, |path| fs::rename(target, path)).map_err(Error::io("replace", target))?;
        Ok(Some(Self { temporary, target: target.to_owned() }))
    }

    fn publish(self) -> Result<(), Error> {
        self.temporary.persist(&self.target).map_err(|failure| Error::io("write", &self.target)(failure.error))
    }
}

impl Write for StagedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.pending.len() == huge_pages::BYTES {
            self.flush()?;
        }
        if self.pending.is_empty() && bytes.len() >= huge_pages::BYTES {
            return self.file.write(&bytes[..bytes.len() / huge_pages::BYTES * huge_pages::BYTES]);
        }
        self.pending.write(&bytes[..bytes.len().min(huge_pages::BYTES - self.pending.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.write_all(&self.pending)?;
        self.pending.clear();
        Ok(())
    }
}

fn folder(target: &Path) -> &Path {
    target.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A new hidden name beside `target`, under which `make` has put a file.
fn hidden_name(target: &Path, make: impl FnMut(&Path) -> io::Result<()>) -> io::Result<TempPath> {
    Ok(hidden_name_builder().make_in(folder(target), make)?.into_temp_path())
}

fn hidden_name_builder() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(".packwise-").suffix(".partial");
    builder
}

#[cfg(target_os = "linux")]
mod tmpfile {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    use super::{File, Path, io};

    fn proc_path(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }

    pub(super) fn create(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666)).ok()?);
        Path::new(&proc_path(&file)).exists().then_some(file)
    }

    pub(super) fn link(file: &File, path: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, proc_path(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod tmpfile {
    use super::{File, Path, io};

    pub(super) fn create(_folder: &Path) -> Option<File> {
        None
    }

    pub(super) fn link(_file: &File, _path: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
