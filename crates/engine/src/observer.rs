//! A view into a forward pass, for calibration and for finding where two models diverge.

/// Sees activations as they are computed, a batch of rows at a time. All values are row-major.
pub trait Observer {
    /// The rows that are about to be multiplied by the tensor of this name, or by one expert's matrix in it.
    fn matmul_input(&mut self, _tensor: &str, _expert: Option<usize>, _rows: &[f32]) {}

    /// The residual stream after this many layers: 0 is the embedding.
    fn stream(&mut self, _layers: usize, _rows: &[f32]) {}
}
