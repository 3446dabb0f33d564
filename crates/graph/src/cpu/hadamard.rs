//! The orthonormal Walsh-Hadamard transform.

/// Transforms each head, in groups as long as the largest power of two that divides its size.
pub(super) fn transform(values: &mut [f32], head_dim: usize) {
    const SHORT: usize = 8;
    let length = 1 << head_dim.trailing_zeros();
    assert!(length >= SHORT, "quantized heads are whole blocks");
    // With their length fixed, the short steps are unrolled.
    for group in values.as_chunks_mut::<SHORT>().0 {
        [1, 2, 4].into_iter().for_each(|distance| butterflies(group, distance));
    }
    let scale = (length as f32).sqrt().recip();
    for group in values.chunks_exact_mut(length) {
        (SHORT.ilog2()..length.ilog2()).for_each(|step| butterflies(group, 1 << step));
        group.iter_mut().for_each(|value| *value *= scale);
    }
}

#[inline(always)]
fn butterflies(group: &mut [f32], distance: usize) {
    for pairs in group.chunks_exact_mut(2 * distance) {
        let (first, second) = pairs.split_at_mut(distance);
        first.iter_mut().zip(second).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
    }
}
