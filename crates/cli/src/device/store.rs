//! Remembers verdicts in the cache. One that is missing or cannot be read only costs another trial.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use packwise_gguf::StagedFile;
use packwise_hub::Hub;

use super::Verdict;

/// A driver that hangs cannot say which it is, and so cannot be remembered until it changes.
const HANG_MEMORY: Duration = Duration::from_secs(24 * 60 * 60);
const HANG_FILE: &str = "hung";

fn path(name: &str) -> anyhow::Result<PathBuf> {
    Ok(Hub::from_env().gpu_trials_folder()?.join(name))
}

fn file_name(key: &str) -> String {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    format!("{:016x}.json", hasher.finish())
}

fn write(name: &str, contents: &[u8]) -> anyhow::Result<()> {
    let path = path(name)?;
    fs::create_dir_all(path.with_file_name(""))?;
    let mut file = StagedFile::create(path)?;
    file.write_all(contents)?;
    Ok(file.commit()?)
}

pub(super) fn load(key: &str) -> Option<Verdict> {
    serde_json::from_slice(&fs::read(path(&file_name(key)).ok()?).ok()?).ok()
}

pub(super) fn save(key: &str, verdict: &Verdict) -> anyhow::Result<()> {
    write(&file_name(key), &serde_json::to_vec_pretty(verdict)?)
}

/// Whether a driver has lately hung while it listed its adapters.
pub(super) fn has_hung_lately() -> bool {
    let age = || fs::metadata(path(HANG_FILE).ok()?).ok()?.modified().ok()?.elapsed().ok();
    age().is_some_and(|age| age < HANG_MEMORY)
}

pub(super) fn set_has_hung(has_hung: bool) {
    let _only_costs_a_wait = match has_hung {
        true => write(HANG_FILE, b""),
        false => path(HANG_FILE).and_then(|path| Ok(fs::remove_file(path)?)),
    };
}
