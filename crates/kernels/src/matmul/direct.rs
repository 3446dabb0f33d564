//! The product with one token, which is bound by how fast the weights arrive from memory.

use std::marker::PhantomData;

use super::each_block;
use super::inputs::{CHUNK, Chunk};
use super::stream::Block;
use super::task::Task;
use crate::formats::{Format, Sink};
use crate::isa::{Floats, Ints, Isa, MAX_LANES};

/// Multiplies one block by the token.
struct Multiplier<'a, F, I: Isa> {
    block: Block<I>,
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
        self.sum = self.block.slice::<F>(slice, codes).add_to::<F>(self.sum, self.chunk);
    }

    #[inline(always)]
    fn steps(&mut self, span: usize, steps: [I::Floats; 2]) {
        self.total = self.block.close::<F>(self.total, self.sum, steps, self.chunk, span);
        self.sum = self.sum.splat(0);
    }
}

#[inline(always)]
pub(super) fn run<F: Format, I: Isa>(isa: I, task: &Task, inputs: &[Chunk], token: usize) {
    let product = task.product;
    for set in task.sets.clone() {
        let set = task.set(set, I::LANES);
        let (rows, mut total) = (product.rows(set, 0..I::LANES), isa.floats(0.0));
        for index in 0..product.matrix.columns.div_ceil(CHUNK) {
            let chunk = &inputs[index * task.all_tokens + product.tokens.start + token];
            each_block!(F, rows, index, |place, bytes| {
                let block = Block::new::<F>(isa, rows, set, index, place);
                let mut multiplier = Multiplier::<F, I> { block, chunk, sum: isa.ints(0), total, format: PhantomData };
                F::unpack(isa, bytes, &mut multiplier);
                total = multiplier.total;
            });
        }
        let mut values = [0.0; MAX_LANES];
        total.store(&mut values);
        product.write(token, set, &values[..I::LANES]);
    }
}
