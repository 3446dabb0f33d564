//! Layers whose memory is a state of fixed size: the short convolution and the gated delta net.

use std::ops::Range;

use crate::kernel::{Kernel, lanes, parameters};
use crate::{Activations, Buffer, Error, Gpu, Result, Slots};

/// A workgroup of the delta net's kernel takes this many columns of a state.
const COLUMNS: usize = 16;
/// A column is spread over this many lanes.
const SLICES: usize = 8;

/// Tells the kernels each sequence's rows and state.
#[derive(Default)]
pub struct Spans {
    buffer: Buffer,
    count: usize,
}

#[derive(Clone, Copy)]
pub struct DeltaNet<'a> {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Whether value head `h` uses key head `h % key_heads`. Otherwise consecutive value heads share a key head.
    pub tiled: bool,
    /// The state decays by `exp(decay_rate * softplus(decay + decay_bias))`.
    pub decay_rate: &'a Buffer,
    pub decay_bias: &'a Buffer,
}

impl DeltaNet<'_> {
    pub fn check(key_dim: usize, value_dim: usize) -> Result<()> {
        if key_dim.is_multiple_of(SLICES) && value_dim.is_multiple_of(COLUMNS) {
            return Ok(());
        }
        let sizes = format!("multiples of {SLICES} and {COLUMNS}, not {key_dim} and {value_dim}");
        Err(Error::UnsupportedShape(format!("a delta net whose keys and values are {sizes}")))
    }
}

impl Gpu {
    /// Each sequence is its rows and the number of its state.
    pub fn write_spans(&mut self, sequences: impl Iterator<Item = (Range<usize>, usize)>, spans: &mut Spans) {
        let words = sequences.flat_map(|(rows, state)| [rows.start, rows.len(), state, 0]);
        let words: Vec<u32> = words.map(|word| word as u32).collect();
        spans.count = words.len() / 4;
        self.write(&mut spans.buffer, &words);
    }

    /// `filters` is `[channels][taps]`, and a slot of `histories` is the last `taps - 1` rows of input.
    pub fn causal_conv(
        &mut self,
        filters: &Buffer,
        silu: bool,
        spans: &Spans,
        input: &Activations,
        histories: &mut Slots,
        output: &mut Activations,
    ) {
        self.shape(output, input.count, input.width);
        let parameters = parameters![input.width, histories.words / input.width + 1, silu, histories.words];
        let (inputs, outputs) = ([&input.buffer, filters, &spans.buffer], [&histories.buffer, &output.buffer]);
        self.dispatch(Kernel::CausalConv, &inputs, &outputs, parameters, [lanes(input.width)[0], spans.count]);
    }

    /// The inputs are the queries, keys and values side by side, the decays, and beta before its sigmoid.
    /// A slot of `states` is `[value_heads][key_dim][value_dim]`.
    pub fn delta_net(
        &mut self,
        net: DeltaNet,
        spans: &Spans,
        inputs: [&Activations; 3],
        states: &mut Slots,
        output: &mut Activations,
    ) {
        let DeltaNet { key_heads, value_heads, key_dim, value_dim, tiled, decay_rate, decay_bias } = net;
        self.shape(output, inputs[0].count, value_heads * value_dim);
        let [qkv, decays, betas] = inputs.map(|rows| &rows.buffer);
        let inputs = [qkv, decays, betas, decay_rate, decay_bias, &spans.buffer];
        let parameters = parameters![key_heads, value_heads, value_dim, tiled, states.words];
        let grid = [output.width / COLUMNS, spans.count];
        self.dispatch(Kernel::DeltaNet { key_dim }, &inputs, &[&states.buffer, &output.buffer], parameters, grid);
    }
}
