//! How much memory the KV caches of all models may take together, and how freed memory goes back to the system.

/// The most that is kept back for activations, requests and the allocator.
const MAX_RESERVE: u64 = 1 << 30;

/// What the process may still allocate, less a reserve of a third. Without a known limit it is `usize::MAX`.
pub(crate) fn cache_budget() -> usize {
    let budget = headroom().map(|bytes| bytes - (bytes / 3).min(MAX_RESERVE));
    budget.and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX)
}

/// Returns the heap's free pages to the system. glibc otherwise keeps them, and most KV cache pages are on the heap.
#[allow(unsafe_code)]
pub(crate) fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it has no preconditions, takes the allocator's own locks, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The least that the machine's memory, the cgroup and `ulimit` leave. Mapped weights count only against the address
/// space, since the system can drop their pages.
#[cfg(target_os = "linux")]
fn headroom() -> Option<u64> {
    use procfs::process::Process;
    use rustix::process::{Resource, getrlimit};

    let process = Process::myself().ok()?;
    let status = process.status().ok()?;
    let left = |limit: Option<u64>, used_kib: Option<u64>| Some(limit?.saturating_sub(used_kib? << 10));
    let machine = <procfs::Meminfo as procfs::Current>::current().ok().map(|memory| memory.mem_total);
    let cgroups = process.cgroups().into_iter().flatten();
    let limits = [
        left(machine, status.rssanon),
        left(cgroups.filter_map(|cgroup| cgroup_limit(&cgroup.pathname)).min(), status.rssanon),
        left(getrlimit(Resource::As).current, status.vmsize),
        left(getrlimit(Resource::Data).current, status.vmdata),
    ];
    limits.into_iter().flatten().min()
}

/// The lowest limit of a cgroup and its ancestors, in version 2 or version 1.
#[cfg(target_os = "linux")]
fn cgroup_limit(cgroup: &str) -> Option<u64> {
    let files = std::path::Path::new(cgroup).ancestors().flat_map(|group| {
        let group = group.display();
        [format!("/sys/fs/cgroup{group}/memory.max"), format!("/sys/fs/cgroup/memory{group}/memory.limit_in_bytes")]
    });
    files.filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(not(target_os = "linux"))]
fn headroom() -> Option<u64> {
    None
}
