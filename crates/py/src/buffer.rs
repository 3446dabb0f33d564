//! Working memory that is reused from call to call, since fresh pages cost more than filling them does.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

/// Larger buffers, which only very long prompts need, go back to the system.
const KEPT_VALUES: usize = 8 << 20;
const KEPT_BUFFERS: usize = 12;
/// The values in a cache line.
const LINE: usize = 16;

thread_local!(static FREE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) });

/// Floats that start on a cache line.
pub struct Buffer {
    memory: Vec<f32>,
    start: usize,
    len: usize,
}

impl Buffer {
    /// It holds whatever was left there.
    pub fn new(len: usize) -> Self {
        let fitting = FREE.with_borrow_mut(|free| {
            let index = free.partition_point(|memory| memory.len() < len + LINE);
            (index < free.len()).then(|| free.remove(index))
        });
        let memory = fitting.unwrap_or_else(|| vec![0.0; len + LINE]);
        Self { start: memory.as_ptr().align_offset(4 * LINE).min(LINE), memory, len }
    }

    pub fn copy_of(values: &[f32]) -> Self {
        let mut buffer = Self::new(values.len());
        buffer.copy_from_slice(values);
        buffer
    }

    pub fn zeros(len: usize) -> Self {
        let mut buffer = Self::new(len);
        buffer.fill(0.0);
        buffer
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let memory = std::mem::take(&mut self.memory);
        if memory.len() <= KEPT_VALUES {
            FREE.with_borrow_mut(|free| {
                free.insert(free.partition_point(|other| other.len() < memory.len()), memory);
                if free.len() > KEPT_BUFFERS {
                    free.remove(0);
                }
            });
        }
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.memory[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.memory[self.start..][..self.len]
    }
}
