//! Speculation: a step also feeds guesses at the tokens to come, so that one reading of the weights can yield several.
//!
//! The client still chooses every token from the model's own logits, a row at a time, and the next row counts only if
//! it chose what was guessed. So guesses change no token, greedy or sampled. They only decide how many steps it takes.

mod costs;
mod drafter;
mod lookup;
mod odds;

use std::time::{Duration, Instant};

use packwise_gguf::Gguf;

use self::costs::{CostModel, FEWEST_TIMED_WEIGHTS, weights_per_token};
use self::drafter::{Drafter, Trunk};
use self::odds::{Ledger, Odds, Rate};
use super::running::Running;
use crate::{Limits, Model, Options, Result};

/// The most guesses for one job in one step.
const DEPTH: usize = 15;
/// Until its cost is measured, a second model is asked for a first guess while its guesses come true this often.
const TRUSTED: f32 = 0.6;
/// How fast, in each step that it is not asked, it regains that trust.
const FORGIVENESS: f32 = 0.01;

/// Where guesses come from.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Speculation {
    #[default]
    Off,
    /// What followed the same tokens earlier in the prompt or the answer.
    Ngram,
    /// The file's own block for multi-token prediction.
    Mtp,
    /// A smaller model with the same vocabulary.
    Draft(Gguf),
}

#[derive(Clone, Copy)]
struct Guess {
    token: u32,
    /// How likely its source takes it to be.
    confidence: f32,
}

/// One job's guesses, and its record.
pub(super) struct Draft {
    /// There may be one more than is checked. Whether that came true is learned for nothing.
    guesses: Vec<Guess>,
    /// How many of them the step feeds.
    pub checked: usize,
    /// The chance that all of those are right.
    chance: f32,
    odds: Odds,
    overall: Rate,
    trunk: Option<Trunk>,
}

impl Draft {
    pub fn new() -> Self {
        let overall = Rate::new(TRUSTED.midpoint(1.0));
        Self { guesses: Vec::new(), checked: 0, chance: 1.0, odds: Odds::new(), overall, trunk: None }
    }

    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        self.guesses[..self.checked].iter().map(|guess| guess.token)
    }

    /// Compares the guesses with the tokens that were then chosen, and forgets them. Returns how many of those that
    /// were checked came true.
    pub fn settle(&mut self, chosen: &[u32]) -> usize {
        let right = self.guesses.iter().zip(chosen).take_while(|(guess, token)| guess.token == **token).count();
        for (index, guess) in self.guesses.iter().enumerate().take(chosen.len().min(right + 1)) {
            self.odds.of(guess.confidence).learn(index < right);
            self.overall.learn(index < right);
        }
        let accepted = right.min(self.checked);
        self.guesses.clear();
        self.trunk.iter_mut().for_each(Trunk::drop_guesses);
        (self.checked, self.chance) = (0, 1.0);
        accepted
    }

    /// Keeps the model's final states of the positions from `start` on, for its prediction block.
    pub fn add_states(&mut self, start: usize, rows: &[f32], hidden: usize) {
        self.trunk.iter_mut().for_each(|trunk| trunk.add_states(start, rows, hidden));
    }

    /// The chance that all guesses are right with one more of these odds, and the cost of checking it.
    fn quote(&self, odds: f32, unread: usize, costs: &CostModel) -> (f32, f32) {
        (self.chance * odds, costs.guess(unread + self.checked, self.checked, self.chance * (1.0 - odds)))
    }

    /// Takes a guess, and says whether it is worth checking.
    fn offer(&mut self, guess: Guess, unread: usize, costs: &CostModel, ledger: &mut Ledger) -> bool {
        self.guesses.push(guess);
        let odds = self.odds.of(guess.confidence).value;
        let (chance, cost) = self.quote(odds, unread, costs);
        let gains = ledger.gains(chance, cost);
        if gains {
            ledger.add(chance, cost);
            (self.checked, self.chance) = (self.checked + 1, chance);
        }
        gains
    }
}

pub(super) struct Speculator {
    costs: CostModel,
    /// Whether the costs follow the clock.
    pub is_timed: bool,
    /// With none, guesses are looked up.
    drafter: Option<Drafter>,
}

impl Speculator {
    pub fn new(
        how: &Speculation,
        model: &mut Model,
        file: &Gguf,
        options: &Options,
        limits: Limits,
    ) -> Result<Option<Self>> {
        let drafter = match how {
            Speculation::Off => return Ok(None),
            // It is never asked for tokens.
            _ if !model.has_logits() => return Ok(None),
            Speculation::Ngram => None,
            Speculation::Mtp => Some(Drafter::predictor(model, file, options, limits)?),
            Speculation::Draft(draft) => Some(Drafter::model(model, [file, draft], options, limits)?),
        };
        let weights: f32 = weights_per_token(model.description()).iter().sum();
        let is_timed = !model.is_pinned() && weights >= FEWEST_TIMED_WEIGHTS;
        Ok(Some(Self { costs: CostModel::new(model.description(), model.is_recurrent()), is_timed, drafter }))
    }

    /// Learns from a step in which every job was generating.
    pub fn record_step(&mut self, rows: usize, time: Duration) {
        self.costs.record_step(rows, time);
    }

    /// Gives each job the guesses that are worth checking in this step. No job goes beyond `context` tokens.
    pub fn plan<C>(&mut self, model: &mut Model, jobs: &mut [Running<C>], context: usize) -> Result<()> {
        let costs = &mut self.costs;
        let yields = |job: &Running<C>| if job.is_generating() { 1 } else { job.share };
        let mut ledger = Ledger::new(jobs.iter().map(yields).sum(), costs.step(jobs.iter().map(|job| job.share).sum()));
        let depth = |job: &Running<C>| if job.is_generating() { DEPTH.min(context - job.tokens().len()) } else { 0 };
        let Some(drafter) = &mut self.drafter else {
            for job in jobs.iter_mut().filter(|job| depth(job) > 0) {
                let (depth, unread) = (depth(job), job.unread());
                let mut guesses = lookup::continuation(&job.job.tokens).take(depth);
                guesses.all(|guess| job.draft.offer(guess, unread, costs, &mut ledger));
            }
            return Ok(());
        };

        let (mut drafting, mut promised) = (Vec::new(), 0);
        for job in jobs {
            let (depth, tokens) = (depth(job), &job.job.tokens);
            let trunk = job.draft.trunk.get_or_insert_with(|| drafter.trunk(tokens));
            // A prediction block needs the state before each token, so it cannot run ahead of the model.
            let known = if depth > 0 { tokens } else { &tokens[..job.sequence.len()] };
            if drafter.follow(model, trunk, known, DEPTH, &mut promised)? && depth > 0 {
                drafting.push((job, depth));
            }
        }
        let measured_cost = costs.draft();
        let draft_cost = measured_cost.unwrap_or(drafter.estimated_cost);
        loop {
            drafting.retain_mut(|(job, depth)| {
                let (unread, draft) = (job.unread(), &mut job.draft);
                let (chance, cost) = draft.quote(draft.overall.value, unread, costs);
                let is_first = draft.checked == 0;
                let asks = (is_first && measured_cost.is_none() && chance > TRUSTED)
                    || ledger.gains(chance, cost + draft_cost);
                draft.overall.value += if is_first && !asks { FORGIVENESS } else { 0.0 };
                asks && draft.checked < *depth
            });
            if drafting.is_empty() {
                return Ok(());
            }
            ledger.add(0.0, draft_cost);
            let requests = drafting.iter_mut().filter_map(|(Running { job, draft, .. }, _)| {
                Some((draft.trunk.as_mut()?, &job.tokens[..], draft.guesses.last().map(|guess| guess.token)))
            });
            let start = self.is_timed.then(Instant::now);
            let mut guesses = drafter.guess(model, &mut requests.collect::<Vec<_>>())?.into_iter();
            if let Some(start) = start {
                costs.record_draft(start.elapsed());
            }
            drafting.retain_mut(|(job, _)| {
                let unread = job.unread();
                guesses.next().is_some_and(|guess| job.draft.offer(guess, unread, costs, &mut ledger))
            });
        }
    }

    /// Keeps what the drafter has read of a job that is over.
    pub fn save(&mut self, tokens: &[u32], draft: Draft) {
        if let (Some(drafter), Some(trunk)) = (&mut self.drafter, draft.trunk) {
            drafter.save(tokens, trunk);
        }
    }
}
