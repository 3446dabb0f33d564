//! Normalization of rows.

use crate::Cpu;
use crate::isa::dispatch;

/// The sum of `term` over a row, in an order that is fixed and that the compiler can vectorize.
#[inline(always)]
pub(crate) fn sum_of(row: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (runs, rest) = row.as_chunks::<32>();
    let mut sums = [0.0; 32];
    for run in runs {
        for (sum, &value) in sums.iter_mut().zip(run) {
            *sum += term(value);
        }
    }
    for width in [16, 8, 4, 2, 1] {
        for lane in 0..width {
            sums[lane] += sums[lane + width];
        }
    }
    rest.iter().fold(sums[0], |sum, &value| sum + term(value))
}

impl Cpu {
    /// Divides each row by its root mean square and multiplies it by `weight`, whose length is the row's. Reads the
    /// rows from `x`, or else from `out`.
    pub fn rms_norm(&self, x: Option<&[f32]>, weight: &[f32], epsilon: f32, out: &mut [f32]) {
        self.normalize(x, weight, epsilon, false, out);
    }

    /// [`Cpu::rms_norm`] after subtracting each row's mean; then adds `bias`.
    pub fn layer_norm(&self, x: Option<&[f32]>, weight: &[f32], bias: Option<&[f32]>, epsilon: f32, out: &mut [f32]) {
        self.normalize(x, weight, epsilon, true, out);
        if let Some(bias) = bias {
            assert_eq!(bias.len(), weight.len());
            self.add(out, bias);
        }
    }

    fn normalize(&self, x: Option<&[f32]>, weight: &[f32], epsilon: f32, centre: bool, out: &mut [f32]) {
        assert!(x.is_none_or(|x| x.len() == out.len()), "the input and output differ in size");
        let width = weight.len();
        self.for_rows(out, width, |index, row| {
            if let Some(x) = x {
                row.copy_from_slice(&x[index * width..][..width]);
            }
            dispatch!(self.level, |_isa| {
                let mean = if centre { sum_of(row, |value| value) / width as f32 } else { 0.0 };
                let factor =
                    1.0 / (sum_of(row, |value| (value - mean) * (value - mean)) / width as f32 + epsilon).sqrt();
                for (value, weight) in row.iter_mut().zip(weight) {
                    *value = (*value - mean) * factor * weight;
                }
            });
        });
    }
}
