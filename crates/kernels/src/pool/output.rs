//! A result buffer that the tasks of one job fill in interleaved pieces.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Relaxed atomic stores are plain stores on every processor, so sharing the buffer costs nothing and needs no proof
/// that the pieces are disjoint.
#[derive(Clone, Copy)]
pub(crate) struct Output<'a>(&'a [AtomicU32]);

impl<'a> Output<'a> {
    pub(crate) fn new(values: &'a mut [f32]) -> Self {
        const { assert!(align_of::<AtomicU32>() == align_of::<f32>()) };
        // SAFETY: the types have the same size and alignment, all bit patterns suit both, and the borrow is exclusive.
        Self(unsafe { std::slice::from_raw_parts(values.as_mut_ptr().cast(), values.len()) })
    }

    /// The address of a value, for prefetching.
    #[inline(always)]
    pub(crate) fn address(self, offset: usize) -> *const u8 {
        self.0.as_ptr().wrapping_add(offset).cast()
    }

    #[inline(always)]
    pub(crate) fn write(self, offset: usize, values: &[f32]) {
        for (cell, value) in self.0[offset..][..values.len()].iter().zip(values) {
            cell.store(value.to_bits(), Relaxed);
        }
    }

    /// Writes the values `step` apart.
    #[inline(always)]
    pub(crate) fn scatter(self, offset: usize, step: usize, values: &[f32]) {
        if step == 1 {
            return self.write(offset, values);
        }
        for (index, value) in values.iter().enumerate() {
            self.0[offset + index * step].store(value.to_bits(), Relaxed);
        }
    }
}
