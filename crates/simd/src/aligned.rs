//! A growable buffer of floats that starts on a cache line, so that vector loads do not straddle two.

use std::ops::{Deref, DerefMut};

const ALIGN_BYTES: usize = 64;
/// Spare floats in each allocation, so that an aligned start can always be found in it.
const PADDING: usize = ALIGN_BYTES / size_of::<f32>();

/// A 64-byte aligned `f32` buffer, made to be reused: its allocation never shrinks and is zeroed only once.
#[derive(Debug, Default)]
pub struct AlignedBuffer {
    storage: Vec<f32>,
    /// The index of the first aligned float in `storage`.
    start: usize,
    len: usize,
}

impl AlignedBuffer {
    /// An empty buffer, which allocates nothing.
    pub const fn new() -> Self {
        Self { storage: Vec::new(), start: 0, len: 0 }
    }

    pub fn zeroed(len: usize) -> Self {
        let storage = vec![0.0; len + PADDING];
        Self { start: aligned_start(&storage), storage, len }
    }

    /// The greatest length that the buffer has had.
    pub fn capacity(&self) -> usize {
        self.storage.len().saturating_sub(PADDING)
    }

    /// Sets the length and returns the contents. Values up to [`Self::capacity`] are whatever was last written there,
    /// and those beyond it are zero.
    #[inline]
    pub fn resize(&mut self, len: usize) -> &mut [f32] {
        if self.storage.len() < len + PADDING {
            self.grow(len);
        }
        self.len = len;
        self
    }

    #[cold]
    fn grow(&mut self, len: usize) {
        if self.storage.is_empty() {
            // The allocator can hand out zeroed pages without touching them.
            *self = Self::zeroed(len);
            return;
        }
        let kept = self.capacity();
        self.storage.resize(len + PADDING, 0.0);
        let start = aligned_start(&self.storage);
        if start != self.start {
            self.storage.copy_within(self.start..self.start + kept, start);
            self.storage[start + kept..kept + PADDING].fill(0.0);
            self.start = start;
        }
    }
}

fn aligned_start(storage: &[f32]) -> usize {
    storage.as_ptr().align_offset(ALIGN_BYTES).min(PADDING)
}

/// Not derived, because the copy's allocation is aligned differently.
impl Clone for AlignedBuffer {
    fn clone(&self) -> Self {
        let mut copy = Self::zeroed(self.len);
        copy.copy_from_slice(self);
        copy
    }
}

impl Deref for AlignedBuffer {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        &self.storage[self.start..][..self.len]
    }
}

impl DerefMut for AlignedBuffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.storage[self.start..][..self.len]
    }
}
