//! The matmul with a few tokens, as in batched or speculative decoding. Memory and arithmetic take about the same time,
//! so they must overlap.
//!
//! Weights are streamed as in the GEMV. Two slices of codes at a time stay in registers while a loop runs over the
//! tokens, so one copy of the code serves any number of tokens.

use std::marker::PhantomData;

use super::each_block;
use super::inputs::{CHUNK, Chunk};
use super::stream::{Block, Slice, prefetcher};
use super::sums::FitsI16;
use super::task::{Kernel, MatmulTask};
use crate::formats::{Format, Sink};
use crate::isa::{Ints, Isa};
use crate::{AlignedBuffer, unroll};

pub const KERNEL: Kernel = Kernel::SmallBatch;
/// The most rows of inputs that it takes.
pub const MAX_INPUTS: usize = 16;

/// What one token has added up so far.
#[derive(Clone, Copy)]
struct TokenSums<I: Isa> {
    /// The integer sum of the current span.
    sum: I::Ints,
    total: I::Floats,
}

/// Multiplies one block by every token.
struct Multiplier<'a, F, I: Isa> {
    block: Block<'a, I>,
    chunks: &'a [Chunk],
    all_sums: &'a mut [TokenSums<I>],
    /// Slices that have not been multiplied yet.
    held: [Option<Slice<I>>; 2],
    format: PhantomData<F>,
}

/// Loops over the tokens, of which there is at least one. The loop tests at its end, because rotating it takes the
/// compiler a long time in a function of this size.
macro_rules! each_token {
    ($multiplier:ident, |$chunk:ident, $token_sums:ident| $body:block) => {
        let mut token = 0;
        loop {
            let ($chunk, $token_sums) = (&$multiplier.chunks[token], &mut $multiplier.all_sums[token]);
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
        let i16_rule = const { FitsI16::slices::<F, I>() };
        let slice = self.block.slice::<F>(i16_rule, slice, codes);
        match self.held[0] {
            None => self.held[0] = Some(slice),
            Some(_) if const { !F::IS_SUPER_BLOCK } => self.held[1] = Some(slice),
            Some(earlier) => {
                self.held[0] = None;
                each_token!(self, |chunk, token_sums| {
                    let fits_i16 = i16_rule.holds_for(std::slice::from_ref(chunk));
                    let sum = earlier.add_to::<F>(i16_rule, fits_i16, token_sums.sum, chunk);
                    token_sums.sum = slice.add_to::<F>(i16_rule, fits_i16, sum, chunk);
                });
            }
        }
    }

    #[inline(always)]
    fn block_scales(&mut self, span: usize, block_scales: [I::Floats; 2]) {
        let held = std::mem::take(&mut self.held);
        each_token!(self, |chunk, token_sums| {
            let mut sum = token_sums.sum.splat(0);
            if const { F::IS_SUPER_BLOCK } {
                std::mem::swap(&mut sum, &mut token_sums.sum);
            } else {
                unroll!(index in [0, 1] {
                    if let Some(slice) = &held[index] {
                        sum = slice.add_to::<F>(FitsI16::Never, false, sum, chunk);
                    }
                });
            }
            token_sums.total = self.block.accumulate::<F>(token_sums.total, sum, block_scales, chunk, span);
        });
    }
}

#[inline(always)]
pub fn run<F: Format, I: Isa>(isa: I, task: &MatmulTask, inputs: &[Chunk], _scratch: &mut AlignedBuffer) {
    let count = task.inputs.len();
    assert!(count > 0);
    let mut all_sums = [TokenSums::<I> { sum: isa.ints(0), total: isa.floats(0.0) }; MAX_INPUTS];
    let all_sums = &mut all_sums[..count];
    let mut prefetcher = prefetcher::<F, I>();
    for set in task.sets.clone() {
        let set = task.set(set, I::LANES);
        let rows = task.rows(set, I::LANES);
        prefetcher.begin(task, set);
        for index in 0..task.weights.columns.div_ceil(CHUNK) {
            let chunks = &inputs[index * task.all_inputs + task.inputs.start..][..count];
            each_block!(F, rows, index, |place, bytes| {
                let (block, held) = (Block::new::<F>(isa, &prefetcher, index, place), [None; 2]);
                F::unpack(isa, bytes, &mut Multiplier::<F, I> { block, chunks, all_sums, held, format: PhantomData });
            });
        }
        for (token, terms) in all_sums.chunks_exact(task.terms).enumerate() {
            let mut total = terms[0].total;
            for term in &terms[1..] {
                total = total + term.total;
            }
            task.write_vector::<I>(token, set, total);
        }
        for token_sums in &mut *all_sums {
            token_sums.total = isa.floats(0.0);
        }
    }
}
