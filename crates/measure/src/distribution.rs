//! Rows of logits as probability distributions.

/// The logarithm of the sum of the exponentials: a logit minus this is a logprob.
pub(crate) fn log_sum_exp(logits: &[f32]) -> f64 {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    f64::from(largest) + logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln()
}

/// The first token with the greatest logit.
fn argmax(logits: &[f32]) -> usize {
    (0..logits.len()).fold(0, |best, token| if logits[token] > logits[best] { token } else { best })
}

/// A distribution that others are measured against.
pub(crate) struct Reference {
    probabilities: Vec<f32>,
    /// The expected logit less the log-sum-exp: the negative of the entropy.
    expected_log: f64,
    argmax: usize,
}

impl Reference {
    pub(crate) fn new(logits: &[f32]) -> Self {
        let offset = log_sum_exp(logits);
        let probabilities = logits.iter().map(|&logit| ((f64::from(logit) - offset) as f32).exp()).collect();
        let mut reference = Self { probabilities, expected_log: 0.0, argmax: argmax(logits) };
        reference.expected_log = reference.expected_log_of(logits);
        reference
    }

    fn expected_log_of(&self, logits: &[f32]) -> f64 {
        let offset = log_sum_exp(logits);
        self.probabilities.iter().zip(logits).map(|(&p, &logit)| f64::from(p) * (f64::from(logit) - offset)).sum()
    }

    /// The KL divergence of `logits` from this distribution, in nats. It is NaN if either is not finite.
    pub(crate) fn divergence(&self, logits: &[f32]) -> f64 {
        (self.expected_log - self.expected_log_of(logits)).clamp(0.0, f64::MAX)
    }

    pub(crate) fn agrees(&self, logits: &[f32]) -> bool {
        argmax(logits) == self.argmax
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn divergence_is_that_of_the_textbook_and_ignores_a_shift() {
        let reference = Reference::new(&[0.5_f32.ln(), 0.5_f32.ln()]);
        let expected = 0.5 * (0.5_f64 / 0.25).ln() + 0.5 * (0.5_f64 / 0.75).ln();
        assert!((reference.divergence(&[0.25_f32.ln() - 9.0, 0.75_f32.ln() - 9.0]) - expected).abs() < 1e-6);
        assert!(reference.divergence(&[7.0, 7.0]) < 1e-12);
        assert!(reference.divergence(&[f32::NAN, 0.0]).is_nan());
    }
}
