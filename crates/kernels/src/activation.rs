//! Element-wise functions.

use crate::{Activation, Cpu};

/// The values in one task.
const TASK_VALUES: usize = 2048;

impl Cpu {
    /// `values = activation(values)`.
    pub fn activate(&self, activation: Activation, values: &mut [f32]) {
        self.map(activation, values, None);
    }

    /// `gate = activation(gate) * up`.
    pub fn gate(&self, activation: Activation, gate: &mut [f32], up: &[f32]) {
        assert_eq!(gate.len(), up.len());
        self.map(activation, gate, Some(up));
    }

    fn map(&self, activation: Activation, values: &mut [f32], up: Option<&[f32]>) {
        self.pool.for_chunks(values, TASK_VALUES, |task, values| {
            let up = up.map(|up| &up[task * TASK_VALUES..][..values.len()]);
            self.floats.activate(activation, values, up);
        });
    }

    /// `values = cap * tanh(values / cap)`.
    pub fn soft_cap(&self, cap: f32, values: &mut [f32]) {
        self.pool.for_chunks(values, TASK_VALUES, |_, values| self.floats.soft_cap(cap, values));
    }

    /// Adds `addend` to each run of as many values: a bias to every row, or one whole buffer to another.
    pub fn add(&self, values: &mut [f32], addend: &[f32]) {
        assert!(values.len().is_multiple_of(addend.len()), "{} values are not rows of {}", values.len(), addend.len());
        let add = |values: &mut [f32], addend: &[f32]| values.iter_mut().zip(addend).for_each(|(a, b)| *a += b);
        if values.len() == addend.len() {
            self.pool
                .for_chunks(values, 4 * TASK_VALUES, |task, values| add(values, &addend[task * 4 * TASK_VALUES..]));
        } else {
            self.pool.for_rows(values, addend.len(), |_, row| add(row, addend));
        }
    }
}
