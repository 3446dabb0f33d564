//! Whether one more guess is worth checking: how often a job's guesses come true, and what a row adds to a step.
//!
//! Costs are reckoned from the model's shape and not from a clock, so that a run can be repeated.

use packwise_arch::blueprint::{Blueprint, Layer};
use packwise_arch::{Description, Role};

/// Guesses of like confidence share a record.
const GRADES: usize = 10;
/// A grade's first estimate counts for this many outcomes.
const PRIOR: f32 = 3.0;
/// About this many of the latest outcomes count.
const MEMORY: f32 = 24.0;
/// What a further row costs, as a share of a step, where it meets the same weights as the first.
const SHARED_ROW: f32 = 0.3;
/// The same where it brings experts of its own.
const ROUTED_ROW: f32 = 0.9;
/// The copy of a recurrent state that a wrong guess would go back to.
const SNAPSHOT: f32 = 0.1;

/// How often something has come true lately.
#[derive(Clone, Copy)]
pub(super) struct Rate {
    pub value: f32,
    weight: f32,
}

impl Rate {
    pub fn new(value: f32) -> Self {
        Self { value, weight: PRIOR }
    }

    pub fn learn(&mut self, came_true: bool) {
        self.weight = (self.weight + 1.0).min(MEMORY);
        self.value += (f32::from(came_true) - self.value) / self.weight;
    }
}

/// One job's record, which corrects the confidence that a guess comes with.
pub(super) struct Odds([Rate; GRADES]);

impl Odds {
    pub fn new() -> Self {
        Self(std::array::from_fn(|grade| Rate::new((grade as f32 + 0.5) / GRADES as f32)))
    }

    pub fn of(&mut self, confidence: f32) -> &mut Rate {
        &mut self.0[((confidence * GRADES as f32) as usize).min(GRADES - 1)]
    }
}

/// What work costs, in steps of one token.
#[derive(Clone, Copy)]
pub(super) struct Prices {
    row: f32,
    /// Whether the model has a recurrent state, and so must read a step's tokens again after a wrong guess.
    rereads: bool,
}

impl Prices {
    pub fn new(description: &Description, rereads: bool) -> Self {
        let [shared, routed] = weights_per_token(description);
        Self { row: (SHARED_ROW * shared + ROUTED_ROW * routed) / (shared + routed), rereads }
    }

    /// A step of `rows` rows that yields `tokens` for certain.
    pub fn step(self, rows: usize, tokens: usize) -> Ledger {
        Ledger { tokens: tokens as f32, cost: 1.0 + self.row * rows.saturating_sub(1) as f32 }
    }

    /// Checking a guess that follows `rows` others of its job, of which `guesses` are guesses. `miss` is the chance
    /// that it is the first wrong one.
    pub fn guess(self, rows: usize, guesses: usize, miss: f32) -> f32 {
        let snapshot = if guesses == 0 { SNAPSHOT } else { 0.0 };
        self.row + if self.rereads { snapshot + self.row * miss * rows as f32 } else { 0.0 }
    }
}

/// The tokens that a step should yield, and its cost.
pub(super) struct Ledger {
    tokens: f32,
    cost: f32,
}

impl Ledger {
    /// Whether `chance` of one more token, at this cost, raises the step's rate.
    pub fn gains(&self, chance: f32, cost: f32) -> bool {
        chance * self.cost > cost * self.tokens
    }

    pub fn add(&mut self, chance: f32, cost: f32) {
        self.tokens += chance;
        self.cost += cost;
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
