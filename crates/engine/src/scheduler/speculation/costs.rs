//! What speculation costs, in steps of one token: a further row in a step, and a step of the draft model.
//!
//! Both begin as estimates from the model's shape, and then follow the times of the steps themselves. They decide how
//! many steps an answer takes, and never its tokens.

use std::time::Duration;

use packwise_arch::blueprint::{Blueprint, Layer};
use packwise_arch::{Description, Role};

/// The first estimate of a further row that meets the same weights as the first, and of one with experts of its own.
const SHARED_ROW: f32 = 0.3;
const ROUTED_ROW: f32 = 0.9;
/// The copy of a recurrent state that a wrong guess would go back to.
const SNAPSHOT: f32 = 0.1;
/// A model with fewer weights for a token takes too short a step to time.
pub(super) const FEWEST_TIMED_WEIGHTS: f32 = 4e6;
/// About this many of the latest steps count.
const MEMORY: f32 = 48.0;
/// The estimate of a row so far counts as much as this sum of squared differences in the number of rows.
const INERTIA: f32 = 3.0;
/// A step counts as at most this many times as long or as short as expected, since it may have been interrupted.
const OUTLIER: f32 = 1.5;
/// The steps of each model that it takes to call the costs measured.
const ENOUGH_STEPS: f32 = 4.0;

/// The mean of the latest values.
#[derive(Clone, Copy, Default)]
struct Mean {
    value: f32,
    weight: f32,
}

impl Mean {
    fn add(&mut self, value: f32) {
        self.weight = (self.weight + 1.0).min(MEMORY);
        self.value += (value - self.value) / self.weight;
    }

    /// The first few values replace the mean if they are lower, as a file may still have been on its way in.
    fn add_time(&mut self, seconds: f32) {
        if self.weight == 0.0 || (self.weight < ENOUGH_STEPS && seconds * OUTLIER < self.value) {
            *self = Self { value: seconds, weight: 1.0 };
        } else {
            self.add(seconds.clamp(self.value / OUTLIER, self.value * OUTLIER));
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct CostModel {
    row: f32,
    /// Whether the model has a recurrent state, and so must read a step's tokens again after a wrong guess.
    rereads: bool,
    /// The seconds of a step of one row, and of one of the draft model.
    step_seconds: Mean,
    draft_seconds: Mean,
    /// The rows of the last step and its seconds.
    last: Option<(usize, f32)>,
    /// The evidence for `row`, in the unit of [`INERTIA`].
    evidence: f32,
}

impl CostModel {
    pub fn new(description: &Description, rereads: bool) -> Self {
        let [shared, routed] = weights_per_token(description);
        Self::with_row((SHARED_ROW * shared + ROUTED_ROW * routed) / (shared + routed), rereads)
    }

    fn with_row(row: f32, rereads: bool) -> Self {
        let (step_seconds, draft_seconds) = Default::default();
        Self { row, rereads, step_seconds, draft_seconds, last: None, evidence: INERTIA }
    }

    pub fn step(&self, rows: usize) -> f32 {
        1.0 + self.row * rows.saturating_sub(1) as f32
    }

    /// Checking a guess that follows `rows` others of its job, of which `guesses` are guesses. `miss` is the chance
    /// that it is the first wrong one.
    pub fn guess(&self, rows: usize, guesses: usize, miss: f32) -> f32 {
        let snapshot = if guesses == 0 { SNAPSHOT } else { 0.0 };
        self.row + if self.rereads { snapshot + self.row * miss * rows as f32 } else { 0.0 }
    }

    /// A step of the draft model, once it has been measured.
    pub fn draft(&self) -> Option<f32> {
        let is_measured = self.draft_seconds.weight.min(self.step_seconds.weight) >= ENOUGH_STEPS;
        is_measured.then(|| self.draft_seconds.value / self.step_seconds.value)
    }

    pub fn record_draft(&mut self, time: Duration) {
        self.draft_seconds.add_time(time.as_secs_f32());
    }

    /// Fits the cost of a row to the difference from the step before, which the machine's drift hardly touches.
    pub fn record_step(&mut self, rows: usize, time: Duration) {
        let seconds = time.as_secs_f32();
        if let Some((last_rows, last_seconds)) = self.last.replace((rows, seconds)).filter(|last| last.0 != rows) {
            let expected = self.step(rows) / self.step(last_rows);
            let surprise = (seconds / last_seconds / expected).clamp(OUTLIER.recip(), OUTLIER);
            // How much the logarithm of that ratio grows with the cost of a row.
            let share = |rows: usize| (rows - 1) as f32 / self.step(rows);
            let slope = share(rows) - share(last_rows);
            self.evidence = (self.evidence * (1.0 - MEMORY.recip())).max(INERTIA) + slope * slope;
            self.row = (self.row + slope * libm::logf(surprise) / self.evidence).clamp(0.02, 1.0);
        }
        self.step_seconds.add_time(seconds / self.step(rows));
    }
}

/// The weights that every token meets, and those of the experts that one token chooses.
pub(super) fn weights_per_token(description: &Description) -> [f32; 2] {
    let (blueprint, mut weights) = (description.blueprint(), [0.0; 2]);
    for (index, link) in description.links().iter().enumerate() {
        let values = link.shape.iter().product::<usize>() as f32;
        if link.shape.len() == 3 {
            weights[1] += values * share_of_experts(blueprint);
        } else if link.role != Role::Table || blueprint.head.is_some_and(|head| head.weight.0 == index) {
            weights[0] += values;
        }
    }
    weights
}

fn share_of_experts(blueprint: &Blueprint) -> f32 {
    let experts = blueprint.layers.iter().find_map(Layer::experts);
    experts.map_or(1.0, |experts| experts.used as f32 / experts.count as f32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn costs_are_learned_from_noisy_steps_on_a_drifting_machine() {
        for (seed, (row, draft)) in (0..30).zip([(0.05, 0.1), (0.25, 0.3), (0.6, 0.8)].into_iter().cycle()) {
            let (mut random, mut costs) = (fastrand::Rng::with_seed(seed), CostModel::with_row(SHARED_ROW, false));
            assert_eq!(costs.draft(), None);
            for step in 0..200 {
                let rows = random.usize(1..=5);
                let mut time = |steps: f32| {
                    let disturbance = if step == 0 || random.u8(..40) == 0 { 10.0 } else { 1.0 };
                    let speed = (1.0 + step as f32 / 600.0) * (1.0 + 0.1 * random.f32());
                    Duration::from_secs_f32(0.04 * steps * speed * disturbance)
                };
                costs.record_draft(time(draft));
                costs.record_step(rows, time(1.0 + row * (rows - 1) as f32));
            }
            assert!((costs.row - row).abs() < 0.03 + 0.2 * row, "seed {seed}: {} for {row}", costs.row);
            assert!((costs.draft().unwrap() / draft - 1.0).abs() < 0.2, "seed {seed}: {:?}", costs.draft());
        }
    }
}
