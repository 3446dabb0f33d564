//! Activations, and the operations that treat each of their rows alone.

use std::ops::Range;

use packwise_gguf::TensorType;

use crate::kernel::{Kernel, RUN, lanes, parameters};
use crate::memory::or_placeholder;
use crate::{Buffer, Gpu};

/// Rows of floats on the device. An operation gives its output the shape it needs.
#[derive(Default)]
pub struct Activations {
    pub(crate) buffer: Buffer,
    pub(crate) count: usize,
    pub(crate) width: usize,
}

/// The elementwise function that [`Gpu::map`] applies to `x` and a second operand `y`, which is 1 if absent.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Function {
    /// `x + y`
    Add,
    /// `x * factor * y`
    Multiply(f32),
    /// `x * sigmoid(y)`
    SigmoidGate,
    /// `cap * tanh(x / cap)`
    SoftCap(f32),
    /// `silu(x) * y`, and likewise the next five.
    Silu,
    Sigmoid,
    GeluTanh,
    GeluErf,
    Relu,
    Softplus,
    /// `x * sigmoid(alpha * x) * (y + 1)`, with `x` at most `limit` and `y` within `±limit`.
    ClampedSwiglu {
        alpha: f32,
        limit: f32,
    },
}

#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub width: usize,
    pub epsilon: f32,
    /// Whether the mean is subtracted first.
    pub centered: bool,
    pub weight: Option<&'a Buffer>,
    pub bias: Option<&'a Buffer>,
}

impl Activations {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub(crate) fn len(&self) -> usize {
        self.count * self.width
    }
}

impl Function {
    fn encode(self) -> (usize, f32, f32) {
        match self {
            Self::Add => (0, 0.0, 0.0),
            Self::Multiply(factor) => (1, factor, 0.0),
            Self::SigmoidGate => (2, 0.0, 0.0),
            Self::SoftCap(cap) => (3, cap, 0.0),
            Self::Silu => (4, 0.0, 0.0),
            Self::GeluTanh => (5, 0.0, 0.0),
            Self::GeluErf => (6, 0.0, 0.0),
            Self::Sigmoid => (7, 0.0, 0.0),
            Self::Relu => (8, 0.0, 0.0),
            Self::Softplus => (9, 0.0, 0.0),
            Self::ClampedSwiglu { alpha, limit } => (10, alpha, limit),
        }
    }
}

impl Gpu {
    pub fn write_rows(&mut self, values: &[f32], width: usize, rows: &mut Activations) {
        (rows.count, rows.width) = (values.len() / width.max(1), width);
        self.write(&mut rows.buffer, bytemuck::cast_slice(values));
    }

    /// Changes each value in place. If `other` is narrower, each of its values meets a run of them.
    pub fn map(&mut self, function: Function, values: &mut Activations, other: Option<&Activations>) {
        let repeat = other.map_or(0, |other| values.width / other.width);
        self.map_repeating(function, values, other.map(|other| &other.buffer), repeat);
    }

    /// Multiplies all values by the first float in `factor`.
    pub fn scale_by(&mut self, factor: &Buffer, values: &mut Activations) {
        self.map_repeating(Function::Multiply(1.0), values, Some(factor), usize::MAX);
    }

    /// Without an input, the output is normalized in place.
    pub fn normalize(&mut self, norm: Norm, input: Option<&Activations>, output: &mut Activations) {
        if let Some(input) = input {
            self.shape(output, input.count, input.width);
        }
        let Norm { width, epsilon, centered, weight, bias } = norm;
        let count = output.len() / width;
        let inputs = [input.map(|input| &input.buffer), weight, bias].map(or_placeholder);
        let parameters =
            parameters![count, width, epsilon, centered, weight.is_some(), bias.is_some(), input.is_none()];
        self.dispatch(Kernel::Norm, &inputs, &[&output.buffer], parameters, [count, 1]);
    }

    /// Applies RoPE to each head. A row of `angles` is one token's cosine and sine for each pair.
    pub fn rope(&mut self, angles: &Activations, adjacent: bool, head_dim: usize, values: &mut Activations) {
        let (heads, pairs) = (values.width / head_dim, angles.width / 2);
        let count = values.count * heads * pairs;
        let parameters = parameters![count, heads, head_dim, pairs, adjacent];
        self.dispatch(Kernel::Rope, &[&angles.buffer], &[&values.buffer], parameters, lanes(count));
    }

    /// Copies these columns from each run of `period` in every row.
    pub fn pick_columns(
        &mut self,
        input: &Activations,
        columns: Range<usize>,
        period: usize,
        output: &mut Activations,
    ) {
        self.shape(output, input.count, input.width / period * columns.len());
        let parameters = parameters![output.len(), columns.start, columns.len(), period];
        self.dispatch(Kernel::CopyStrided, &[&input.buffer], &[&output.buffer], parameters, lanes(output.len()));
    }

    pub fn copy_rows(&mut self, input: &Activations, rows: Range<usize>, output: &mut Activations) {
        self.shape(output, rows.len(), input.width);
        let parameters = parameters![output.len(), rows.start * input.width, input.width, input.width];
        self.dispatch(Kernel::CopyStrided, &[&input.buffer], &[&output.buffer], parameters, lanes(output.len()));
    }

    /// Keeps the rows named by the first `count` of `indices`. The width must be a multiple of 16.
    pub fn keep_rows(&mut self, indices: &Buffer, count: usize, values: &mut Activations) {
        assert!(values.width.is_multiple_of(RUN));
        let (mut kept, runs) = (std::mem::take(&mut self.scratch), values.width / RUN);
        self.shape(&mut kept, count, values.width);
        let inputs = [&values.buffer, &values.buffer, indices];
        let parameters = parameters![count, runs, 4 * values.width, 0_usize, values.count];
        self.dispatch(Kernel::GetRows(TensorType::F32), &inputs, &[&kept.buffer], parameters, lanes(count * runs));
        self.copy_rows(&kept, 0..count, values);
        self.scratch = kept;
    }

    pub(crate) fn shape(&mut self, rows: &mut Activations, count: usize, width: usize) {
        (rows.count, rows.width) = (count, width);
        self.reserve(&mut rows.buffer, size_of::<f32>() * count * width);
    }

    fn map_repeating(&mut self, function: Function, values: &mut Activations, others: Option<&Buffer>, repeat: usize) {
        let (number, a, b) = function.encode();
        let parameters = parameters![values.len(), number, repeat, a, b];
        self.dispatch(
            Kernel::Elementwise,
            &[or_placeholder(others)],
            &[&values.buffer],
            parameters,
            lanes(values.len()),
        );
    }
}
