//! The product with a few tokens, where memory and arithmetic weigh about the same and so must overlap.
//!
//! Weights arrive as they do for one token. Two slices of codes at a time are held in registers while a loop takes
//! the tokens past them, so one copy of the code serves any number of tokens.

use std::marker::PhantomData;

use super::FEW_TOKENS;
use super::inputs::{CHUNK, Chunk};
use super::stream::{Block, Slice};
use super::task::Task;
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
                for token in 0..self.chunks.len() {
                    let (chunk, sum) = (&self.chunks[token], &mut self.tallies[token].sum);
                    *sum = slice.add_to::<F>(earlier.add_to::<F>(*sum, chunk), chunk);
                }
            }
        }
    }

    #[inline(always)]
    fn steps(&mut self, span: usize, steps: [I::Floats; 2]) {
        let held = std::mem::take(&mut self.held);
        for token in 0..self.chunks.len() {
            let (chunk, tally) = (&self.chunks[token], &mut self.tallies[token]);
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
        }
    }
}

#[inline(always)]
pub(super) fn run<F: Format, I: Isa>(isa: I, task: &Task, inputs: &[Chunk]) {
    assert!(const { I::LANES > 1 && !F::SLOW });
    let (per_chunk, product) = (CHUNK / F::VALUES, task.product);
    let (blocks, tokens) = (product.matrix.columns / F::VALUES, product.tokens.len());
    assert!(tokens > 0);
    let mut tallies = [Tally::<I> { sum: isa.ints(0), total: isa.floats(0.0) }; FEW_TOKENS];
    let tallies = &mut tallies[..tokens];
    for set in task.sets.clone() {
        let set = task.set(set, I::LANES);
        let rows = product.rows(set, 0..I::LANES);
        for index in 0..blocks.div_ceil(per_chunk) {
            let chunks = &inputs[index * task.all_tokens + product.tokens.start..][..tokens];
            for place in 0..per_chunk.min(blocks - index * per_chunk) {
                let block = Block::new::<F>(isa, rows, set, index, place);
                let mut multiplier =
                    Multiplier::<F, I> { block, chunks, tallies, held: [None; 2], format: PhantomData };
                F::unpack(isa, rows.columns((index * per_chunk + place) * F::BYTES, F::BYTES), &mut multiplier);
            }
        }
        for (token, tally) in tallies.iter_mut().enumerate() {
            let mut values = [0.0; MAX_LANES];
            tally.total.store(&mut values);
            product.write(token, set, &values[..I::LANES]);
            tally.total = isa.floats(0.0);
        }
    }
}
