//! What must be done around a product with a matrix whose stored values are not the model's weights as they are.

use packwise_arch::hadamard;
use packwise_kernels::Cpu;

/// `y = scale * matmul(input(x))[:, output_order]`
#[derive(Clone, Copy, Default)]
pub struct Encoding<'a> {
    pub input: InputTransform<'a>,
    pub output_order: Option<&'a [i64]>,
    /// One factor, or one for each expert.
    pub scale: Option<&'a [f32]>,
}

/// `hadamard(x[:, order])`
#[derive(Clone, Copy, Default, PartialEq)]
pub struct InputTransform<'a> {
    pub order: Option<&'a [i64]>,
    pub hadamard: Option<Hadamard<'a>>,
}

/// Multiplies each column by its sign, and then transforms each block of columns.
#[derive(Clone, Copy, PartialEq)]
pub struct Hadamard<'a> {
    pub signs: &'a [f32],
    pub block_size: usize,
}

impl InputTransform<'_> {
    pub(super) fn is_identity(&self) -> bool {
        self.order.is_none() && self.hadamard.is_none()
    }

    /// Fills `y` from `x`, which has the same shape.
    pub(super) fn apply(&self, cpu: &Cpu, x: &[f32], width: usize, y: &mut [f32]) {
        cpu.pool().for_rows(y, width, |index, y| {
            let x = &x[index * width..][..width];
            match self.order {
                Some(order) => y.iter_mut().zip(order).for_each(|(y, &source)| *y = x[source as usize]),
                None => y.copy_from_slice(x),
            }
            if let Some(hadamard) = self.hadamard {
                hadamard.apply(y);
            }
        });
    }
}

impl Hadamard<'_> {
    pub(super) fn apply(&self, row: &mut [f32]) {
        row.iter_mut().zip(self.signs).for_each(|(value, sign)| *value *= sign);
        hadamard(row, self.block_size);
    }
}
