//! Activation buffers. They grow to the largest batch and are then reused.

use std::ops::{Deref, DerefMut, Index, IndexMut};

use packwise_kernels::AlignedBuffer;

use crate::BufferId;

/// A row-major matrix with one row for each token.
#[derive(Default)]
pub struct Activations {
    values: AlignedBuffer,
    rows: usize,
    width: usize,
}

impl Activations {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self[index * self.width..][..self.width]
    }

    /// Sets the shape. The values are whatever the memory last held.
    pub fn reshape(&mut self, rows: usize, width: usize) -> &mut [f32] {
        (self.rows, self.width) = (rows, width);
        self.values.resize(rows * width)
    }

    pub fn set(&mut self, values: &[f32], width: usize) {
        self.reshape(values.len() / width, width).copy_from_slice(values);
    }

    /// Drops all but these rows, which are in ascending order.
    pub fn keep_rows(&mut self, rows: &[usize]) {
        let width = self.width;
        for (to, &from) in rows.iter().enumerate().filter(|(to, from)| to != *from) {
            self.copy_within(from * width..(from + 1) * width, to * width);
        }
        self.reshape(rows.len(), width);
    }

    /// Frees the memory if it has room for more than this many values.
    pub fn free_if_larger(&mut self, values: usize) {
        if self.values.capacity() > values {
            *self = Self::default();
        }
    }
}

impl Deref for Activations {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.values
    }
}

impl DerefMut for Activations {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values
    }
}

/// The buffers that a graph's steps name.
#[derive(Default)]
pub struct Buffers(Vec<Activations>);

impl Buffers {
    /// Makes the buffers with ids below `count` exist. They take no memory until they are used.
    pub fn reserve(&mut self, count: usize) {
        if self.0.len() < count {
            self.0.resize_with(count, Activations::default);
        }
    }

    pub fn disjoint<const N: usize>(&mut self, ids: [BufferId; N]) -> [&mut Activations; N] {
        self.0.get_disjoint_mut(ids.map(|id| id.0)).expect("an operation's buffers are distinct")
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Activations> {
        self.0.iter_mut()
    }
}

impl Index<BufferId> for Buffers {
    type Output = Activations;

    fn index(&self, id: BufferId) -> &Activations {
        &self.0[id.0]
    }
}

impl IndexMut<BufferId> for Buffers {
    fn index_mut(&mut self, id: BufferId) -> &mut Activations {
        &mut self.0[id.0]
    }
}
