//! The running state of one query's softmax.

use crate::isa::MAX_LANES;

/// Heads are padded with zeros to a multiple of this many values.
pub(super) const PADDING: usize = 32;

/// The weighted sum of the values so far, the weights' sum in 16 parts, and the largest score. The
/// weights are `exp(score - largest)`.
pub struct State<'a>(pub &'a mut [f32]);

impl<'a> State<'a> {
    pub fn len(head_dim: usize) -> usize {
        head_dim.next_multiple_of(PADDING) + 2 * MAX_LANES
    }

    #[inline(always)]
    pub(super) fn parts(self) -> (&'a mut [f32], &'a mut [f32], &'a mut f32) {
        let (values, rest) = self.0.split_at_mut(self.0.len() - 2 * MAX_LANES);
        let (weights, largest) = rest.split_at_mut(MAX_LANES);
        (values, weights, &mut largest[0])
    }

    /// The state of a query that has seen nothing. Its largest score is finite, so that differences are never NaN.
    #[inline(always)]
    pub(super) fn clear(self) {
        self.0.fill(0.0);
        *self.parts().2 = f32::MIN;
    }

    /// Takes in a later span. An empty state, on either side, leaves the other exactly as it was.
    pub fn merge(self, later: State) {
        let ((values, weights, largest), (more_values, more_weights, &mut other)) = (self.parts(), later.parts());
        let top = largest.max(other);
        let factors = [libm::expf(*largest - top), libm::expf(other - top)];
        for (ours, theirs) in [(values, more_values), (weights, more_weights)] {
            ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours = *ours * factors[0] + *theirs * factors[1]);
        }
        *largest = top;
    }

    /// The query's result.
    pub(super) fn finish(self, sink: Option<f32>) -> &'a [f32] {
        let (values, weights, largest) = self.parts();
        let inverse = 1.0 / (weights.iter().sum::<f32>() + sink.map_or(0.0, |sink| libm::expf(sink - *largest)));
        values.iter_mut().for_each(|value| *value *= inverse);
        values
    }
}
