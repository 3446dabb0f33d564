//! Notices when another program changes a mapped file in place, and survives the SIGBUS that follows a truncation.

pub(crate) use platform::Watch;

/// Windows does not let a mapped file be truncated.
#[cfg(not(unix))]
mod platform {
    pub(crate) struct Watch;

    impl Watch {
        pub fn new(_mapping: &[u8]) -> Self {
            Self
        }

        pub fn has_changed(&self, _path: &std::path::Path, _before: &std::fs::Metadata) -> bool {
            false
        }
    }
}

#[cfg(unix)]
#[allow(unsafe_code)]
mod platform {
    use std::fs::Metadata;
    use std::os::unix::fs::MetadataExt;
    use std::path::Path;
    use std::sync::OnceLock;
    use std::sync::atomic::Ordering::SeqCst;
    use std::sync::atomic::{AtomicBool, AtomicUsize};

    /// A watched mapping, in a list that only grows, so that the signal handler can walk it without a lock.
    #[derive(Default)]
    struct Region {
        /// 0 if the region is free.
        start: AtomicUsize,
        length: AtomicUsize,
        has_faulted: AtomicBool,
        next: OnceLock<&'static Region>,
    }

    static FIRST_REGION: OnceLock<&'static Region> = OnceLock::new();
    static PREVIOUS_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

    pub(crate) struct Watch(&'static Region);

    impl Watch {
        /// `mapping` must be a whole mapping, and outlive the result.
        pub fn new(mapping: &[u8]) -> Self {
            PREVIOUS_HANDLER.get_or_init(install_handler);
            let mut link = &FIRST_REGION;
            loop {
                let region = *link.get_or_init(|| Box::leak(Box::default()));
                if region.start.compare_exchange(0, mapping.as_ptr().addr(), SeqCst, SeqCst).is_ok() {
                    region.has_faulted.store(false, SeqCst);
                    region.length.store(mapping.len(), SeqCst);
                    return Self(region);
                }
                link = &region.next;
            }
        }

        pub fn has_changed(&self, path: &Path, before: &Metadata) -> bool {
            let is_rewritten = |now: Metadata| {
                let is_same_file = (now.dev(), now.ino()) == (before.dev(), before.ino());
                is_same_file && (now.len(), now.modified().ok()) != (before.len(), before.modified().ok())
            };
            self.0.has_faulted.load(SeqCst) || path.metadata().is_ok_and(is_rewritten)
        }
    }

    impl Drop for Watch {
        fn drop(&mut self) {
            self.0.length.store(0, SeqCst);
            self.0.start.store(0, SeqCst);
        }
    }

    /// Returns the handler that was installed before.
    fn install_handler() -> libc::sigaction {
        // SAFETY: all zeros is a valid `sigaction`, and `on_sigbus` has the signature that `SA_SIGINFO` asks for.
        unsafe {
            let (mut action, mut previous): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
            action.sa_sigaction = on_sigbus as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, &mut previous);
            previous
        }
    }

    /// When this returns, the instruction that faulted runs again: on zeros, or under the previous handler.
    extern "C" fn on_sigbus(signal: libc::c_int, info: *mut libc::siginfo_t, _context: *mut libc::c_void) {
        // SAFETY: the system passes a valid `siginfo_t`, which for SIGBUS has an address.
        let address = unsafe { (*info).si_addr() }.addr();
        for region in std::iter::successors(FIRST_REGION.get(), |region| region.next.get()) {
            let (start, length) = (region.start.load(SeqCst), region.length.load(SeqCst));
            if start != 0 && (start..start + length).contains(&address) {
                region.has_faulted.store(true, SeqCst);
                let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
                // SAFETY: this replaces exactly one of our own read-only mappings, which the faulting thread keeps alive.
                if unsafe { libc::mmap(start as *mut _, length, libc::PROT_READ, flags, -1, 0) } != libc::MAP_FAILED {
                    return;
                }
            }
        }
        // SAFETY: the action is one that the system gave us, or all zeros, which is the default action.
        unsafe { libc::sigaction(signal, PREVIOUS_HANDLER.get().unwrap_or(&std::mem::zeroed()), std::ptr::null_mut()) };
    }
}
