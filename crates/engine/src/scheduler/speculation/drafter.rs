//! Draft tokens from a second model: a smaller draft model, or the main model's multi-token prediction (MTP) block.
//!
//! A job's sequence in the drafter holds only accepted tokens. Draft tokens go into a fork of it, which is dropped
//! after the step, so the drafter never rolls back and may be recurrent.

use packwise_arch::Description;
use packwise_gguf::{Gguf, Strings};

use super::DraftToken;
use super::costs::weights_per_token;
use crate::model::CHUNK_TOKENS;
use crate::runner::HiddenStates;
use crate::scheduler::prefix_cache::PrefixCache;
use crate::{Device, Error, Feed, Limits, Model, Options, Result, Sequence, Want};

/// A draft sequence that lags by more tokens than this is prefilled in every step, even if no drafts are wanted.
const MAX_LAG: usize = 64;

pub(super) struct Drafter {
    model: Model,
    prefix_cache: PrefixCache,
    memory: usize,
    /// The smaller of the two models' vocabulary sizes.
    shared_vocab_size: usize,
    /// The cost of its step relative to the main model's, estimated from their numbers of weights.
    pub estimated_cost: f32,
}

/// The drafter's state for one job.
pub(super) struct DraftSequence {
    sequence: Sequence,
    /// For MTP, the main model's final hidden states from position `first_state` on.
    states: Vec<f32>,
    first_state: usize,
    /// The fork that holds this step's draft tokens, and the MTP block's hidden state after the last of them.
    fork: Option<(Sequence, Vec<f32>)>,
}

/// A job's draft sequence, its accepted tokens, and its latest draft token in this step.
pub(super) type DraftRequest<'a> = (&'a mut DraftSequence, &'a [u32], Option<u32>);

impl Drafter {
    pub fn mtp(main: &mut Model, file: &Gguf, options: &Options, limits: Limits) -> Result<Self> {
        let description = Description::mtp(file)?.ok_or(Error::NoPredictor)?;
        let widths = [&description, main.description()].map(|model| model.blueprint().hidden);
        if widths[0] != widths[1] {
            return Err(Error::MtpWidth { block: widths[0], model: widths[1] });
        }
        let mut drafter = Self::new(main, file, description, options, limits)?;
        (main.hidden_states, drafter.model.hidden_states) =
            (Some(HiddenStates::default()), Some(HiddenStates::default()));
        Ok(drafter)
    }

    /// `file` holds a smaller model, or only an MTP block for this one.
    pub fn draft_model(
        main: &mut Model,
        [main_file, file]: [&Gguf; 2],
        options: &Options,
        limits: Limits,
    ) -> Result<Self> {
        let has_layers = file.tensors().iter().any(|tensor| tensor.name().starts_with("blk.0."));
        let mut load = || match Description::mtp(file)? {
            Some(_) if !has_layers => Self::mtp(main, file, options, limits),
            _ => Self::new(main, file, Description::from_gguf(file)?, options, limits),
        };
        let drafter = load().map_err(|error| Error::Draft(error.into()))?;
        if !drafter.model.has_logits() {
            return Err(Error::Draft(Error::NoLogits.into()));
        }
        let tokens = |file| Gguf::metadata(file).optional::<&Strings>("tokenizer.ggml.tokens").unwrap_or(None);
        if let (Some(ours), Some(theirs)) = (tokens(main_file), tokens(file)) {
            // Models of one family pad their vocabularies differently, and name a few special tokens differently.
            let matching = ours.iter().zip(theirs.iter()).filter(|(ours, theirs)| ours == theirs).count();
            if 10 * matching < 9 * ours.len() {
                return Err(Error::DraftVocabulary);
            }
        }
        Ok(drafter)
    }

    fn new(main: &Model, file: &Gguf, description: Description, options: &Options, limits: Limits) -> Result<Self> {
        let weights = |description| weights_per_token(description).iter().sum::<f32>();
        let estimated_cost = weights(&description) / weights(main.description());
        // On the CPU it borrows the main model's threads.
        let threads = if main.is_async() { options.threads } else { Some(1) };
        // It goes on the main model's device, with the same kernels.
        let options = Options { threads, exact: options.exact, kv_type: None, context: None, ..main.options.clone() };
        let model = Model::load_as(file, description, &options)?;
        let prefix_cache = PrefixCache::new(limits.prefixes, model.can_always_truncate());
        let shared_vocab_size = model.vocabulary().min(main.vocabulary());
        Ok(Self { model, prefix_cache, memory: limits.memory, shared_vocab_size, estimated_cost })
    }

    pub fn reload(&mut self, device: Device) -> Result<()> {
        while self.prefix_cache.evict() {}
        self.model.reload_or_fall_back(device)
    }

    /// Starts from the longest cached prefix of `tokens`.
    pub fn start_sequence(&mut self, tokens: &[u32]) -> DraftSequence {
        let saved =
            self.prefix_cache.longest_prefix(&tokens[..tokens.len() - 1], &Default::default(), std::iter::empty());
        let sequence = saved.unwrap_or_else(|| self.model.sequence());
        DraftSequence { sequence, states: Vec::new(), first_state: 0, fork: None }
    }

    pub fn save(&mut self, tokens: &[u32], draft_sequence: DraftSequence) {
        self.prefix_cache.save(tokens, draft_sequence.sequence);
    }

    /// Prefills a chunk if the draft sequence lags far behind `tokens`, and returns whether it can now draft `depth`
    /// tokens. `reserved_bytes` adds up the cache memory that this step's jobs may still allocate.
    pub fn catch_up(
        &mut self,
        main: &mut Model,
        draft_sequence: &mut DraftSequence,
        tokens: &[u32],
        depth: usize,
        reserved_bytes: &mut usize,
    ) -> Result<bool> {
        let lag = |draft_sequence: &DraftSequence| tokens.len().saturating_sub(draft_sequence.sequence.len());
        // The sequence grows, and then its fork copies its last page and its state.
        let growth = draft_sequence.sequence.bytes_to_extend(lag(draft_sequence))
            + self.model.sequence().bytes_to_extend(2 * depth);
        let fits = |model: &Model| model.usage().bytes + *reserved_bytes + growth <= self.memory;
        while !fits(&self.model) {
            if !self.prefix_cache.evict() {
                break;
            }
        }
        if !fits(&self.model) || tokens.len() + depth > self.model.context() {
            draft_sequence.states.clear();
            return Ok(false);
        }
        *reserved_bytes += growth;
        if lag(draft_sequence) > MAX_LAG {
            // The last token is left for drafting, which needs its logits.
            let end = draft_sequence.sequence.len() + (lag(draft_sequence) - 1).min(CHUNK_TOKENS);
            self.forward(main, &mut [(draft_sequence, &tokens[..end], None)], Want::Nothing)?;
        }
        Ok((1..=MAX_LAG).contains(&lag(draft_sequence)))
    }

    /// Drafts one more token for each job.
    pub fn draft_next(&mut self, main: &mut Model, requests: &mut [DraftRequest]) -> Result<Vec<DraftToken>> {
        self.forward(main, requests, Want::Last)
    }

    fn forward(&mut self, main: &mut Model, requests: &mut [DraftRequest], want: Want) -> Result<Vec<DraftToken>> {
        let (hidden, shared_vocab_size) = (self.model.description().blueprint().hidden, self.shared_vocab_size);
        let (mut inputs, mut given) = (Vec::new(), Vec::new());
        for (draft_sequence, tokens, last_draft) in requests.iter_mut() {
            let uncomputed = match (*last_draft, &draft_sequence.fork) {
                (Some(token), Some((_, state))) => {
                    given.extend_from_slice(state);
                    vec![token]
                }
                _ => {
                    draft_sequence.fork = None;
                    if self.model.hidden_states.is_some() {
                        draft_sequence.append_input_states(tokens.len(), hidden, &mut given);
                    }
                    tokens[draft_sequence.sequence.len()..].to_vec()
                }
            };
            let known_id = |id: u32| if (id as usize) < shared_vocab_size { id } else { 0 };
            inputs.push(uncomputed.into_iter().map(known_id).collect::<Vec<_>>());
        }
        if let Some(states) = &mut self.model.hidden_states {
            states.inputs = given;
        }

        let feeds = requests.iter_mut().zip(&inputs).map(|((draft_sequence, ..), tokens)| {
            Feed::new(draft_sequence.fork.as_mut().map_or(&mut draft_sequence.sequence, |(fork, _)| fork), tokens, want)
        });
        let (mut feeds, mut drafts) = (feeds.collect::<Vec<_>>(), Vec::new());
        main.lend_cpu(&mut self.model, |model| {
            model.forward_each(&mut feeds, None, |_, _, logits| {
                drafts.push(argmax_with_confidence(&logits[..shared_vocab_size]))
            })
        })?;

        let mut rows = 0;
        for ((draft_sequence, ..), tokens) in requests.iter_mut().zip(&inputs).filter(|_| want == Want::Last) {
            rows += tokens.len();
            let (_, state) = draft_sequence.fork.get_or_insert_with(|| (draft_sequence.sequence.clone(), Vec::new()));
            if let Some(states) = &self.model.hidden_states {
                states.outputs[(rows - 1) * hidden..][..hidden].clone_into(state);
            }
        }
        Ok(drafts)
    }
}

impl DraftSequence {
    pub fn discard_draft(&mut self) {
        self.fork = None;
    }

    /// Keeps the main model's final hidden states for the positions from `start` on, for as long as they are needed.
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

    /// Appends, for each uncomputed token before `end`, the main model's hidden state at the previous position. That is
    /// zeros where there is none: at position 0, and within a prompt that came from the prefix cache.
    fn append_input_states(&self, end: usize, hidden: usize, given: &mut Vec<f32>) {
        for position in self.sequence.len()..end {
            let row = position.checked_sub(self.first_state + 1);
            match row.and_then(|row| self.states.chunks_exact(hidden).nth(row)) {
                Some(state) => given.extend_from_slice(state),
                None => given.resize(given.len() + hidden, 0.0),
            }
        }
    }
}

/// The most likely token, with its probability among the top few.
fn argmax_with_confidence(logits: &[f32]) -> DraftToken {
    const TOP_K: usize = 8;
    let mut top = Vec::new();
    crate::sampler::likeliest(logits, TOP_K, &mut top);
    let (token, best) = top.iter().copied().max_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0))).unwrap_or_default();
    DraftToken { token, confidence: top.iter().map(|(_, logit)| libm::expf(logit - best)).sum::<f32>().recip() }
}
