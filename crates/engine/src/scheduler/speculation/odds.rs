//! Whether one more guess is worth checking: how often a job's guesses come true, and what a step yields.

/// Guesses of like confidence share a record.
const GRADES: usize = 10;
/// A grade's first estimate counts for this many outcomes.
const PRIOR: f32 = 3.0;
/// About this many of the latest outcomes count.
const MEMORY: f32 = 24.0;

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

/// The tokens that a step should yield, and its cost.
pub(super) struct Ledger {
    tokens: f32,
    cost: f32,
}

impl Ledger {
    /// A step that yields `tokens` for certain.
    pub fn new(tokens: usize, cost: f32) -> Self {
        Self { tokens: tokens as f32, cost }
    }

    /// Whether `chance` of one more token, at this cost, raises the step's rate.
    pub fn gains(&self, chance: f32, cost: f32) -> bool {
        chance * self.cost > cost * self.tokens
    }

    pub fn add(&mut self, chance: f32, cost: f32) {
        self.tokens += chance;
        self.cost += cost;
    }
}
