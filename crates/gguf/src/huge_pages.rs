//! Keeps a model in huge pages of the page cache, where Linux and the file system can.
//!
//! Decoding streams through all the weights, and with small pages it takes a TLB miss every 4 KiB. The size of a file's
//! pages is fixed when they enter the cache: by `madvise` if they are read, and by the size and alignment of the write
//! if they are written.

/// Files should be written in whole pieces of this size, at multiples of it.
pub const BYTES: usize = 2 << 20;

/// Whether a model of this size should be read into huge pages. One that does not fit in memory is paged in again and
/// again, and each fault should then read no more than the expert that is needed.
pub fn suit(model_bytes: u64) -> bool {
    cfg!(target_os = "linux") && available_memory().is_some_and(|available| model_bytes < available)
}

fn available_memory() -> Option<u64> {
    let read = |path| std::fs::read_to_string(path).ok();
    let summary = read("/proc/meminfo")?;
    let available = summary.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let available = 1024 * available.split_whitespace().next()?.parse::<u64>().ok()?;
    let limit = read("/sys/fs/cgroup/memory.max").and_then(|limit| limit.trim().parse().ok());
    Some(available.min(limit.unwrap_or(u64::MAX)))
}
