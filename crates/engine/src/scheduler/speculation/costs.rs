//! The cost model of speculative decoding. Its unit is the time of a decode step of one token.
//!
//! There are two costs: one more row (token) in a step, and a step of the draft model. Both start as estimates from the
//! model's shape, and then follow measured times. They affect the number of steps, and never the tokens.

use std::time::Duration;

use packwise_arch::blueprint::{Blueprint, Layer};
use packwise_arch::{Description, Role};

/// Initial estimates for one more row: with dense weights, which the rows share, and with MoE experts, which they
/// rarely do.
const DENSE_ROW_COST: f32 = 0.3;
const MOE_ROW_COST: f32 = 0.9;
/// Copying a recurrent state, so that a rejected draft token can be rolled back.
const SNAPSHOT_COST: f32 = 0.1;
/// With fewer active weights than this, a step is too short to time.
pub(super) const MIN_TIMED_WEIGHTS: f32 = 4e6;
/// About this many of the latest steps count.
const WINDOW: f32 = 48.0;
/// The least weight of the current estimate of `row_cost` in the fit, as a sum of squared slopes.
const PRIOR_WEIGHT: f32 = 3.0;
/// A step's time is clamped to within this factor of the expected time, since it may have been interrupted.
const OUTLIER_RATIO: f32 = 1.5;
/// The costs count as measured after this many steps of each model.
const MIN_MEASURED_STEPS: f32 = 4.0;

/// An exponential moving average.
#[derive(Clone, Copy, Default)]
struct MovingAverage {
    value: f32,
    weight: f32,
}

impl MovingAverage {
    fn add(&mut self, value: f32) {
        self.weight = (self.weight + 1.0).min(WINDOW);
        self.value += (value - self.value) / self.weight;
    }

    /// The first few values replace the mean if they are lower, since the first steps may include paging the file in.
    fn add_time(&mut self, seconds: f32) {
        if self.weight == 0.0 || (self.weight < MIN_MEASURED_STEPS && seconds * OUTLIER_RATIO < self.value) {
            *self = Self { value: seconds, weight: 1.0 };
        } else {
            self.add(seconds.clamp(self.value / OUTLIER_RATIO, self.value * OUTLIER_RATIO));
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct CostModel {
    row_cost: f32,
    /// Whether the model has a recurrent state, and so must recompute a step's tokens after a rejection.
    recomputes: bool,
    /// The seconds of a step of one row, and of one of the draft model.
    step_seconds: MovingAverage,
    draft_seconds: MovingAverage,
    /// The rows of the last step and its seconds.
    last: Option<(usize, f32)>,
    /// The evidence for `row_cost`, in the unit of [`PRIOR_WEIGHT`].
    evidence: f32,
}

impl CostModel {
    pub fn new(description: &Description, recomputes: bool) -> Self {
        let [dense, routed] = weights_per_token(description);
        Self::with_row((DENSE_ROW_COST * dense + MOE_ROW_COST * routed) / (dense + routed), recomputes)
    }

    fn with_row(row_cost: f32, recomputes: bool) -> Self {
        let (step_seconds, draft_seconds) = Default::default();
        Self { row_cost, recomputes, step_seconds, draft_seconds, last: None, evidence: PRIOR_WEIGHT }
    }

    /// A step of `rows` tokens.
    pub fn step_cost(&self, rows: usize) -> f32 {
        1.0 + self.row_cost * rows.saturating_sub(1) as f32
    }

    /// Verifying a draft token that follows `rows` other tokens of its job, `num_drafts` of which are drafts.
    /// `reject_probability` is the probability that it is the first to be rejected.
    pub fn verify_cost(&self, rows: usize, num_drafts: usize, reject_probability: f32) -> f32 {
        let snapshot = if num_drafts == 0 { SNAPSHOT_COST } else { 0.0 };
        let rollback = if self.recomputes { snapshot + self.row_cost * reject_probability * rows as f32 } else { 0.0 };
        self.row_cost + rollback
    }

    /// A step of the draft model, once it has been measured.
    pub fn draft_cost(&self) -> Option<f32> {
        let is_measured = self.draft_seconds.weight.min(self.step_seconds.weight) >= MIN_MEASURED_STEPS;
        is_measured.then(|| self.draft_seconds.value / self.step_seconds.value)
    }

    pub fn record_draft(&mut self, time: Duration) {
        self.draft_seconds.add_time(time.as_secs_f32());
    }

    /// Fits the cost of a row to the ratio between this step's time and the previous one's, in which drift cancels.
    pub fn record_step(&mut self, rows: usize, time: Duration) {
        let seconds = time.as_secs_f32();
        let last = self.last.replace((rows, seconds));
        if let Some((last_rows, last_seconds)) = last
            && last_rows != rows
        {
            let expected = self.step_cost(rows) / self.step_cost(last_rows);
            let error_ratio = (seconds / last_seconds / expected).clamp(OUTLIER_RATIO.recip(), OUTLIER_RATIO);
            // How much the logarithm of that ratio grows with the cost of a row.
            let sensitivity = |rows: usize| (rows - 1) as f32 / self.step_cost(rows);
            let slope = sensitivity(rows) - sensitivity(last_rows);
            self.evidence = (self.evidence * (1.0 - WINDOW.recip())).max(PRIOR_WEIGHT) + slope * slope;
            self.row_cost = (self.row_cost + slope * libm::logf(error_ratio) / self.evidence).clamp(0.02, 1.0);
        }
        self.step_seconds.add_time(seconds / self.step_cost(rows));
    }
}

/// The active weights for one token: the dense ones, and those of the experts that it is routed to.
pub(super) fn weights_per_token(description: &Description) -> [f32; 2] {
    let (blueprint, mut weights) = (description.blueprint(), [0.0; 2]);
    for (index, link) in description.links().iter().enumerate() {
        let values = link.shape.iter().product::<usize>() as f32;
        if link.shape.len() == 3 && !link.stacks_heads() {
            weights[1] += values * active_expert_fraction(blueprint);
        } else if link.role != Role::Table || blueprint.head.is_some_and(|head| head.weight.0 == index) {
            weights[0] += values;
        }
    }
    weights
}

fn active_expert_fraction(blueprint: &Blueprint) -> f32 {
    let experts = blueprint.layers.iter().find_map(Layer::experts);
    experts.map_or(1.0, |experts| experts.used as f32 / experts.count as f32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn costs_are_learned_from_noisy_steps_on_a_drifting_machine() {
        for (seed, (row_cost, draft)) in (0..30).zip([(0.05, 0.1), (0.25, 0.3), (0.6, 0.8)].into_iter().cycle()) {
            let (mut random, mut costs) = (fastrand::Rng::with_seed(seed), CostModel::with_row(DENSE_ROW_COST, false));
            assert_eq!(costs.draft_cost(), None);
            for step in 0..200 {
                let rows = random.usize(1..=5);
                let mut time = |steps: f32| {
                    let disturbance = if step == 0 || random.u8(..40) == 0 { 10.0 } else { 1.0 };
                    let speed = (1.0 + step as f32 / 600.0) * (1.0 + 0.1 * random.f32());
                    Duration::from_secs_f32(0.04 * steps * speed * disturbance)
                };
                costs.record_draft(time(draft));
                costs.record_step(rows, time(1.0 + row_cost * (rows - 1) as f32));
            }
            assert!(
                (costs.row_cost - row_cost).abs() < 0.03 + 0.2 * row_cost,
                "seed {seed}: {} for {row_cost}",
                costs.row_cost
            );
            assert!((costs.draft_cost().unwrap() / draft - 1.0).abs() < 0.2, "seed {seed}: {:?}", costs.draft_cost());
        }
    }
}
