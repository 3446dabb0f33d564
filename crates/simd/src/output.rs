//! A result buffer that the tasks of one job fill in interleaved pieces.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Relaxed atomic stores are plain stores on every processor, so sharing the buffer costs nothing and needs no proof
/// that the pieces are disjoint.
#[derive(Clone, Copy)]
pub struct Output<'a>(&'a [AtomicU32]);

impl<'a> Output<'a> {
    pub fn new(values: &'a mut [f32]) -> Self {
        const { assert!(align_of::<AtomicU32>() == align_of::<f32>()) };
        // SAFETY: the types have the same size and alignment, all bit patterns suit both, and the borrow is exclusive.
        Self(unsafe { std::slice::from_raw_parts(values.as_mut_ptr().cast(), values.len()) })
    }

    /// The part from `offset` on.
    pub fn skip(self, offset: usize) -> Self {
        Self(self.cells(offset))
    }

    #[inline(always)]
    pub(crate) fn cells(self, offset: usize) -> &'a [AtomicU32] {
        &self.0[offset..]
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

    /// Writes the values `stride` apart.
    #[inline(always)]
    pub(crate) fn scatter(self, offset: usize, stride: usize, values: &[f32]) {
        if stride == 1 {
            return self.write(offset, values);
        }
        let cells = &self.0[offset..=offset + (values.len() - 1) * stride];
        for (cell, value) in cells.iter().step_by(stride.max(1)).zip(values) {
            cell.store(value.to_bits(), Relaxed);
        }
    }
}
