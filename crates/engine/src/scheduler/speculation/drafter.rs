//! Guesses from a second model: a smaller one, or the first one's own prediction block.
//!
//! A job's *trunk* holds only tokens that are certain. Guesses are fed to a fork of it, which is dropped after the
//! step, so the drafter never has to go back, whether it is recurrent or not.

use packwise_arch::Description;
use packwise_gguf::{Gguf, Strings};

use super::Guess;
use super::costs::weights_per_token;
use crate::model::CHUNK_TOKENS;
use crate::pass::States;
use crate::scheduler::prefixes::Prefixes;
use crate::{Error, Feed, Limits, Model, Options, Result, Sequence, Want};

/// A trunk that is this far behind reads on in every step, whether guesses are wanted or not.
const MOST_BEHIND: usize = 64;

pub(super) struct Drafter {
    model: Model,
    prefixes: Prefixes,
    memory: usize,
    /// Ids from here on are unknown to one of the two models.
    shared_ids: usize,
    /// One of its steps as a share of one of the main model's, by their numbers of weights.
    pub estimated_cost: f32,
}

/// What the drafter knows of one job.
pub(super) struct Trunk {
    sequence: Sequence,
    /// For a prediction block, the main model's final states from the position `first_state` on.
    states: Vec<f32>,
    first_state: usize,
    /// The fork that guesses are fed to, and the block's own state after the last of them.
    branch: Option<(Sequence, Vec<f32>)>,
}

/// A job's trunk, its certain tokens, and its last guess of this step.
pub(super) type Request<'a> = (&'a mut Trunk, &'a [u32], Option<u32>);

impl Drafter {
    pub fn predictor(main: &mut Model, file: &Gguf, options: &Options, limits: Limits) -> Result<Self> {
        let description = Description::mtp(file)?.ok_or(Error::NoPredictor)?;
        let mut drafter = Self::new(main, file, description, options, limits)?;
        (main.states, drafter.model.states) = (Some(States::default()), Some(States::default()));
        Ok(drafter)
    }

    pub fn model(main: &Model, [main_file, file]: [&Gguf; 2], options: &Options, limits: Limits) -> Result<Self> {
        let load = || Self::new(main, file, Description::from_gguf(file)?, options, limits);
        let drafter = load().map_err(|error| Error::Draft(error.into()))?;
        if !drafter.model.has_logits() {
            return Err(Error::Draft(Error::NoLogits.into()));
        }
        let tokens = |file| Gguf::metadata(file).optional::<&Strings>("tokenizer.ggml.tokens").unwrap_or(None);
        if let (Some(ours), Some(theirs)) = (tokens(main_file), tokens(file)) {
            // Models of one family pad their vocabularies differently, and name a few special tokens differently.
            let alike = ours.iter().zip(theirs.iter()).filter(|(ours, theirs)| ours == theirs).count();
            if 10 * alike < 9 * ours.len() {
                return Err(Error::DraftVocabulary);
            }
        }
        Ok(drafter)
    }

    fn new(main: &Model, file: &Gguf, description: Description, options: &Options, limits: Limits) -> Result<Self> {
        let weights = |description| weights_per_token(description).iter().sum::<f32>();
        let estimated_cost = weights(&description) / weights(main.description());
        let Options { threads, exact, device, .. } = *options;
        // On the CPU it borrows the main model's threads.
        let threads = if main.queues() { threads } else { Some(1) };
        let options = Options { threads, exact, device, ..Options::default() };
        let model = Model::load_as(file, description, &options)?;
        let prefixes = Prefixes::new(limits.prefixes, model.can_always_truncate());
        let shared_ids = model.vocabulary().min(main.vocabulary());
        Ok(Self { model, prefixes, memory: limits.memory, shared_ids, estimated_cost })
    }

    pub fn trunk(&mut self, tokens: &[u32]) -> Trunk {
        let saved = self.prefixes.longest(&tokens[..tokens.len() - 1], std::iter::empty());
        let sequence = saved.unwrap_or_else(|| self.model.sequence());
        Trunk { sequence, states: Vec::new(), first_state: 0, branch: None }
    }

    pub fn save(&mut self, tokens: &[u32], trunk: Trunk) {
        self.prefixes.save(tokens, trunk.sequence);
    }

    /// Reads on if the trunk is far behind `tokens`, and says whether it is near enough for `depth` guesses.
    /// `promised` counts the memory that the jobs of this step may still take.
    pub fn follow(
        &mut self,
        main: &mut Model,
        trunk: &mut Trunk,
        tokens: &[u32],
        depth: usize,
        promised: &mut usize,
    ) -> Result<bool> {
        let behind = |trunk: &Trunk| tokens.len().saturating_sub(trunk.sequence.len());
        // The trunk grows, and then its fork copies its last page and its state.
        let growth = trunk.sequence.bytes_to_extend(behind(trunk)) + self.model.sequence().bytes_to_extend(2 * depth);
        while self.model.usage().bytes + *promised + growth > self.memory && self.prefixes.evict() {}
        if self.model.usage().bytes + *promised + growth > self.memory || tokens.len() + depth > self.model.context() {
            trunk.states.clear();
            return Ok(false);
        }
        *promised += growth;
        if behind(trunk) > MOST_BEHIND {
            // The last token is left, for its logits.
            let end = trunk.sequence.len() + (behind(trunk) - 1).min(CHUNK_TOKENS);
            self.forward(main, &mut [(trunk, &tokens[..end], None)], Want::Nothing)?;
        }
        Ok((1..=MOST_BEHIND).contains(&behind(trunk)))
    }

    /// One more guess for each job.
    pub fn guess(&mut self, main: &mut Model, requests: &mut [Request]) -> Result<Vec<Guess>> {
        self.forward(main, requests, Want::Last)
    }

    fn forward(&mut self, main: &mut Model, requests: &mut [Request], want: Want) -> Result<Vec<Guess>> {
        let (hidden, shared_ids) = (self.model.description().blueprint().hidden, self.shared_ids);
        let (mut inputs, mut given) = (Vec::new(), Vec::new());
        for (trunk, tokens, last_guess) in requests.iter_mut() {
            let unread = match (*last_guess, &trunk.branch) {
                (Some(token), Some((_, state))) => {
                    given.extend_from_slice(state);
                    vec![token]
                }
                _ => {
                    trunk.branch = None;
                    if self.model.states.is_some() {
                        trunk.give_states(tokens.len(), hidden, &mut given);
                    }
                    tokens[trunk.sequence.len()..].to_vec()
                }
            };
            inputs
                .push(unread.into_iter().map(|id| if (id as usize) < shared_ids { id } else { 0 }).collect::<Vec<_>>());
        }
        if let Some(states) = &mut self.model.states {
            states.given = given;
        }

        let feeds = requests.iter_mut().zip(&inputs).map(|((trunk, ..), tokens)| {
            Feed::new(trunk.branch.as_mut().map_or(&mut trunk.sequence, |(fork, _)| fork), tokens, want)
        });
        let (mut feeds, mut guesses) = (feeds.collect::<Vec<_>>(), Vec::new());
        main.host(&mut self.model, |model| {
            model.forward_each(&mut feeds, None, |_, _, logits| guesses.push(likeliest(&logits[..shared_ids])))
        })?;

        let mut rows = 0;
        for ((trunk, ..), tokens) in requests.iter_mut().zip(&inputs).filter(|_| want == Want::Last) {
            rows += tokens.len();
            let (_, state) = trunk.branch.get_or_insert_with(|| (trunk.sequence.clone(), Vec::new()));
            if let Some(states) = &self.model.states {
                states.made[(rows - 1) * hidden..][..hidden].clone_into(state);
            }
        }
        Ok(guesses)
    }
}

impl Trunk {
    pub fn drop_guesses(&mut self) {
        self.branch = None;
    }

    /// Keeps the main model's final states of the positions from `start` on, for as long as they are needed.
    pub fn add_states(&mut self, start: usize, rows: &[f32], hidden: usize) {
        match start.checked_sub(self.first_state).filter(|earlier| earlier * hidden <= self.states.len()) {
            Some(earlier) => self.states.truncate(earlier * hidden),
            None => (self.first_state, self.states) = (start, Vec::new()),
        }
        self.states.extend_from_slice(rows);
        let used = self.sequence.len().saturating_sub(self.first_state + 1).min(self.states.len() / hidden);
        self.states.drain(..used * hidden);
        self.first_state += used;
    }

    /// For each unread token before `end`, the state before it. That is zeros where the main model has shown none:
    /// at the start, and where it took a prompt from its cache.
    fn give_states(&self, end: usize, hidden: usize, given: &mut Vec<f32>) {
        for position in self.sequence.len()..end {
            let row = position.checked_sub(self.first_state + 1);
            match row.and_then(|row| self.states.chunks_exact(hidden).nth(row)) {
                Some(state) => given.extend_from_slice(state),
                None => given.resize(given.len() + hidden, 0.0),
            }
        }
    }
}

/// The likeliest token, with its probability among the few that come close.
fn likeliest(logits: &[f32]) -> Guess {
    const RIVALS: usize = 8;
    let mut top = Vec::new();
    crate::sampler::likeliest(logits, RIVALS, &mut top);
    let (token, best) = top.iter().copied().max_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0))).unwrap_or_default();
    Guess { token, confidence: top.iter().map(|(_, logit)| libm::expf(logit - best)).sum::<f32>().recip() }
}
