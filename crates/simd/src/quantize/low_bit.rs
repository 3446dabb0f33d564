//! Quantizes weights to Q1_0 and Q2_0. Weights that already have a block's levels, as in a model that was trained to
//! be binary or ternary, are kept exactly.
//!
//! This is plain arithmetic in a fixed order, so every processor gives the same bytes.

use half::f16;
use packwise_gguf::TensorType;

use super::lanes::SHIFT;
use super::largest;

/// The partial sums that the compiler keeps in vectors.
const PARTS: usize = 8;
/// Q2_0's search starts from these multiples of a block's root mean square, with either sign.
const STARTS: [f32; 3] = [0.8, 1.05, 1.4];
const REFINEMENTS: usize = 2;
/// A later start must be better by more than rounding, so that ternary weights keep the codes of -1, 0 and 1.
const MIN_GAIN: f32 = 1.0 + 1e-5;

/// Whether [`quantize`] writes this type.
pub fn writes(kind: TensorType) -> bool {
    matches!(kind, TensorType::Q1_0 | TensorType::Q2_0)
}

/// Packs whole blocks of `values` into `out`. With an `imatrix`, they are rows of its length.
pub fn quantize(kind: TensorType, values: &[f32], imatrix: Option<&[f32]>, out: &mut [u8]) {
    match kind {
        TensorType::Q1_0 => each_block(values, imatrix, out, to_q1_0),
        TensorType::Q2_0 => each_block(values, imatrix, out, to_q2_0),
        other => unreachable!("{other} is not a low-bit type"),
    }
}

fn each_block<const N: usize>(
    values: &[f32],
    imatrix: Option<&[f32]>,
    out: &mut [u8],
    pack: impl Fn(&[f32; N], &[f32; N], &mut [u8; 18]),
) {
    let mut imatrix = imatrix.unwrap_or_default().as_chunks().0.iter().cycle();
    for (values, out) in values.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
        pack(values, &imatrix.next().map_or([1.0; N], relative_weights), out);
    }
}

/// How much each value's error counts. None is so small that a single-precision sum would miss it.
fn relative_weights<const N: usize>(importance: &[f32; N]) -> [f32; N] {
    let importance = importance.map(|weight| if weight > 0.0 { weight.min(1e12) } else { 0.0 });
    let most = largest(&importance).max(1e-30);
    importance.map(|weight| weight / most + 1e-4)
}

/// The sum of `weights * a * b`. Inlining it, or [`nearest_levels`], makes the search slower.
#[inline(never)]
fn weighted_dot<const N: usize>(weights: &[f32; N], a: &[f32; N], b: &[f32; N]) -> f32 {
    let mut sums = [0.0; PARTS];
    for first in (0..N).step_by(PARTS) {
        for (sum, at) in sums.iter_mut().zip(first..) {
            *sum += weights[at] * a[at] * b[at];
        }
    }
    sums.iter().sum()
}

/// The scale with the least weighted squared error for some levels, and how much of the error of zeros it removes.
#[derive(Clone, Copy)]
struct Fit {
    scale: f32,
    gain: f32,
}

fn fit<const N: usize>(values: &[f32; N], weights: &[f32; N], levels: &[f32; N]) -> Fit {
    let (qx, qq) = (weighted_dot(weights, levels, values), weighted_dot(weights, levels, levels));
    let scale = if qq > 0.0 { qx / qq } else { 0.0 };
    Fit { scale, gain: scale * qx }
}

/// Stores the nearest finite half-precision number at the start of a block, and returns it.
fn store_scale(scale: f32, out: &mut [u8]) -> f32 {
    let d = f16::from_f32(scale.clamp(f16::MIN.to_f32(), f16::MAX.to_f32()));
    out[..2].copy_from_slice(&d.to_le_bytes());
    d.to_f32()
}

/// Each value keeps its sign, and the best `d` is then the weighted mean of the magnitudes.
fn to_q1_0(values: &[f32; 128], weights: &[f32; 128], out: &mut [u8; 18]) {
    store_scale(fit(values, weights, &values.map(|value| 1.0_f32.copysign(value))).scale.abs(), out);
    for (byte, values) in out[2..].iter_mut().zip(values.as_chunks::<8>().0) {
        *byte = values.iter().rev().fold(0, |bits, &value| bits << 1 | u8::from(value >= 0.0));
    }
}

/// Each value's nearest level, from -1 to 2, under this scale.
#[inline(never)]
fn nearest_levels(values: &[f32; 64], scale: f32) -> [f32; 64] {
    let inverse = if scale.abs() > 1e-30 { 1.0 / scale } else { 0.0 };
    let mut levels = *values;
    for level in &mut levels {
        *level = (*level * inverse).clamp(-1.0, 2.0) + SHIFT - SHIFT;
    }
    levels
}

/// The first start is ggml's scale, the largest magnitude. A negative `d` puts the fourth level below zero.
fn to_q2_0(values: &[f32; 64], weights: &[f32; 64], out: &mut [u8; 18]) {
    let refit = |best: Fit, scale: f32| {
        let other = fit(values, weights, &nearest_levels(values, scale));
        if other.gain > best.gain * MIN_GAIN { other } else { best }
    };
    let peak = largest(values);
    let mut best = fit(values, weights, &nearest_levels(values, peak));
    let is_exact = best.gain * MIN_GAIN >= weighted_dot(weights, values, values);
    if !is_exact {
        let rms = (weighted_dot(&[1.0; 64], values, values) / 64.0).sqrt();
        for scale in [peak / 2.0].into_iter().chain(STARTS.map(|factor| factor * rms)) {
            best = refit(refit(best, scale), -scale);
        }
        for _ in 0..REFINEMENTS {
            best = refit(best, best.scale);
        }
    }
    let levels = nearest_levels(values, store_scale(best.scale, out));
    for (byte, levels) in out[2..].iter_mut().zip(levels.as_chunks::<4>().0) {
        *byte = levels.iter().rev().fold(0, |bits, level| bits << 2 | (level + 1.0) as u8);
    }
}
