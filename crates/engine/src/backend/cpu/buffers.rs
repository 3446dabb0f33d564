//! Activation buffers. They grow to the largest chunk and are then reused.

use std::ops::{Deref, DerefMut, Index, IndexMut};

use crate::backend::Buffer;

/// The floats in a cache line. Rows that start on one keep vector loads from straddling two.
const LINE: usize = 16;

#[derive(Default)]
pub(super) struct Rows {
    memory: Vec<f32>,
    start: usize,
    pub count: usize,
    pub width: usize,
}

#[derive(Default)]
pub(super) struct Buffers([Rows; Buffer::COUNT]);

impl Rows {
    /// Sets the shape. The values are then whatever was left there.
    pub fn shaped(&mut self, count: usize, width: usize) -> &mut [f32] {
        if self.memory.len() < count * width + LINE {
            self.memory = vec![0.0; count * width + LINE];
            self.start = self.memory.as_ptr().align_offset(LINE * size_of::<f32>()).min(LINE);
        }
        (self.count, self.width) = (count, width);
        self
    }

    pub fn shaped_like(&mut self, other: &Self) -> &mut [f32] {
        self.shaped(other.count, other.width)
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self[index * self.width..][..self.width]
    }
}

impl Deref for Rows {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.memory[self.start..][..self.count * self.width]
    }
}

impl DerefMut for Rows {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.memory[self.start..][..self.count * self.width]
    }
}

impl Buffers {
    pub fn several<const N: usize>(&mut self, buffers: [Buffer; N]) -> [&mut Rows; N] {
        self.0.get_disjoint_mut(buffers.map(|buffer| buffer as usize)).expect("an operation's buffers are distinct")
    }
}

impl Index<Buffer> for Buffers {
    type Output = Rows;

    fn index(&self, buffer: Buffer) -> &Rows {
        &self.0[buffer as usize]
    }
}

impl IndexMut<Buffer> for Buffers {
    fn index_mut(&mut self, buffer: Buffer) -> &mut Rows {
        &mut self.0[buffer as usize]
    }
}
