//! Acceptance rates, and the rule that decides whether one more draft token is worth verifying.

/// Draft tokens are grouped by confidence into this many buckets.
const BUCKETS: usize = 10;
/// An initial estimate counts as this many observations.
const PRIOR_WEIGHT: f32 = 3.0;
/// About this many of the latest observations count.
const WINDOW: f32 = 24.0;

/// A moving average of how often draft tokens are accepted.
#[derive(Clone, Copy)]
pub(super) struct AcceptanceRate {
    pub value: f32,
    weight: f32,
}

impl AcceptanceRate {
    pub fn new(value: f32) -> Self {
        Self { value, weight: PRIOR_WEIGHT }
    }

    pub fn record(&mut self, accepted: bool) {
        self.weight = (self.weight + 1.0).min(WINDOW);
        self.value += (f32::from(accepted) - self.value) / self.weight;
    }
}

/// One job's acceptance rate for each bucket, which calibrates the drafter's confidence.
pub(super) struct AcceptanceByConfidence([AcceptanceRate; BUCKETS]);

impl AcceptanceByConfidence {
    pub fn new() -> Self {
        Self(std::array::from_fn(|bucket| AcceptanceRate::new((bucket as f32 + 0.5) / BUCKETS as f32)))
    }

    pub fn bucket_mut(&mut self, confidence: f32) -> &mut AcceptanceRate {
        &mut self.0[((confidence * BUCKETS as f32) as usize).min(BUCKETS - 1)]
    }
}

/// The expected number of tokens from a step, and the step's cost.
pub(super) struct StepBudget {
    tokens: f32,
    cost: f32,
}

impl StepBudget {
    /// A step that yields `tokens` for certain.
    pub fn new(tokens: usize, cost: f32) -> Self {
        Self { tokens: tokens as f32, cost }
    }

    /// Whether one more token, with this probability and cost, raises the step's expected tokens per unit of cost.
    pub fn is_worthwhile(&self, probability: f32, cost: f32) -> bool {
        probability * self.cost > cost * self.tokens
    }

    pub fn add(&mut self, probability: f32, cost: f32) {
        self.tokens += probability;
        self.cost += cost;
    }
}
