//! Keeps a model in huge pages of the file cache, where Linux and the file system can.
//!
//! Decoding streams through all the weights, and with small pages it waits for an address translation every 4 KiB.
//! The size of a file's pages is settled as they enter the cache: by advice if they are read, and by the size and
//! alignment of the write if they are written.

/// Files should be written in whole pieces of this size, at multiples of it.
pub const BYTES: usize = 2 << 20;

/// Whether a model of this size should be read into huge pages. One that does not fit in memory is read again and
/// again, and should bring no more each time than the expert that it needs.
pub fn suit(model_bytes: u64) -> bool {
    cfg!(target_os = "linux") && room().is_some_and(|room| model_bytes < room)
}

fn room() -> Option<u64> {
    let read = |path| std::fs::read_to_string(path).ok();
    let summary = read("/proc/meminfo")?;
    let available = summary.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let available = 1024 * available.split_whitespace().next()?.parse::<u64>().ok()?;
    let limit = read("/sys/fs/cgroup/memory.max").and_then(|limit| limit.trim().parse().ok());
    Some(available.min(limit.unwrap_or(u64::MAX)))
}
