//! The product with a few tokens, where memory and arithmetic weigh about the same and so must overlap.
//!
//! Weights arrive as they do for one token. Two slices of codes at a time are held in registers while a loop takes
//! the tokens past them, so one copy of the code serves any number of tokens.

use std::marker::PhantomData;

use super::inputs::{CHUNK, Chunk};
use super::stream::{Block, Slice};
use super::task::Task;
use super::{FEW_TOKENS, each_block};
use crate::formats::{Format, Sink, unroll};
use crate::isa::{Floats, Ints, Isa, MAX_LANES};

/// What one token has added up so far.
#[derive(Clone, Copy)]
struct Tally<I: Isa> {
    /// Within the present span.
    sum: I::Ints,
    total: I::Floats,
}

/// Multiplies one block by every token.
struct Multiplier<'a, F, I: Isa> {
    block: Block<I>,
    chunks: &'a [Chunk],
    tallies: &'a mut [Tally<I>],
    /// Slices that have not been multiplied yet.
    held: [Option<Slice<I>>; 2],
    format: PhantomData<F>,
}

/// There is always a token. A loop that is written to test at its end spares the compiler from rewriting it so, which
/// in a function of this size takes long.
macro_rules! each_token {
    ($multiplier:ident, |$chunk:ident, $tally:ident| $body:block) => {
        let mut token = 0;
        loop {
            let ($chunk, $tally) = (&$multiplier.chunks[token], &mut $multiplier.tallies[token]);
            $body
            token += 1;
            if token == $multiplier.chunks.len() {
                break;
            }
        }
    };
}

impl<F: Format, I: Isa> Sink<I> for Multiplier<'_, F, I> {
    #[inline(always)]
    fn scales(&mut self, quad: usize, scales: I::Ints) {
        self.block.scales::<F>(quad, scales);
    }

    #[inline(always)]
    fn mins(&mut self, quad: usize, mins: I::Ints) {
        self.block.mins::<F>(quad, mins);
    }

    #[inline(always)]
    fn codes(&mut self, slice: usize, codes: [I::Ints; 4]) {
        let slice = self.block.slice::<F>(slice, codes);
        match self.held[0] {
            None => self.held[0] = Some(slice),
            Some(_) if const { !F::WIDE } => self.held[1] = Some(slice),
            Some(earlier) => {
                self.held[0] = None;
                each_token!(self, |chunk, tally| {
                    tally.sum = slice.add_to::<F>(earlier.add_to::<F>(tally.sum, chunk), chunk);
                });
            }
        }
    }

    #[inline(always)]
    fn steps(&mut self, span: usize, steps: [I::Floats; 2]) {
        let held = std::mem::take(&mut self.held);
        each_token!(self, |chunk, tally| {
            let mut sum = tally.sum.splat(0);
            if const { F::WIDE } {
                std::mem::swap(&mut sum, &mut tally.sum);
            } else {
                unroll!(index in [0, 1] {
                    if let Some(slice) = &held[index] {
                        sum = slice.add_to::<F>(sum, chunk);
                    }
                });
            }
            tally.total = self.block.close::<F>(tally.total, sum, steps, chunk, span);
        });
    }
}

#[inline(always)]
pub(super) fn run<F: Format, I: Isa>(isa: I, task: &Task, inputs: &[Chunk]) {
    assert!(const { I::LANES > 1 && !F::SLOW });
    let (product, tokens) = (task.product, task.product.tokens.len());
    assert!(tokens > 0);
    let mut tallies = [Tally::<I> { sum: isa.ints(0), total: isa.floats(0.0) }; FEW_TOKENS];
    let tallies = &mut tallies[..tokens];
    for set in task.sets.clone() {
        let set = task.set(set, I::LANES);
        let rows = product.rows(set, 0..I::LANES);
        for index in 0..product.matrix.columns.div_ceil(CHUNK) {
            let chunks = &inputs[index * task.all_tokens + product.tokens.start..][..tokens];
            each_block!(F, rows, index, |place, bytes| {
                let (block, held) = (Block::new::<F>(isa, rows, set, index, place), [None; 2]);
                F::unpack(isa, bytes, &mut Multiplier::<F, I> { block, chunks, tallies, held, format: PhantomData });
            });
        }
        for (token, tally) in tallies.iter_mut().enumerate() {
            let mut values = [0.0; MAX_LANES];
            tally.total.store(&mut values);
            product.write(token, set, &values[..I::LANES]);
            tally.total = isa.floats(0.0);
        }
    }
}
