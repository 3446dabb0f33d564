//! How many cores are worth a thread. Two hardware threads of one core share its vector units, so they count once.

/// The standard library's count respects affinity and cgroup quotas, but counts hardware threads.
pub(super) fn usable() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    physical().map_or(allowed, |cores| cores.clamp(1, allowed))
}

#[cfg(not(target_os = "linux"))]
fn physical() -> Option<usize> {
    Some(num_cpus::get_physical())
}

#[cfg(target_os = "linux")]
fn physical() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/thread-self/status").ok()?;
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    distinct_cores(allowed, |cpu| {
        std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok()
    })
}

/// Counts the different values of `siblings` over a list of processors such as `0-3,8`.
#[cfg(target_os = "linux")]
fn distinct_cores(list: &str, siblings: impl Fn(usize) -> Option<String>) -> Option<usize> {
    let mut cores = std::collections::HashSet::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        // The list may name processors that are offline, and those have no siblings.
        cores.extend((first.parse().ok()?..=last.parse().ok()?).filter_map(&siblings));
    }
    (!cores.is_empty()).then_some(cores.len())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn hardware_threads_of_one_core_count_once() {
        let siblings = |cpu: usize| (cpu < 8).then(|| format!("{},{}", cpu % 4, cpu % 4 + 4));
        for (list, cores) in
            [("\t0-7\n", Some(4)), ("0,4", Some(1)), ("0-1,6", Some(3)), ("3-63", Some(4)), ("9", None)]
        {
            assert_eq!(distinct_cores(list, siblings), cores, "{list}");
        }
    }
}
