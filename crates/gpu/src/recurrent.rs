//! Layers whose memory is a state of fixed size: the short convolution, the gated delta net, Mamba-2's scan, and
//! the pooling of groups of tokens.

use std::ops::Range;

use crate::kernel::{Kernel, lanes, parameters};
use crate::memory::or_placeholder;
use crate::{Activations, Buffer, Error, Gpu, Result, Slots};

/// A workgroup of the delta net or of the scan takes this many of a token's outputs.
const COLUMNS: usize = 16;
/// The state behind one output is spread over this many lanes.
const SLICES: usize = 8;

/// A sequence's part in a chunk.
pub struct Span {
    pub rows: Range<usize>,
    /// The slot that holds its state.
    pub state: usize,
    /// How many tokens it had before.
    pub first_slot: usize,
}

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

#[derive(Clone, Copy)]
pub struct Conv<'a> {
    /// `[channels][taps]`
    pub filters: &'a Buffer,
    pub bias: Option<&'a Buffer>,
    pub taps: usize,
    /// The distance in tokens from one tap to the next.
    pub dilation: usize,
    pub silu: bool,
}

#[derive(Clone, Copy)]
pub struct Scan<'a> {
    pub heads: usize,
    pub head_dim: usize,
    /// Consecutive heads share one of this many `B` and `C`.
    pub groups: usize,
    pub state_size: usize,
    /// These have a value for each head. The last two are `A` and `D`.
    pub time_step_bias: &'a Buffer,
    pub decay_rate: &'a Buffer,
    pub skip: &'a Buffer,
}

/// Pools groups of `ratio` tokens into entries of `width` values.
#[derive(Clone, Copy)]
pub struct Compress<'a> {
    pub ratio: usize,
    pub width: usize,
    /// The scores of a softmax over each group, and their bias for each place in it. Without them, the mean is taken.
    pub gates: Option<(&'a Activations, &'a Buffer)>,
}

impl Scan<'_> {
    pub fn check(state_size: usize, width: usize) -> Result<()> {
        if state_size.is_multiple_of(SLICES) && width.is_multiple_of(COLUMNS) {
            return Ok(());
        }
        let sizes = format!("multiples of {SLICES} and {COLUMNS}, not {state_size} and {width}");
        Err(Error::UnsupportedShape(format!("a Mamba-2 layer whose state size and inner width are {sizes}")))
    }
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
    pub fn write_spans(&mut self, sequences: impl Iterator<Item = Span>, spans: &mut Spans) {
        let words = sequences.flat_map(|Span { rows, state, first_slot }| [rows.start, rows.len(), state, first_slot]);
        let words: Vec<u32> = words.map(|word| word as u32).collect();
        spans.count = words.len() / 4;
        self.write(&mut spans.buffer, &words);
    }

    /// A slot of `histories` is as many of the last rows of input as the taps reach back.
    pub fn causal_conv(
        &mut self,
        conv: Conv,
        spans: &Spans,
        input: &Activations,
        histories: &mut Slots,
        output: &mut Activations,
    ) {
        self.shape(output, input.count, input.width);
        let Conv { filters, bias, taps, dilation, silu } = conv;
        let parameters = parameters![input.width, taps, dilation, (taps - 1) * dilation, bias.is_some(), silu];
        let inputs = [&input.buffer, filters, or_placeholder(bias), &spans.buffer];
        let outputs = [&histories.buffer, &output.buffer];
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

    /// The inputs are `x`, `B` and `C` side by side, and the time steps before their bias and softplus. A slot of
    /// `states` is `[heads][head_dim][state_size]`.
    pub fn scan(
        &mut self,
        scan: Scan,
        spans: &Spans,
        [inputs, time_steps]: [&Activations; 2],
        states: &mut Slots,
        output: &mut Activations,
    ) {
        let Scan { heads, head_dim, groups, state_size, time_step_bias, decay_rate, skip } = scan;
        self.shape(output, inputs.count, heads * head_dim);
        let inputs = [&inputs.buffer, &time_steps.buffer, time_step_bias, decay_rate, skip, &spans.buffer];
        let (outputs, grid) = ([&states.buffer, &output.buffer], [output.width / COLUMNS, spans.count]);
        self.dispatch(Kernel::Scan { state_size }, &inputs, &outputs, parameters![heads, head_dim, groups], grid);
    }

    /// Where groups overlap, `values` is twice as wide as an entry. A slot of `states` has three numbers for each of
    /// its columns.
    pub fn compress(
        &mut self,
        compress: Compress,
        spans: &Spans,
        values: &Activations,
        states: &mut Slots,
        output: &mut Activations,
    ) {
        let Compress { ratio, width, gates } = compress;
        self.shape(output, values.count, width);
        let parameters = parameters![width, values.width / width, ratio, gates.is_some()];
        let [gates, bias] = gates.map_or([or_placeholder(None); 2], |(gates, bias)| [&gates.buffer, bias]);
        let (inputs, outputs) = ([&values.buffer, gates, bias, &spans.buffer], [&states.buffer, &output.buffer]);
        self.dispatch(Kernel::Compress, &inputs, &outputs, parameters, [lanes(width)[0], spans.count]);
    }
}
