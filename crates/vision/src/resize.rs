//! Resizing as transformers' processors do it: in two passes with Pillow's arithmetic, along the rows first.
//!
//! Other resizers keep more precision between the passes. At sharp edges they then differ from it by many levels.

use std::f64::consts::PI;

use packwise_arch::blueprint::Resample;

use crate::Size;

/// The weights are integers with this many bits after the point.
const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);

/// Rows of 8-bit RGB pixels.
pub struct Rgb {
    pub(crate) size: Size,
    pub(crate) pixels: Vec<u8>,
}

impl Rgb {
    /// Resizes along the rows and then along the columns, with antialiasing.
    pub(crate) fn resized(&self, [width, height]: Size, filter: Resample) -> Self {
        match (self.size[0] == width, self.size[1] == height) {
            (true, true) => Self { size: self.size, pixels: self.pixels.clone() },
            (true, false) => self.with_height(height, filter),
            (false, true) => self.with_width(width, filter),
            (false, false) => self.with_width(width, filter).with_height(height, filter),
        }
    }

    /// The pixels of a square.
    pub(crate) fn crop(&self, [left, top]: Size, side: usize) -> Vec<u8> {
        let rows = self.pixels.chunks_exact(3 * self.size[0]).skip(top).take(side);
        rows.map(|row| &row[3 * left..][..3 * side]).collect::<Vec<_>>().concat()
    }

    fn with_width(&self, width: usize, filter: Resample) -> Self {
        let (taps, mut pixels) = (taps(self.size[0], width, filter), Vec::with_capacity(3 * width * self.size[1]));
        for row in self.pixels.chunks_exact(3 * self.size[0]) {
            for (first, weights) in &taps {
                let mut sums = [HALF; 3];
                for (pixel, weight) in row.as_chunks::<3>().0[*first..].iter().zip(weights) {
                    sums.iter_mut().zip(pixel).for_each(|(sum, &value)| *sum += i32::from(value) * weight);
                }
                pixels.extend(sums.map(level));
            }
        }
        Self { size: [width, self.size[1]], pixels }
    }

    fn with_height(&self, height: usize, filter: Resample) -> Self {
        let row_len = 3 * self.size[0];
        let (mut sums, mut pixels) = (vec![0; row_len], Vec::with_capacity(row_len * height));
        for (first, weights) in taps(self.size[1], height, filter) {
            sums.fill(HALF);
            for (row, weight) in self.pixels[first * row_len..].chunks_exact(row_len).zip(weights) {
                sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += i32::from(value) * weight);
            }
            pixels.extend(sums.iter().copied().map(level));
        }
        Self { size: [self.size[0], height], pixels }
    }
}

fn level(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}

/// For each of `to` outputs: the first of the `from` inputs that it reads, and their weights.
fn taps(from: usize, to: usize, filter: Resample) -> Vec<(usize, Vec<i32>)> {
    let (radius, kernel): (f64, fn(f64) -> f64) = match filter {
        Resample::Bilinear => (1.0, |x| 1.0 - x),
        Resample::Bicubic => (2.0, cubic),
        Resample::Lanczos => (3.0, |x| sinc(x) * sinc(x / 3.0)),
    };
    let scale = from as f64 / to as f64;
    let stretch = scale.max(1.0);
    let of_output = |output: usize| {
        let center = (output as f64 + 0.5) * scale;
        let [first, end] = [-radius, radius].map(|reach| ((center + reach * stretch + 0.5) as usize).min(from));
        let distances = (first..end).map(|input| ((input as f64 + 0.5 - center) / stretch).abs());
        let weights: Vec<f64> = distances.map(|x| if x < radius { kernel(x) } else { 0.0 }).collect();
        let unit = f64::from(1 << FRACTION_BITS) / weights.iter().sum::<f64>();
        (first, weights.iter().map(|weight| (weight * unit).round() as i32).collect())
    };
    (0..to).map(of_output).collect()
}

/// Keys' cubic convolution with `a = -0.5`.
fn cubic(x: f64) -> f64 {
    if x < 1.0 { 1.5 * x * x * x - 2.5 * x * x + 1.0 } else { -0.5 * x * x * x + 2.5 * x * x - 4.0 * x + 2.0 }
}

fn sinc(x: f64) -> f64 {
    if x == 0.0 { 1.0 } else { libm::sin(PI * x) / (PI * x) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_colour_stays_that_colour_at_any_size() {
        let mut random = fastrand::Rng::with_seed(0);
        for filter in [Resample::Bilinear, Resample::Bicubic, Resample::Lanczos].repeat(100) {
            let [from, to] = [(); 2].map(|()| [random.usize(1..60), random.usize(1..60)]);
            let colour = [0, random.u8(..), 255];
            let resized = Rgb { size: from, pixels: colour.repeat(from[0] * from[1]) }.resized(to, filter);
            assert_eq!(resized.pixels, colour.repeat(to[0] * to[1]), "{from:?} to {to:?} by {filter:?}");
        }
    }
}
