//! Any bytes must be refused with a message, or give a file whose every part can be read.

#![no_main]

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;

use packwise_gguf::Gguf;

/// Fails any allocation that an input of a few kilobytes cannot justify. libFuzzer's own limit needs a sanitizer.
struct Limited;

// SAFETY: every call goes to the system's allocator, or reports failure.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises about `layout` are passed on.
        if layout.size() > 1 << 20 { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System.alloc` with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Limited = Limited;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match Gguf::from_bytes(bytes.to_vec()) {
    Err(error) => assert!(!error.to_string().is_empty()),
    Ok(file) => {
        for (key, value) in file.metadata().iter() {
            black_box((value.to_string(), file.metadata().require::<Vec<f32>>(key).is_ok()));
        }
        for tensor in file.tensors() {
            assert_eq!(tensor.data().len(), tensor.rows() * tensor.row_bytes());
            assert_eq!(tensor.values(), tensor.rows() * tensor.row_len());
        }
    }
});
