//! A loaded model, and the cutting of a batch into chunks.

use std::sync::Arc;

use packwise_arch::Description;
use packwise_arch::blueprint::Pooling;
use packwise_gguf::Gguf;

use crate::backend::{Backend, Buffer, CpuBackend, Plan};
use crate::cache::{Cache, Layout};
use crate::pass::{Pass, States};
use crate::{Device, Error, Observer, Options, Result, Sequence, Usage};

/// The most tokens that pass through the layers together. It bounds the buffers, whatever the prompt's length.
pub(crate) const CHUNK_TOKENS: usize = 256;
/// The most rows of logits that exist at once. One row can be a megabyte.
const LOGIT_ROWS: usize = 32;

/// Which tokens' logits a [`Feed`] asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Want {
    Nothing,
    Last,
    All,
}

/// Tokens to add to a sequence.
#[derive(Debug)]
#[non_exhaustive]
pub struct Feed<'a> {
    pub sequence: &'a mut Sequence,
    pub tokens: &'a [u32],
    pub want: Want,
}

impl<'a> Feed<'a> {
    pub fn new(sequence: &'a mut Sequence, tokens: &'a [u32], want: Want) -> Self {
        Self { sequence, tokens, want }
    }

    /// Asks for the logits of the token that follows.
    pub fn last(sequence: &'a mut Sequence, tokens: &'a [u32]) -> Self {
        Self::new(sequence, tokens, Want::Last)
    }
}

/// A model ready to run. Its weights stay in the mapped file.
pub struct Model {
    description: Description,
    context: usize,
    cache: Arc<Cache>,
    backend: Box<dyn Backend>,
    plan: Plan,
    /// For each of the plan's wanted rows, its feed and its position.
    owners: Vec<(usize, usize)>,
    logits: Vec<f32>,
    /// If set, each call leaves every token's final state here.
    pub(crate) states: Option<States>,
}

/// What a forward pass reports as it goes.
pub(crate) enum Progress<'a> {
    /// Logits are on their way. On a GPU, there is time for other work until they come.
    Queued,
    /// Rows of logits, in the feeds' order, and for each its feed's index and its position in that sequence.
    Rows(&'a [(usize, usize)], &'a [f32]),
}

impl Model {
    /// Checks the file against its architecture. For the CPU, no weights are read or copied.
    pub fn load(file: &Gguf, options: &Options) -> Result<Self> {
        let description = crate::adapter::attach(Description::from_gguf(file)?, options)?;
        Self::load_as(file, description, options)
    }

    pub(crate) fn load_as(file: &Gguf, description: Description, options: &Options) -> Result<Self> {
        let blueprint = description.blueprint();
        let context = options.context.unwrap_or(blueprint.context);
        if blueprint.embedding.positions.is_some() && context > blueprint.context {
            return Err(Error::Positions { asked: context, learned: blueprint.context });
        }
        let layout = Layout::new(blueprint, options.cache_type())?;
        let backend: Box<dyn Backend> = match options.device {
            #[cfg(feature = "gpu")]
            Device::Gpu => crate::backend::gpu::open(file, &description, &layout, context, options)?,
            #[cfg(not(feature = "gpu"))]
            Device::Gpu => return Err(Error::BuiltWithoutGpu),
            Device::Auto | Device::Cpu => Box::new(CpuBackend::new(file, &description, &layout, context, options)?),
        };
        let (cache, plan) = (Cache::new(layout), Plan::default());
        Ok(Self { description, context, cache, backend, plan, owners: Vec::new(), logits: Vec::new(), states: None })
    }

    pub fn description(&self) -> &Description {
        &self.description
    }

    /// The length of a row of logits.
    pub fn vocabulary(&self) -> usize {
        self.description.blueprint().vocabulary
    }

    /// The most tokens that one sequence may hold.
    pub fn context(&self) -> usize {
        self.context
    }

    pub fn threads(&self) -> usize {
        self.backend.threads()
    }

    /// Where the model runs, in words for the user.
    pub fn device(&self) -> String {
        self.backend.device()
    }

    /// The paths that have proved fastest on the CPU so far, as entries of `PACKWISE_TUNING`.
    pub fn tuning(&mut self) -> Vec<String> {
        self.backend.cpu().map(|cpu| cpu.tuning()).unwrap_or_default()
    }

    /// Whether no choice may depend on a clock.
    pub(crate) fn is_pinned(&mut self) -> bool {
        self.backend.cpu().is_some_and(|cpu| cpu.is_pinned())
    }

    pub(crate) fn is_recurrent(&self) -> bool {
        self.cache.layout.state_values > 0
    }

    pub(crate) fn queues(&self) -> bool {
        self.backend.queues()
    }

    /// Runs `work` on a guest that has this model's threads, working memory and choice of paths meanwhile.
    pub(crate) fn host<R>(&mut self, guest: &mut Self, work: impl FnOnce(&mut Self) -> R) -> R {
        let mut swap = |guest: &mut Self| {
            if let (Some(ours), Some(theirs)) = (self.backend.cpu(), guest.backend.cpu()) {
                std::mem::swap(ours, theirs);
            }
        };
        swap(guest);
        let result = work(guest);
        swap(guest);
        result
    }

    /// False for an encoder, which can only [`embed`](Self::embed).
    pub fn has_logits(&self) -> bool {
        self.description.blueprint().head.is_some()
    }

    /// Whether a sequence can always be truncated. If not, keep clones at the places you may go back to.
    pub fn can_always_truncate(&self) -> bool {
        !self.is_recurrent() && self.cache.layout.pages.iter().all(|kind| kind.window.is_none())
    }

    /// A new, empty sequence. It holds no memory yet.
    pub fn sequence(&self) -> Sequence {
        Sequence::new(&self.cache)
    }

    /// The cache memory that all sequences hold now.
    pub fn usage(&self) -> Usage {
        self.cache.usage()
    }

    /// Adds each feed's tokens to its sequence, and returns the wanted rows of logits, in the feeds' order.
    ///
    /// After an error no sequence has changed, except that after a GPU's failure the model runs no more.
    pub fn forward(&mut self, feeds: &mut [Feed]) -> Result<&[f32]> {
        let mut logits = std::mem::take(&mut self.logits);
        logits.clear();
        let outcome = self.forward_each(feeds, None, |_, _, row| logits.extend_from_slice(row));
        self.logits = logits;
        outcome.map(|()| &self.logits[..])
    }

    /// Like [`forward`](Self::forward), but passes each row of logits to `receive` with its feed's index and its
    /// position in the sequence, so that they need never all be in memory.
    pub fn forward_each(
        &mut self,
        feeds: &mut [Feed],
        observer: Option<&mut (dyn Observer + '_)>,
        mut receive: impl FnMut(usize, usize, &[f32]),
    ) -> Result<()> {
        let vocabulary = self.vocabulary();
        self.forward_reporting(feeds, observer, &mut |progress| {
            if let Progress::Rows(owners, logits) = progress {
                for (&(feed, position), row) in owners.iter().zip(logits.chunks_exact(vocabulary)) {
                    receive(feed, position, row);
                }
            }
        })
    }

    pub(crate) fn forward_reporting(
        &mut self,
        feeds: &mut [Feed],
        observer: Option<&mut (dyn Observer + '_)>,
        report: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let head = self.description.blueprint().head.ok_or(Error::NoLogits)?;
        self.run(feeds, observer, &mut |pass, owners| {
            for (group, owners) in owners.chunks(LOGIT_ROWS).enumerate() {
                pass.head(&head, group * LOGIT_ROWS..group * LOGIT_ROWS + owners.len());
                pass.backend.submit();
                report(Progress::Queued);
                report(Progress::Rows(owners, pass.backend.read(Buffer::Logits)));
            }
        })
    }

    /// One vector for each text, pooled from the final states as the model says, or else the last token's.
    /// The vectors are not normalized.
    pub fn embed(&mut self, texts: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        let blueprint = self.description.blueprint();
        let (hidden, pooling) = (blueprint.hidden, blueprint.pooling.unwrap_or(Pooling::Last));
        texts.iter().try_for_each(|text| self.check(0, text, Want::Last))?;
        let mut pooled = vec![vec![0.0; hidden]; texts.len()];
        let mut first = 0;
        while first < texts.len() {
            // Short texts share a chunk, and give their pages back before the next ones begin.
            let lengths =
                texts[first..].iter().scan(0, |total, text| Some(*total + text.len()).inspect(|&sum| *total = sum));
            let group = &texts[first..][..lengths.take_while(|&total| total <= CHUNK_TOKENS).count().max(1)];
            let mut sequences = vec![self.sequence(); group.len()];
            let want = if pooling == Pooling::Last { Want::Last } else { Want::All };
            let mut feeds: Vec<Feed> =
                sequences.iter_mut().zip(group).map(|(seq, text)| Feed::new(seq, text, want)).collect();
            self.run(&mut feeds, None, &mut |pass, owners| {
                for (&(text, position), state) in
                    owners.iter().zip(pass.backend.read(Buffer::Stream).chunks_exact(hidden))
                {
                    let weight = match pooling {
                        Pooling::Mean => (group[text].len() as f32).recip(),
                        Pooling::First if position > 0 => continue,
                        Pooling::First | Pooling::Last => 1.0,
                    };
                    pooled[first + text].iter_mut().zip(state).for_each(|(sum, value)| *sum += weight * value);
                }
            })?;
            first += group.len();
        }
        Ok(pooled)
    }

    pub(crate) fn check(&self, fed: usize, tokens: &[u32], want: Want) -> Result<()> {
        let vocabulary = self.vocabulary();
        if tokens.is_empty() && want == Want::Last {
            return Err(Error::NoTokens);
        }
        if fed + tokens.len() > self.context {
            return Err(Error::Context { tokens: fed + tokens.len(), context: self.context });
        }
        let outside = tokens.iter().find(|&&token| token as usize >= vocabulary);
        outside.map_or(Ok(()), |&token| Err(Error::Token { token, vocabulary }))
    }

    /// Runs the layers over each chunk, then lets `finish` take the chunk's wanted rows from the stream.
    fn run(
        &mut self,
        feeds: &mut [Feed],
        mut observer: Option<&mut (dyn Observer + '_)>,
        finish: &mut Finish,
    ) -> Result<()> {
        for feed in feeds.iter() {
            if !feed.sequence.belongs_to(&self.cache) {
                return Err(Error::ForeignSequence);
            }
            self.check(feed.sequence.len(), feed.tokens, feed.want)?;
        }
        self.states.iter_mut().for_each(|states| states.made.clear());
        let mut left: usize = feeds.iter().map(|feed| feed.tokens.len()).sum();
        // Where tokens also see those after them, a text cannot be cut.
        let limit = if self.description.blueprint().is_causal() { CHUNK_TOKENS } else { left };
        let (mut feed, mut fed) = (0, 0);
        while left > 0 {
            // Even chunks spare a prompt just over the limit from reading all the weights again for a few tokens.
            let size = left.div_ceil(left.div_ceil(limit)).next_multiple_of(crate::PAGE_TOKENS).min(limit).min(left);
            self.plan.clear();
            self.owners.clear();
            while self.plan.tokens.len() < size {
                fed += self.add_to_plan(feed, &mut feeds[feed], fed, size - self.plan.tokens.len());
                if fed == feeds[feed].tokens.len() {
                    (feed, fed) = (feed + 1, 0);
                }
            }
            left -= size;
            let Self { backend, description, cache, plan, owners, states, .. } = self;
            let (backend, layout, observer) = (backend.as_mut(), &cache.layout, observer.as_deref_mut());
            let mut pass = Pass { backend, description, layout, plan, observer, states: states.as_mut() };
            pass.body();
            if !owners.is_empty() {
                finish(&mut pass, owners);
            }
            pass.backend.end()?;
        }
        Ok(())
    }

    /// Adds up to `room` of a feed's tokens after the first `fed`, and returns how many.
    fn add_to_plan(&mut self, index: usize, feed: &mut Feed, fed: usize, room: usize) -> usize {
        let count = room.min(feed.tokens.len() - fed);
        if count == 0 {
            return 0;
        }
        let first_wanted = match feed.want {
            Want::All => 0,
            Want::Last if fed + count == feed.tokens.len() => count - 1,
            Want::Last | Want::Nothing => count,
        };
        let (row, position) = (self.plan.tokens.len(), feed.sequence.len());
        self.plan.wanted.extend(row + first_wanted..row + count);
        self.owners.extend((first_wanted..count).map(|token| (index, position + token)));
        feed.sequence.extend(&feed.tokens[fed..fed + count], &mut self.plan, self.backend.as_mut());
        count
    }
}

type Finish<'a> = dyn FnMut(&mut Pass, &[(usize, usize)]) + 'a;
