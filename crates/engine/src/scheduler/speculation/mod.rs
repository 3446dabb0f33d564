//! Speculative decoding: a step also verifies draft tokens, so one pass over the weights can yield several tokens.
//!
//! The client still samples every token from the main model's logits, a row at a time, and a draft token is accepted
//! only if it equals the sample. So drafts change no token, greedy or sampled, only the number of steps.

mod acceptance;
mod costs;
mod drafter;
mod ngram;

use std::time::{Duration, Instant};

use packwise_gguf::Gguf;

use self::acceptance::{AcceptanceByConfidence, AcceptanceRate, StepBudget};
use self::costs::{CostModel, MIN_TIMED_WEIGHTS, weights_per_token};
use self::drafter::{DraftSequence, Drafter};
use super::running::Running;
use crate::{Limits, Model, Options, Result};

/// The most draft tokens for one job in one step.
const MAX_DRAFT_TOKENS: usize = 15;
/// Until its cost is measured, a drafter is asked for a first token while its acceptance rate is above this.
const MIN_ACCEPTANCE_RATE: f32 = 0.6;
/// Added to the acceptance rate in each step that skips the drafter, so that it is eventually tried again.
const RECOVERY_RATE: f32 = 0.01;

/// The source of draft tokens for speculative decoding.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Speculation {
    #[default]
    Off,
    /// Prompt lookup: what followed the same tokens earlier in the prompt or the answer.
    Ngram,
    /// The file's own multi-token prediction (MTP) block.
    Mtp,
    /// A smaller draft model with the same vocabulary.
    Draft(Gguf),
}

#[derive(Clone, Copy)]
struct DraftToken {
    token: u32,
    /// The drafter's estimate of the probability that it is accepted.
    confidence: f32,
}

/// One job's draft tokens for this step, and its acceptance rates.
pub(super) struct Draft {
    /// There may be one more than is verified. Comparing it with the sample updates the acceptance rates for free.
    proposed: Vec<DraftToken>,
    /// How many of them go into the forward pass.
    pub num_verified: usize,
    /// The probability that all of those are accepted.
    probability: f32,
    by_confidence: AcceptanceByConfidence,
    overall: AcceptanceRate,
    draft_sequence: Option<DraftSequence>,
}

impl Draft {
    pub fn new() -> Self {
        let overall = AcceptanceRate::new(MIN_ACCEPTANCE_RATE.midpoint(1.0));
        Self {
            proposed: Vec::new(),
            num_verified: 0,
            probability: 1.0,
            by_confidence: AcceptanceByConfidence::new(),
            overall,
            draft_sequence: None,
        }
    }

    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        self.proposed[..self.num_verified].iter().map(|candidate| candidate.token)
    }

    /// Compares the draft tokens with the sampled ones, updates the acceptance rates and clears the draft. Returns how
    /// many of the verified tokens were accepted.
    pub fn verify(&mut self, sampled: &[u32]) -> usize {
        let num_matching =
            self.proposed.iter().zip(sampled).take_while(|(candidate, token)| candidate.token == **token).count();
        for (index, candidate) in self.proposed.iter().enumerate().take(sampled.len().min(num_matching + 1)) {
            self.by_confidence.bucket_mut(candidate.confidence).record(index < num_matching);
            self.overall.record(index < num_matching);
        }
        let accepted = num_matching.min(self.num_verified);
        self.proposed.clear();
        self.draft_sequence.iter_mut().for_each(DraftSequence::discard_draft);
        (self.num_verified, self.probability) = (0, 1.0);
        accepted
    }

    /// Keeps the model's final hidden states for the positions from `start` on, for its MTP block.
    pub fn add_states(&mut self, start: usize, rows: &[f32], hidden: usize) {
        self.draft_sequence.iter_mut().for_each(|draft_sequence| draft_sequence.add_states(start, rows, hidden));
    }

    /// For one more draft token with this acceptance rate: the probability that the whole draft is accepted, and the
    /// cost of verifying the token.
    fn evaluate(&self, acceptance_rate: f32, num_uncomputed: usize, costs: &CostModel) -> (f32, f32) {
        let reject_probability = self.probability * (1.0 - acceptance_rate);
        let cost = costs.verify_cost(num_uncomputed + self.num_verified, self.num_verified, reject_probability);
        (self.probability * acceptance_rate, cost)
    }

    /// Appends a draft token, and returns whether it is worth verifying.
    fn try_add(
        &mut self,
        candidate: DraftToken,
        num_uncomputed: usize,
        costs: &CostModel,
        budget: &mut StepBudget,
    ) -> bool {
        self.proposed.push(candidate);
        let acceptance_rate = self.by_confidence.bucket_mut(candidate.confidence).value;
        let (probability, cost) = self.evaluate(acceptance_rate, num_uncomputed, costs);
        let is_worthwhile = budget.is_worthwhile(probability, cost);
        if is_worthwhile {
            budget.add(probability, cost);
            (self.num_verified, self.probability) = (self.num_verified + 1, probability);
        }
        is_worthwhile
    }
}

pub(super) struct Speculator {
    costs: CostModel,
    /// Whether the costs are updated from measured times.
    pub is_timed: bool,
    /// `None` for n-gram drafting.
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
            // An embedding model never decodes.
            _ if !model.has_logits() => return Ok(None),
            Speculation::Ngram => None,
            Speculation::Mtp => Some(Drafter::mtp(model, file, options, limits)?),
            Speculation::Draft(draft) => Some(Drafter::draft_model(model, [file, draft], options, limits)?),
        };
        let weights: f32 = weights_per_token(model.description()).iter().sum();
        let is_timed = !model.is_pinned() && weights >= MIN_TIMED_WEIGHTS;
        Ok(Some(Self { costs: CostModel::new(model.description(), model.is_recurrent()), is_timed, drafter }))
    }

    /// Loads any drafter again, on the device that the model has been reloaded on.
    pub fn follow(&mut self, model: &Model) -> Result<()> {
        self.costs = CostModel::new(model.description(), model.is_recurrent());
        self.drafter.as_mut().map_or(Ok(()), |drafter| drafter.reload(model.options.device))
    }

    /// Records the time of a step in which every job was decoding.
    pub fn record_step(&mut self, rows: usize, time: Duration) {
        self.costs.record_step(rows, time);
    }

    /// Gives each job the draft tokens that are worth verifying in this step, up to a length of `context`.
    pub fn propose<C>(&mut self, model: &mut Model, jobs: &mut [Running<C>], context: usize) -> Result<()> {
        let costs = &mut self.costs;
        let certain_tokens = |job: &Running<C>| if job.is_decoding() { 1 } else { job.num_scheduled };
        let num_scheduled = jobs.iter().map(|job| job.num_scheduled).sum();
        let mut budget = StepBudget::new(jobs.iter().map(certain_tokens).sum(), costs.step_cost(num_scheduled));
        let depth =
            |job: &Running<C>| if job.is_decoding() { MAX_DRAFT_TOKENS.min(context - job.tokens().len()) } else { 0 };
        let Some(drafter) = &mut self.drafter else {
            for job in jobs.iter_mut().filter(|job| depth(job) > 0) {
                let (depth, num_uncomputed) = (depth(job), job.num_uncomputed());
                for candidate in ngram::continuation(&job.job.tokens).take(depth) {
                    if !job.draft.try_add(candidate, num_uncomputed, costs, &mut budget) {
                        break;
                    }
                }
            }
            return Ok(());
        };

        let (mut drafting, mut reserved_bytes) = (Vec::new(), 0);
        for job in jobs {
            let (depth, tokens) = (depth(job), &job.job.tokens);
            let draft_sequence = job.draft.draft_sequence.get_or_insert_with(|| drafter.start_sequence(tokens));
            // MTP needs the main model's hidden state before each token, so it cannot prefill ahead of that model.
            let known = if depth > 0 { tokens } else { &tokens[..job.sequence.len()] };
            if drafter.catch_up(model, draft_sequence, known, MAX_DRAFT_TOKENS, &mut reserved_bytes)? && depth > 0 {
                drafting.push((job, depth));
            }
        }
        let measured_cost = costs.draft_cost();
        let draft_cost = measured_cost.unwrap_or(drafter.estimated_cost);
        loop {
            drafting.retain_mut(|(job, depth)| {
                let (num_uncomputed, draft) = (job.num_uncomputed(), &mut job.draft);
                let (probability, cost) = draft.evaluate(draft.overall.value, num_uncomputed, costs);
                let is_first = draft.num_verified == 0;
                let wants_draft = (is_first && measured_cost.is_none() && probability > MIN_ACCEPTANCE_RATE)
                    || budget.is_worthwhile(probability, cost + draft_cost);
                if is_first && !wants_draft {
                    draft.overall.value += RECOVERY_RATE;
                }
                wants_draft && draft.num_verified < *depth
            });
            if drafting.is_empty() {
                return Ok(());
            }
            budget.add(0.0, draft_cost);
            let requests = drafting.iter_mut().filter_map(|(Running { job, draft, .. }, _)| {
                Some((
                    draft.draft_sequence.as_mut()?,
                    &job.tokens[..],
                    draft.proposed.last().map(|candidate| candidate.token),
                ))
            });
            let start = self.is_timed.then(Instant::now);
            let mut proposed = drafter.draft_next(model, &mut requests.collect::<Vec<_>>())?.into_iter();
            if let Some(start) = start {
                costs.record_draft(start.elapsed());
            }
            drafting.retain_mut(|(job, _)| {
                let num_uncomputed = job.num_uncomputed();
                proposed
                    .next()
                    .is_some_and(|candidate| job.draft.try_add(candidate, num_uncomputed, costs, &mut budget))
            });
        }
    }

    /// Saves a finished job's draft sequence in the drafter's prefix cache.
    pub fn save(&mut self, tokens: &[u32], draft: Draft) {
        if let (Some(drafter), Some(draft_sequence)) = (&mut self.drafter, draft.draft_sequence) {
            drafter.save(tokens, draft_sequence);
        }
    }
}
