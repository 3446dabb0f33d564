//! RMS norm and layer norm.

use crate::isa::Isa;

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

/// Divides a row by its root mean square, after subtracting its mean if `subtract_mean`, and multiplies it by `weight`.
/// Reads the row from `x`, or else from `out`.
#[inline(always)]
pub fn normalize<I: Isa>(_: I, x: Option<&[f32]>, weight: &[f32], epsilon: f32, subtract_mean: bool, out: &mut [f32]) {
    if let Some(x) = x {
        out.copy_from_slice(x);
    }
    let width = weight.len() as f32;
    let mean = if subtract_mean { sum_of(out, |value| value) / width } else { 0.0 };
    let factor = 1.0 / (sum_of(out, |value| (value - mean) * (value - mean)) / width + epsilon).sqrt();
    for (value, weight) in out.iter_mut().zip(weight) {
        *value = (*value - mean) * factor * weight;
    }
}
