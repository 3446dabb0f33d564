//! GEMV: the matmul with one token, as in decoding. It is bound by memory bandwidth.

use std::marker::PhantomData;

use super::each_block;
use super::inputs::{CHUNK, Chunk};
use super::stream::{Block, prefetcher};
use super::sums::FitsI16;
use super::task::{Kernel, MatmulTask};
use crate::AlignedBuffer;
use crate::formats::{Format, Sink};
use crate::isa::{Ints, Isa};

pub const KERNEL: Kernel = Kernel::Gemv;

/// Multiplies one block by the token.
struct Multiplier<'a, F, I: Isa> {
    block: Block<'a, I>,
    chunk: &'a Chunk,
    /// The integer sum of the current span.
    sum: I::Ints,
    total: I::Floats,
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
        // Memory bounds the speed, so the branch on the inputs would gain nothing.
        let fits_i16 = const { matches!(FitsI16::slices::<F, I>(), FitsI16::Always) };
        let i16_rule = if fits_i16 { FitsI16::Always } else { FitsI16::Never };
        self.sum = self.block.slice::<F>(i16_rule, slice, codes).add_to::<F>(i16_rule, fits_i16, self.sum, self.chunk);
    }

    #[inline(always)]
    fn block_scales(&mut self, span: usize, block_scales: [I::Floats; 2]) {
        self.total = self.block.accumulate::<F>(self.total, self.sum, block_scales, self.chunk, span);
        self.sum = self.sum.splat(0);
    }
}

#[inline(always)]
pub fn run<F: Format, I: Isa>(isa: I, task: &MatmulTask, inputs: &[Chunk], _scratch: &mut AlignedBuffer) {
    let mut prefetcher = prefetcher::<F, I>();
    for set in task.sets.clone() {
        let set = task.set(set, I::LANES);
        let rows = task.rows(set, I::LANES);
        prefetcher.begin(task, set);
        let (mut token, mut term, mut result) = (0, 0, isa.floats(0.0));
        for input in task.inputs.clone() {
            let mut total = isa.floats(0.0);
            for index in 0..task.weights.columns.div_ceil(CHUNK) {
                let chunk = &inputs[index * task.all_inputs + input];
                each_block!(F, rows, index, |place, bytes| {
                    let (block, sum) = (Block::new::<F>(isa, &prefetcher, index, place), isa.ints(0));
                    let mut multiplier = Multiplier::<F, I> { block, chunk, sum, total, format: PhantomData };
                    F::unpack(isa, bytes, &mut multiplier);
                    total = multiplier.total;
                });
            }
            result = if term == 0 { total } else { result + total };
            term += 1;
            if term == task.terms {
                task.write_vector::<I>(token, set, result);
                (token, term) = (token + 1, 0);
            }
        }
    }
}
