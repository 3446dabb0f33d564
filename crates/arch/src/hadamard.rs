//! The orthonormal Walsh-Hadamard transform, which is its own inverse.

/// Transforms each run of `length` values, in Sylvester's order. `length` is a power of two.
pub fn hadamard(values: &mut [f32], length: usize) {
    const SHORT: usize = 8;
    let mut first_step = 0;
    if length >= SHORT {
        // With their length fixed, the short steps are unrolled.
        for group in values.as_chunks_mut::<SHORT>().0 {
            [1, 2, 4].into_iter().for_each(|distance| butterflies(group, distance));
        }
        first_step = SHORT.ilog2();
    }
    let scale = (length as f32).sqrt().recip();
    for group in values.chunks_exact_mut(length) {
        (first_step..length.ilog2()).for_each(|step| butterflies(group, 1 << step));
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

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_gives_sylvesters_matrix() {
        for length in [1_usize, 2, 4, 8, 64] {
            for column in 0..length {
                let mut values = vec![0.0; length];
                values[column] = (length as f32).sqrt();
                super::hadamard(&mut values, length);
                for (row, value) in values.into_iter().enumerate() {
                    let expected = if (row & column).count_ones() % 2 == 0 { 1.0 } else { -1.0 };
                    assert!((value - expected).abs() < 1e-6, "{length}: {row}, {column}");
                }
            }
        }
    }
}
