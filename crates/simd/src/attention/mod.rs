//! Attention over a KV cache that the caller owns, for many sequences at once.
//!
//! The query heads that share a KV head, over a few tokens, form a small matrix that is multiplied with each tile of
//! keys and values once (see [`block`]). Tiles and splits begin at fixed positions, and splits are merged first to last
//! whether one thread computed them or several, so a token's result does not depend on how the work was divided.

mod block;
mod state;

use std::ops::Range;

use packwise_gguf::TensorType;

use crate::Output;
use crate::kernels::BlockKernels;
pub use block::{attend, combine_rows};
pub use state::{PADDING, SoftmaxState};

/// Keys and values are read in tiles of this many positions.
pub const KV_TILE: usize = 32;
/// Threads may split a sequence at multiples of this position.
const SPLIT_POSITIONS: usize = 512;
/// About this many pairs of token and head share one pass over the cache.
const BLOCK_ROWS: usize = 96;

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Attention<'a> {
    pub heads: usize,
    pub kv_heads: usize,
    /// The width of a head's query and key.
    pub head_dim: usize,
    /// The width of a head's value and result, if it is not `head_dim`.
    pub value_dim: Option<usize>,
    /// The KV cache's type. Any supported type whose blocks fill a key and a value will do.
    pub kv_type: TensorType,
    /// Multiplies the scores.
    pub scale: f32,
    /// The sliding window: a token sees only the positions that are less than this far from its own.
    pub window: Option<usize>,
    /// Caps the scores at `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// Attention sinks: for each head, the score of an extra position whose value is zero.
    pub sinks: Option<&'a [f32]>,
    pub causal: bool,
    /// For each sequence, whether its queries also see all its later positions, as the tokens of an image may. The window
    /// still bounds the earlier ones. Sequences past the end of the list do not.
    pub sees_ahead: &'a [bool],
    /// Latent attention (MLA), where a position's value is the start of its key and is cached once. The cache's keys
    /// hold that part, and its values the rest of the key.
    pub latent: bool,
}

/// A sequence's part in a call: its last `tokens` positions out of `length`, all of which are already in the cache.
#[derive(Clone, Copy, Debug)]
pub struct Queries {
    pub tokens: usize,
    pub length: usize,
}

/// The keys and values of one head from some position on. Only positions below the sequence's length are read.
#[derive(Clone, Copy)]
pub struct KvTile<'a> {
    pub keys: &'a [u8],
    pub values: &'a [u8],
    /// The distance in bytes from one position's row to the next.
    pub stride: usize,
}

/// A KV cache, which attention reads a tile at a time.
pub trait KvCache: Sync {
    /// The [`KV_TILE`] positions from `tile * KV_TILE` on. Tiles that no query sees are not requested.
    fn tile(&self, sequence: usize, kv_head: usize, tile: usize) -> KvTile<'_>;

    /// The distance in bytes between rows of values, if it is not the tiles' `stride`.
    fn value_stride(&self) -> Option<usize> {
        None
    }
}

/// What all tasks of a call share.
pub struct AttentionArgs<'a> {
    pub shape: &'a Attention<'a>,
    pub queries: &'a [f32],
    pub cache: &'a dyn KvCache,
    pub blocks: &'a dyn BlockKernels,
}

/// Some tokens and query heads of one sequence against some of the positions of one KV head.
#[derive(Clone)]
pub struct AttentionTask {
    sequence: usize,
    kv_head: usize,
    heads: Range<usize>,
    /// The first token's row in the call.
    row: usize,
    /// The tokens' positions.
    tokens: Range<usize>,
    length: usize,
    positions: Range<usize>,
}

impl Attention<'_> {
    /// Causal attention with the usual scale. Set the fields for anything else.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize, kv_type: TensorType) -> Self {
        let scale = 1.0 / (head_dim as f32).sqrt();
        Self {
            heads,
            kv_heads,
            head_dim,
            value_dim: None,
            kv_type,
            scale,
            window: None,
            soft_cap: None,
            sinks: None,
            causal: true,
            sees_ahead: &[],
            latent: false,
        }
    }

    /// The width of a head's value and result.
    #[inline(always)]
    pub fn output_dim(&self) -> usize {
        self.value_dim.unwrap_or(self.head_dim)
    }

    /// The widths of a row of the cache's keys, and of its values.
    #[inline(always)]
    pub fn cached_dims(&self) -> [usize; 2] {
        let (key, value) = (self.head_dim, self.output_dim());
        if self.latent { [value, key - value] } else { [key, value] }
    }

    /// The number of query heads that share a KV head.
    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The positions that the token at `position` sees.
    #[inline(always)]
    fn visible(&self, sequence: usize, position: usize, length: usize) -> Range<usize> {
        let window = self.window.unwrap_or(usize::MAX);
        let end = match self.causal {
            _ if self.sees_ahead.get(sequence) == Some(&true) => length,
            true => position + 1,
            false => length.min(position.saturating_add(window)),
        };
        (position + 1).saturating_sub(window)..end
    }
}

impl AttentionTask {
    /// The tasks of a call. Each takes at most `max_heads` of the query heads that share a KV head.
    pub fn all(shape: &Attention, sequences: &[Queries], max_heads: usize) -> Vec<Self> {
        let (mut tasks, mut row, group) = (Vec::new(), 0, shape.group());
        let step = BLOCK_ROWS.div_ceil(group);
        for (sequence, &Queries { tokens, length }) in sequences.iter().enumerate() {
            assert!(tokens <= length, "a sequence has more queries than positions");
            for kv_head in 0..shape.kv_heads {
                for start in (0..tokens).step_by(step) {
                    let block = length - tokens + start..length.min(length - tokens + start + step);
                    let [first, last] = [block.start, block.end - 1].map(|at| shape.visible(sequence, at, length));
                    let positions = first.start..last.end;
                    tasks.extend((0..group).step_by(max_heads).map(|first| Self {
                        sequence,
                        kv_head,
                        heads: kv_head * group + first..kv_head * group + group.min(first + max_heads),
                        row: row + start,
                        tokens: block.clone(),
                        length,
                        positions: positions.clone(),
                    }));
                }
            }
            row += tokens;
        }
        tasks
    }

    /// The number of queries in the task: one for each token and head.
    pub fn queries(&self) -> usize {
        self.tokens.len() * self.heads.len()
    }

    pub fn positions(&self) -> usize {
        self.positions.len()
    }

    /// The task cut at every multiple of [`SPLIT_POSITIONS`].
    pub fn splits(&self) -> impl ExactSizeIterator<Item = Self> {
        let Range { start, end } = self.positions;
        (start / SPLIT_POSITIONS..end.div_ceil(SPLIT_POSITIONS)).map(move |split| Self {
            positions: start.max(split * SPLIT_POSITIONS)..end.min((split + 1) * SPLIT_POSITIONS),
            ..self.clone()
        })
    }

    /// Writes the task's results from its queries' softmax states.
    pub fn finish(&self, shape: &Attention, states: &mut [f32], out: Output) {
        let dim = shape.output_dim();
        for (index, state) in states.chunks_exact_mut(SoftmaxState::len(dim)).enumerate() {
            let (row, head) = (self.row + index / self.heads.len(), self.heads.start + index % self.heads.len());
            let values = SoftmaxState(state).finish(shape.sinks.map(|sinks| sinks[head]));
            out.write((row * shape.heads + head) * dim, &values[..dim]);
        }
    }
}
