//! Moving activations' rows and columns about.

use std::ops::Range;

use crate::kernel::{Kernel, RUN, lanes, parameters};
use crate::memory::or_placeholder;
use crate::{Activations, Buffer, Gpu};

/// Where stretches of values are copied from and to, as in `copy_strided.wgsl`.
struct Stretches<'a> {
    count: usize,
    width: usize,
    filled: usize,
    first: usize,
    period: usize,
    repeat: usize,
    indices: Option<&'a Buffer>,
    to_first: usize,
    to_period: usize,
}

impl Stretches<'_> {
    /// One after the other, on both sides.
    fn new(count: usize, width: usize) -> Self {
        let (period, to_period) = (width, width);
        Self { count, width, filled: width, first: 0, period, repeat: 1, indices: None, to_first: 0, to_period }
    }
}

impl Gpu {
    /// Copies these columns from each run of `period` in every row.
    pub fn pick_columns(
        &mut self,
        input: &Activations,
        columns: Range<usize>,
        period: usize,
        output: &mut Activations,
    ) {
        self.shape(output, input.count, input.width / period * columns.len());
        let plain = Stretches::new(input.len() / period, columns.len());
        self.copy_stretches(input, Stretches { first: columns.start, period, ..plain }, output);
    }

    pub fn copy_rows(&mut self, input: &Activations, rows: Range<usize>, output: &mut Activations) {
        self.shape(output, rows.len(), input.width);
        let plain = Stretches::new(rows.len(), input.width);
        self.copy_stretches(input, Stretches { first: rows.start * input.width, ..plain }, output);
    }

    /// Keeps the rows named by the first `count` of `indices`.
    pub fn keep_rows(&mut self, indices: &Buffer, count: usize, values: &mut Activations) {
        let mut kept = std::mem::take(&mut self.scratch);
        self.shape(&mut kept, count, values.width);
        self.copy_stretches(values, Stretches { indices: Some(indices), ..Stretches::new(count, values.width) }, &kept);
        self.copy_rows(&kept, 0..count, values);
        self.scratch = kept;
    }

    /// Puts this many copies of each row side by side.
    pub fn repeat(&mut self, input: &Activations, copies: usize, output: &mut Activations) {
        self.shape(output, input.count, copies * input.width);
        let plain = Stretches::new(copies * input.count, input.width);
        self.copy_stretches(input, Stretches { repeat: copies, ..plain }, output);
    }

    /// Cuts both rows into this many equal runs, and puts each run of the second after that of the first.
    pub fn join(&mut self, [first, second]: [&Activations; 2], runs: usize, output: &mut Activations) {
        self.shape(output, first.count, first.width + second.width);
        for (input, to_first) in [(first, 0), (second, first.width / runs)] {
            let plain = Stretches::new(runs * input.count, input.width / runs);
            self.copy_stretches(input, Stretches { to_first, to_period: output.width / runs, ..plain }, output);
        }
    }

    /// Makes one row of every `count`. Their values are side by side, or else `interleaved`.
    pub fn merge_rows(&mut self, input: &Activations, count: usize, interleaved: bool, output: &mut Activations) {
        self.shape(output, input.count / count, count * input.width);
        let parameters = parameters![output.len(), if interleaved { count } else { 1 }, input.width];
        self.dispatch(Kernel::Transpose, &[&input.buffer], &[&output.buffer], parameters, lanes(output.len()));
    }

    /// Calls `work` with the input, in which zeros fill each `length` values up to whole runs if they are not.
    pub(crate) fn with_padded(
        &mut self,
        input: &Activations,
        length: usize,
        work: impl FnOnce(&mut Self, &Activations),
    ) {
        let width = length.next_multiple_of(RUN);
        if width == length {
            return work(self, input);
        }
        let mut padded = std::mem::take(&mut self.padded_input);
        self.shape(&mut padded, input.count, input.width / length * width);
        let stretches = Stretches { filled: length, period: length, ..Stretches::new(input.len() / length, width) };
        self.copy_stretches(input, stretches, &padded);
        work(self, &padded);
        self.padded_input = padded;
    }

    /// Calls `work` to make an output that has whole runs in the place of each `length` values, and drops the excess.
    pub(crate) fn unpadding(
        &mut self,
        output: &mut Activations,
        length: usize,
        work: impl FnOnce(&mut Self, &mut Activations),
    ) {
        let width = length.next_multiple_of(RUN);
        if width == length {
            return work(self, output);
        }
        let mut padded = std::mem::take(&mut self.padded_output);
        work(self, &mut padded);
        self.pick_columns(&padded, 0..length, width, output);
        self.padded_output = padded;
    }

    fn copy_stretches(&mut self, input: &Activations, stretches: Stretches, output: &Activations) {
        let Stretches { count, width, filled, first, period, repeat, indices, to_first, to_period } = stretches;
        let parameters =
            parameters![count * width, width, filled, first, period, repeat, indices.is_some(), to_first, to_period];
        let inputs = [&input.buffer, or_placeholder(indices)];
        self.dispatch(Kernel::CopyStrided, &inputs, &[&output.buffer], parameters, lanes(count * width));
    }
}
