//! Activations, and the operations that treat each of their rows alone.

use crate::kernel::{Kernel, lanes, parameters};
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
    /// `x - y`
    Subtract,
    /// The greater of `x` and `y`, and the lesser. Both keep an `x` that is NaN.
    AtLeast,
    AtMost,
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
    /// `silu(x) * y`, with the same limits.
    LimitedSwiglu {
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

/// What a norm is applied to. Where there is a sum, it is left in its first term.
pub enum NormInput<'a> {
    /// What the output holds, plus any residual.
    InPlace(Option<&'a Activations>),
    /// Other rows, plus any residual.
    Apart(&'a mut Activations, Option<&'a Activations>),
    /// Other rows, plus what the output holds.
    WithOutput(&'a mut Activations),
}

#[derive(Clone, Copy)]
pub struct Rope<'a> {
    /// A row is one token's cosine and sine for each pair.
    pub angles: &'a Activations,
    /// Whether a pair is two neighbours, or one value from each half of the rotated part.
    pub adjacent: bool,
}

impl Rope<'_> {
    pub(crate) fn pairs(self) -> usize {
        self.angles.width / 2
    }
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
    pub(crate) fn encode(self) -> (usize, f32, f32) {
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
            Self::LimitedSwiglu { limit } => (10, 0.0, limit),
            Self::Subtract => (11, 0.0, 0.0),
            Self::AtLeast => (12, 0.0, 0.0),
            Self::AtMost => (13, 0.0, 0.0),
            Self::ClampedSwiglu { alpha, limit } => (14, alpha, limit),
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
        self.map_repeating(function, values, other.map(|other| &other.buffer), [repeat, usize::MAX]);
    }

    /// Like [`map`](Self::map), where all values meet the first float in `other`.
    pub fn map_all(&mut self, function: Function, values: &mut Activations, other: &Buffer) {
        self.map_repeating(function, values, Some(other), [1, 1]);
    }

    /// Like [`map`](Self::map), where each column meets its own float in `others`.
    pub fn map_columns(&mut self, function: Function, values: &mut Activations, others: &Buffer) {
        self.map_repeating(function, values, Some(others), [1, values.width]);
    }

    pub fn normalize(&mut self, norm: Norm, input: NormInput, output: &mut Activations) {
        let (input, addend, adds) = match input {
            NormInput::InPlace(addend) => (None, addend, usize::from(addend.is_some())),
            NormInput::Apart(input, addend) => (Some(&*input), addend, usize::from(addend.is_some())),
            NormInput::WithOutput(input) => (Some(&*input), None, 2),
        };
        if let Some(input) = input {
            self.shape(output, input.count, input.width);
        }
        let Norm { width, epsilon, centered, weight, bias } = norm;
        let count = output.len() / width;
        let inputs = [addend.map(|addend| &addend.buffer), weight, bias].map(or_placeholder);
        let outputs = [or_placeholder(input.map(|input| &input.buffer)), &output.buffer];
        let parameters =
            parameters![count, width, epsilon, centered, weight.is_some(), bias.is_some(), input.is_none(), adds];
        self.dispatch(Kernel::Norm, &inputs, &outputs, parameters, [count, 1]);
    }

    /// Applies RoPE to each head.
    pub fn rope(&mut self, rope: Rope, head_dim: usize, values: &mut Activations) {
        let count = values.len() / head_dim * rope.pairs();
        let parameters = parameters![count, values.width / head_dim, head_dim, rope.pairs(), rope.adjacent];
        self.dispatch(Kernel::Rope, &[&rope.angles.buffer], &[&values.buffer], parameters, lanes(count));
    }

    pub(crate) fn shape(&mut self, rows: &mut Activations, count: usize, width: usize) {
        (rows.count, rows.width) = (count, width);
        self.reserve(&mut rows.buffer, size_of::<f32>() * count * width);
    }

    /// Each of `others` meets `repeat` consecutive values, and after `period` of them they start again.
    fn map_repeating(
        &mut self,
        function: Function,
        values: &mut Activations,
        others: Option<&Buffer>,
        [repeat, period]: [usize; 2],
    ) {
        let (number, a, b) = function.encode();
        let parameters = parameters![values.len(), number, repeat, period, a, b];
        self.dispatch(
            Kernel::Elementwise,
            &[or_placeholder(others)],
            &[&values.buffer],
            parameters,
            lanes(values.len()),
        );
    }
}
