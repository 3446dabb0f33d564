use fastrand::Rng;

use super::{gpu, noise};
use crate::Activations;

#[test]
fn top_k_gives_the_largest_in_the_order_of_their_indices() {
    let (mut gpu, mut rng, mut pairs) = (gpu(), Rng::with_seed(15), Activations::default());
    for (width, k, levels) in
        [(1, 1, 9.0), (9, 9, 2.0), (700, 300, 5.0), (700, 1, 1e6), (9001, 40, 1e3), (9001, 256, 1e6)]
    {
        // Rounding makes ties, and zeros of both signs.
        let mut values: Vec<f32> = noise(&mut rng, 3 * width).iter().map(|x| (levels * x).round()).collect();
        values[width..2 * width].iter_mut().for_each(|value| *value = -value.abs());
        for special in [f32::NEG_INFINITY, f32::INFINITY, -f32::NAN] {
            values[2 * width + rng.usize(..width)] = special;
        }
        let rows = gpu.rows(&values, width);
        gpu.top_k(&rows, k, &mut pairs);

        let expected = values.chunks(width).flat_map(|row| {
            let key = |index: usize| if row[index].is_nan() { f32::NAN } else { row[index] + 0.0 };
            let mut indices: Vec<usize> = (0..width).collect();
            indices.sort_by(|&a, &b| key(b).total_cmp(&key(a)));
            indices[..k].sort_unstable();
            indices.into_iter().take(k).flat_map(|index| [row[index].to_bits(), index as u32])
        });
        assert!(gpu.values(&pairs).iter().map(|value| value.to_bits()).eq(expected), "{k} of {width}");
    }
}
