//! What was typed in earlier chats: a file that only the user can read, with one JSON string to a line.

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use tempfile::NamedTempFile;

use crate::terminal::printable;

pub(super) const MAX_ENTRIES: usize = 1000;
const MAX_ENTRY_BYTES: usize = 16 << 10;

pub(super) struct History {
    path: Option<PathBuf>,
    pub is_on: bool,
}

impl History {
    pub fn new(is_on: bool) -> Self {
        let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
        let state = state.or_else(|| Some(env::home_dir()?.join(".local/state")));
        Self { path: state.map(|folder| folder.join("packwise/history")), is_on }
    }

    /// The oldest first.
    pub fn entries(&self) -> Vec<String> {
        let lines =
            self.path.as_deref().filter(|_| self.is_on).and_then(|path| read_lines(path).ok()).unwrap_or_default();
        lines
            .iter()
            .filter_map(|line| serde_json::from_str::<String>(line).ok())
            .map(|entry| printable(&entry))
            .collect()
    }

    /// After a failure it warns, and turns itself off.
    pub fn add(&mut self, entry: &str) {
        if let Some(path) = self.path.as_deref().filter(|_| self.is_on && entry.len() <= MAX_ENTRY_BYTES)
            && let Err(cause) = append(path, entry)
        {
            tracing::warn!("cannot keep the input history in {}: {cause}; --no-history turns it off", path.display());
            self.is_on = false;
        }
    }
}

fn read_lines(path: &Path) -> io::Result<Vec<String>> {
    match fs::read(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        bytes => Ok(String::from_utf8_lossy(&bytes?).lines().map(str::to_owned).collect()),
    }
}

/// Reads the file again, since another chat may have added to it.
fn append(path: &Path, entry: &str) -> io::Result<()> {
    let mut lines = read_lines(path)?;
    lines.push(serde_json::to_string(entry)?);
    lines.dedup();
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    // A temporary file is made with the mode 0600.
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all((lines[lines.len().saturating_sub(MAX_ENTRIES)..].join("\n") + "\n").as_bytes())?;
    file.persist(path)?;
    Ok(())
}
