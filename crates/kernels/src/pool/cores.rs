//! The default number of threads.
//!
//! Two hardware threads of one core share its vector units, so they count once. A core with less than half the speed
//! of the fastest does not count: a decode step is hundreds of short jobs, and each would wait for its last task.
//! Cores that are only somewhat slower do count, and the others take over what they leave.

/// The standard library's count respects affinity and cgroup quotas, but counts hardware threads.
pub(super) fn usable() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    fast_cores().map_or(allowed, |cores| cores.clamp(1, allowed))
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn fast_cores() -> Option<usize> {
    Some(num_cpus::get_physical())
}

/// Apple's efficiency cores have about a third of the others' speed.
#[cfg(target_os = "macos")]
fn fast_cores() -> Option<usize> {
    fn sysctl<const N: usize>(name: String) -> Option<[u8; N]> {
        let (name, mut value, mut len) = (std::ffi::CString::new(name).ok()?, [0; N], N);
        // SAFETY: the name ends with a zero, and the system writes at most `len` bytes to `value`.
        let status =
            unsafe { libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut len, std::ptr::null_mut(), 0) };
        (status == 0).then_some(value)
    }
    let levels = (0..).map_while(|level| {
        let name = sysctl::<64>(format!("hw.perflevel{level}.name"))?;
        let cores = u32::from_ne_bytes(sysctl(format!("hw.perflevel{level}.physicalcpu"))?);
        Some(if name.starts_with(b"Efficiency") { 0 } else { cores as usize })
    });
    let cores = levels.sum();
    Some(if cores > 0 { cores } else { num_cpus::get_physical() })
}

#[cfg(target_os = "linux")]
fn fast_cores() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/thread-self/status").ok()?;
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    count_fast_cores(allowed, |cpu, file| {
        std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/{file}")).ok()
    })
}

/// Counts over a list of processors such as `0-3,8`. `read` gives a file from a processor's folder in sysfs.
#[cfg(target_os = "linux")]
fn count_fast_cores(list: &str, read: impl Fn(usize, &str) -> Option<String>) -> Option<usize> {
    let mut speeds = std::collections::HashMap::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        for cpu in first.parse().ok()?..=last.parse().ok()? {
            // The list may name processors that are offline, and those have no siblings.
            let Some(core) = read(cpu, "topology/thread_siblings_list") else { continue };
            let capacity = read(cpu, "cpu_capacity").and_then(|text| text.trim().parse().ok());
            speeds.insert(core, capacity.unwrap_or(1024_u64));
        }
    }
    let fastest = *speeds.values().max()?;
    Some(speeds.values().filter(|&&speed| 2 * speed >= fastest).count())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn hardware_threads_of_one_core_count_once() {
        let read = |cpu: usize, file: &str| {
            (cpu < 8 && file.ends_with("siblings_list")).then(|| format!("{},{}", cpu % 4, cpu % 4 + 4))
        };
        for (list, cores) in
            [("\t0-7\n", Some(4)), ("0,4", Some(1)), ("0-1,6", Some(3)), ("3-63", Some(4)), ("9", None)]
        {
            assert_eq!(count_fast_cores(list, read), cores, "{list}");
        }
    }

    #[test]
    fn much_slower_cores_count_only_where_there_are_no_others() {
        let capacities = [250, 250, 250, 250, 620, 620, 620, 1024];
        let read =
            |cpu: usize, file: &str| Some(format!("{}\n", if file == "cpu_capacity" { capacities[cpu] } else { cpu }));
        for (list, cores) in [("0-7", 4), ("0-3", 4), ("0-4", 1), ("4-6", 3)] {
            assert_eq!(count_fast_cores(list, read), Some(cores), "{list}");
        }
    }
}
