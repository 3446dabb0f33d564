//! The running state of one query's online softmax.

use crate::isa::MAX_LANES;

/// Heads are padded with zeros to a multiple of this many values.
pub const PADDING: usize = 32;

/// The weighted sum of the values so far, the weights' sum in 16 parts, and the maximum score. The
/// weights are `exp(score - max_score)`.
pub struct SoftmaxState<'a>(pub &'a mut [f32]);

impl<'a> SoftmaxState<'a> {
    pub fn len(head_dim: usize) -> usize {
        head_dim.next_multiple_of(PADDING) + 2 * MAX_LANES
    }

    #[inline(always)]
    pub(super) fn parts(self) -> (&'a mut [f32], &'a mut [f32], &'a mut f32) {
        let (values, rest) = self.0.split_at_mut(self.0.len() - 2 * MAX_LANES);
        let (weights, max_score) = rest.split_at_mut(MAX_LANES);
        (values, weights, &mut max_score[0])
    }

    /// The state of a query that has seen nothing. Its maximum score is finite, so that differences are never NaN.
    #[inline(always)]
    pub(super) fn clear(self) {
        self.0.fill(0.0);
        *self.parts().2 = f32::MIN;
    }

    /// Merges in a later split. An empty state, on either side, leaves the other exactly as it was.
    pub fn merge(self, later: SoftmaxState) {
        let ((values, weights, max_score), (more_values, more_weights, &mut other)) = (self.parts(), later.parts());
        let new_max = max_score.max(other);
        let factors = [libm::expf(*max_score - new_max), libm::expf(other - new_max)];
        for (ours, theirs) in [(values, more_values), (weights, more_weights)] {
            ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours = *ours * factors[0] + *theirs * factors[1]);
        }
        *max_score = new_max;
    }

    /// The query's result.
    pub(super) fn finish(self, sink: Option<f32>) -> &'a [f32] {
        let (values, weights, max_score) = self.parts();
        let inverse = 1.0 / (weights.iter().sum::<f32>() + sink.map_or(0.0, |sink| libm::expf(sink - *max_score)));
        values.iter_mut().for_each(|value| *value *= inverse);
        values
    }
}
