//! Attention over a cache that the caller owns, for many sequences at once.
//!
//! The query heads of one KV head, over a few tokens, are a small matrix that meets each tile of keys and values once
//! (see [`block`]). Tiles and spans begin at fixed positions, and spans are merged first to last whether one thread
//! computed them or several, so a token's result does not depend on how the work was divided.

mod block;
mod state;

use std::cell::RefCell;
use std::ops::Range;

use packwise_gguf::TensorType;

use crate::isa::dispatch_floats;
use crate::pool::Output;
use crate::{Cpu, formats, grown};
use state::State;

/// Keys and values are read in tiles of this many positions.
pub const KV_TILE: usize = 32;
/// Threads may split a sequence at multiples of this position.
const SPAN: usize = 512;
/// About this many pairs of token and head share one pass over the cache.
const BLOCK_ROWS: usize = 96;

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Attention<'a> {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The type of the cache's rows. Any supported type whose blocks fill `head_dim` will do.
    pub kv_type: TensorType,
    /// Multiplies the scores.
    pub scale: f32,
    /// A token sees only this many positions, its own included. Needs `causal`.
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
    /// For each head, the score of an extra position whose value is zero.
    pub sinks: Option<&'a [f32]>,
    pub causal: bool,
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

pub trait KvCache: Sync {
    /// The [`KV_TILE`] positions from `tile * KV_TILE` on. Tiles that no query sees are not asked for.
    fn tile(&self, sequence: usize, kv_head: usize, tile: usize) -> KvTile<'_>;
}

/// Some tokens of one sequence against some of the positions of one KV head.
#[derive(Clone)]
struct Task {
    sequence: usize,
    kv_head: usize,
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
        Self { heads, kv_heads, head_dim, kv_type, scale, window: None, soft_cap: None, sinks: None, causal: true }
    }

    /// The number of query heads that share a KV head.
    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The positions that the token at `position` sees.
    #[inline(always)]
    fn visible(&self, position: usize, length: usize) -> Range<usize> {
        if self.causal {
            self.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
        } else {
            0..length
        }
    }

    fn tasks(&self, sequences: &[Queries]) -> Vec<Task> {
        let (mut tasks, mut row, step) = (Vec::new(), 0, BLOCK_ROWS.div_ceil(self.group()));
        for (sequence, &Queries { tokens, length }) in sequences.iter().enumerate() {
            assert!(tokens <= length, "a sequence has more queries than positions");
            for kv_head in 0..self.kv_heads {
                for start in (0..tokens).step_by(step) {
                    let block = length - tokens + start..length.min(length - tokens + start + step);
                    let positions = self.visible(block.start, length).start..self.visible(block.end - 1, length).end;
                    tasks.push(Task { sequence, kv_head, row: row + start, tokens: block, length, positions });
                }
            }
            row += tokens;
        }
        tasks
    }

    /// Writes a task's results from the states of its rows.
    fn finish(&self, task: &Task, states: &mut [f32], out: Output) {
        for (index, state) in states.chunks_exact_mut(State::len(self.head_dim)).enumerate() {
            let head = task.kv_head * self.group() + index % self.group();
            let values = State(state).finish(self.sinks.map(|sinks| sinks[head]));
            out.write(
                ((task.row + index / self.group()) * self.heads + head) * self.head_dim,
                &values[..self.head_dim],
            );
        }
    }
}

impl Task {
    /// The task cut at every multiple of [`SPAN`].
    fn spans(&self) -> impl ExactSizeIterator<Item = Self> {
        let Range { start, end } = self.positions;
        (start / SPAN..end.div_ceil(SPAN))
            .map(move |span| Self { positions: start.max(span * SPAN)..end.min((span + 1) * SPAN), ..self.clone() })
    }
}

impl Cpu {
    /// `queries` and `out` are `[tokens][heads][head_dim]`, with the tokens of one sequence after another's.
    pub fn attention(
        &mut self,
        shape: &Attention,
        queries: &[f32],
        sequences: &[Queries],
        cache: &dyn KvCache,
        out: &mut [f32],
    ) {
        let tokens: usize = sequences.iter().map(|sequence| sequence.tokens).sum();
        assert!(queries.len() == tokens * shape.heads * shape.head_dim && out.len() == queries.len());
        assert!(shape.kv_heads > 0 && shape.heads > 0 && shape.heads.is_multiple_of(shape.kv_heads));
        assert!(formats::supports(shape.kv_type) && shape.kv_type.row_bytes(shape.head_dim).is_some());
        assert!(shape.window.is_none_or(|window| window > 0 && shape.causal));
        assert!(shape.sinks.is_none_or(|sinks| sinks.len() == shape.heads));

        thread_local!(static SCRATCH: RefCell<[Vec<f32>; 3]> = RefCell::default());
        let (level, out, tasks) = (self.level, Output::new(out), shape.tasks(sequences));
        let state_len = State::len(shape.head_dim);
        let states_len = |task: &Task| task.tokens.len() * shape.group() * state_len;
        let attend = |span: &Task, states: &mut [f32], scratch: &mut Vec<f32>| {
            dispatch_floats!(level, |isa| block::attend(isa, level, shape, queries, cache, span, states, scratch));
        };
        let merge = |total: &mut [f32], part: &mut [f32]| {
            for (total, part) in total.chunks_exact_mut(state_len).zip(part.chunks_exact_mut(state_len)) {
                State(total).merge(State(part));
            }
        };

        // With few tasks, as in decoding, each span becomes a task. That takes memory for every span's states.
        let largest = tasks.iter().map(states_len).max().unwrap_or(0);
        let span_count: usize = tasks.iter().map(|task| task.spans().len()).sum();
        if tasks.len() < 4 * self.pool.threads() && span_count > tasks.len() && span_count * largest <= 1 << 22 {
            let spans: Vec<Task> = tasks.iter().flat_map(Task::spans).collect();
            let mut states = grown(&mut self.scratch[0], span_count * largest);
            self.pool.for_chunks(states, largest, |index, states| {
                let span = &spans[index];
                SCRATCH.with_borrow_mut(|[scratch, ..]| attend(span, &mut states[..states_len(span)], scratch));
            });
            for task in &tasks {
                let parts;
                (parts, states) = states.split_at_mut(task.spans().len() * largest);
                let (total, parts) = parts.split_at_mut(largest);
                let total = &mut total[..states_len(task)];
                parts.chunks_exact_mut(largest).for_each(|part| merge(total, part));
                shape.finish(task, total, out);
            }
            return;
        }
        self.pool.for_each(tasks.len(), |index| {
            let task = &tasks[index];
            SCRATCH.with_borrow_mut(|[scratch, total, part]| {
                let (total, part) = (grown(total, states_len(task)), grown(part, states_len(task)));
                for (index, span) in task.spans().enumerate() {
                    attend(&span, if index == 0 { total } else { part }, scratch);
                    if index > 0 {
                        merge(total, part);
                    }
                }
                shape.finish(task, total, out);
            });
        });
    }
}
