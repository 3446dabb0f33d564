//! Spreads each head's values evenly before they are quantized.
//!
//! A few channels of a trained model's keys are far larger than the rest, and would set the step for their whole
//! block. The Walsh-Hadamard transform shares them out. It is a rotation and its own inverse, so attention is
//! unchanged if it is applied to queries, keys and values alike, and once more to the result.

/// Transforms each head, in runs as long as the largest power of two that divides its size.
pub(super) fn spread(values: &mut [f32], head_dim: usize) {
    const SHORT: usize = 8;
    let length = 1 << head_dim.trailing_zeros();
    assert!(length >= SHORT, "quantized heads are whole blocks");
    // With their length fixed, the short steps are unrolled.
    for run in values.as_chunks_mut::<SHORT>().0 {
        [1, 2, 4].into_iter().for_each(|distance| butterflies(run, distance));
    }
    let scale = (length as f32).sqrt().recip();
    for run in values.chunks_exact_mut(length) {
        (SHORT.ilog2()..length.ilog2()).for_each(|step| butterflies(run, 1 << step));
        run.iter_mut().for_each(|value| *value *= scale);
    }
}

#[inline(always)]
fn butterflies(run: &mut [f32], distance: usize) {
    for pairs in run.chunks_exact_mut(2 * distance) {
        let (first, second) = pairs.split_at_mut(distance);
        first.iter_mut().zip(second).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
    }
}
