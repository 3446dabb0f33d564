//! The product with one token, which is bound by how fast the weights arrive from memory.

use std::marker::PhantomData;

use super::each_block;
use super::inputs::{CHUNK, Chunk};
use super::stream::{Block, streams};
use super::sums::Short;
use super::task::{Kernel, Task};
use crate::AlignedBuffer;
use crate::formats::{Format, Sink};
use crate::isa::{Ints, Isa};

pub const KERNEL: Kernel = Kernel::Gemv;

/// Multiplies one block by the token.
struct Multiplier<'a, F, I: Isa> {
    block: Block<'a, I>,
    chunk: &'a Chunk,
    /// Within the present span.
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
        let is_short = const { matches!(Short::slices::<F, I>(), Short::Always) };
        let short = if is_short { Short::Always } else { Short::Never };
        self.sum = self.block.slice::<F>(short, slice, codes).add_to::<F>(short, is_short, self.sum, self.chunk);
    }

    #[inline(always)]
    fn steps(&mut self, span: usize, steps: [I::Floats; 2]) {
        self.total = self.block.close::<F>(self.total, self.sum, steps, self.chunk, span);
        self.sum = self.sum.splat(0);
    }
}

#[inline(always)]
pub fn run<F: Format, I: Isa>(isa: I, task: &Task, inputs: &[Chunk], _scratch: &mut AlignedBuffer) {
    let mut streams = streams::<F, I>();
    for set in task.sets.clone() {
        let set = task.set(set, I::LANES);
        let rows = task.rows(set, I::LANES);
        streams.begin(task, set);
        let (mut token, mut digit, mut result) = (0, 0, isa.floats(0.0));
        for input in task.inputs.clone() {
            let mut total = isa.floats(0.0);
            for index in 0..task.weights.columns.div_ceil(CHUNK) {
                let chunk = &inputs[index * task.all_inputs + input];
                each_block!(F, rows, index, |place, bytes| {
                    let (block, sum) = (Block::new::<F>(isa, &streams, index, place), isa.ints(0));
                    let mut multiplier = Multiplier::<F, I> { block, chunk, sum, total, format: PhantomData };
                    F::unpack(isa, bytes, &mut multiplier);
                    total = multiplier.total;
                });
            }
            result = if digit == 0 { total } else { result + total };
            digit += 1;
            if digit == task.digits {
                task.write_vector::<I>(token, set, result);
                (token, digit) = (token + 1, 0);
            }
        }
    }
}
