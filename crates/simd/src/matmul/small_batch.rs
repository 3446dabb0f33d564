//! The product with a few tokens, where memory and arithmetic weigh about the same and so must overlap.
//!
//! Weights arrive as they do for one token. Two slices of codes at a time are held in registers while a loop takes
//! the tokens past them, so one copy of the code serves any number of tokens.

use std::marker::PhantomData;

use super::each_block;
use super::inputs::{CHUNK, Chunk};
use super::stream::{Block, Slice, streams};
use super::sums::Short;
use super::task::{Kernel, Task};
use crate::formats::{Format, Sink};
use crate::isa::{Ints, Isa};
use crate::{AlignedBuffer, unroll};

pub const KERNEL: Kernel = Kernel::SmallBatch;
/// The most rows of inputs that it takes.
pub const MAX_INPUTS: usize = 16;

/// What one token has added up so far.
#[derive(Clone, Copy)]
struct Tally<I: Isa> {
    /// Within the present span.
    sum: I::Ints,
    total: I::Floats,
}

/// Multiplies one block by every token.
struct Multiplier<'a, F, I: Isa> {
    block: Block<'a, I>,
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
        let short = const { Short::slices::<F, I>() };
        let slice = self.block.slice::<F>(short, slice, codes);
        match self.held[0] {
            None => self.held[0] = Some(slice),
            Some(_) if const { !F::WIDE } => self.held[1] = Some(slice),
            Some(earlier) => {
                self.held[0] = None;
                each_token!(self, |chunk, tally| {
                    let is_short = short.holds_for(std::slice::from_ref(chunk));
                    let sum = earlier.add_to::<F>(short, is_short, tally.sum, chunk);
                    tally.sum = slice.add_to::<F>(short, is_short, sum, chunk);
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
                        sum = slice.add_to::<F>(Short::Never, false, sum, chunk);
                    }
                });
            }
            tally.total = self.block.close::<F>(tally.total, sum, steps, chunk, span);
        });
    }
}

#[inline(always)]
pub fn run<F: Format, I: Isa>(isa: I, task: &Task, inputs: &[Chunk], _scratch: &mut AlignedBuffer) {
    let count = task.inputs.len();
    assert!(count > 0);
    let mut tallies = [Tally::<I> { sum: isa.ints(0), total: isa.floats(0.0) }; MAX_INPUTS];
    let tallies = &mut tallies[..count];
    let mut streams = streams::<F, I>();
    for set in task.sets.clone() {
        let set = task.set(set, I::LANES);
        let rows = task.rows(set, I::LANES);
        streams.begin(task, set);
        for index in 0..task.weights.columns.div_ceil(CHUNK) {
            let chunks = &inputs[index * task.all_inputs + task.inputs.start..][..count];
            each_block!(F, rows, index, |place, bytes| {
                let (block, held) = (Block::new::<F>(isa, &streams, index, place), [None; 2]);
                F::unpack(isa, bytes, &mut Multiplier::<F, I> { block, chunks, tallies, held, format: PhantomData });
            });
        }
        for (token, digits) in tallies.chunks_exact(task.digits).enumerate() {
            let mut total = digits[0].total;
            for digit in &digits[1..] {
                total = total + digit.total;
            }
            task.write_vector::<I>(token, set, total);
        }
        for tally in &mut *tallies {
            tally.total = isa.floats(0.0);
        }
    }
}
