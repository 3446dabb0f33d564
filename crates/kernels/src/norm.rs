//! RMS norm and layer norm.

use crate::Cpu;

impl Cpu {
    /// Divides each row by its root mean square and multiplies it by `weight`, whose length is the row's. Reads the
    /// rows from `x`, or else from `out`.
    pub fn rms_norm(&self, x: Option<&[f32]>, weight: &[f32], epsilon: f32, out: &mut [f32]) {
        self.normalize(x, weight, None, epsilon, false, out);
    }

    /// [`Cpu::rms_norm`] after subtracting each row's mean; then adds `bias`.
    pub fn layer_norm(&self, x: Option<&[f32]>, weight: &[f32], bias: Option<&[f32]>, epsilon: f32, out: &mut [f32]) {
        assert!(bias.is_none_or(|bias| bias.len() == weight.len()));
        self.normalize(x, weight, bias, epsilon, true, out);
    }

    fn normalize(
        &self,
        x: Option<&[f32]>,
        weight: &[f32],
        bias: Option<&[f32]>,
        epsilon: f32,
        subtract_mean: bool,
        out: &mut [f32],
    ) {
        assert!(x.is_none_or(|x| x.len() == out.len()), "the input and output differ in size");
        let width = weight.len();
        self.pool.for_rows(out, width, |index, row| {
            self.floats.normalize(x.map(|x| &x[index * width..][..width]), weight, epsilon, subtract_mean, row);
            row.iter_mut().zip(bias.unwrap_or_default()).for_each(|(value, bias)| *value += bias);
        });
    }
}
