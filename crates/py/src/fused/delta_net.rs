//! A gated delta net, on states laid out as transformers' cache has them.

use packwise_kernels::{Activation, Cpu};
use pyo3::prelude::*;

use super::{Call, Norm};
use crate::buffer::Buffer;
use crate::linear::Linear;
use crate::tensor::{Dtype, Tensor};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct DeltaNet {
    key_heads: usize,
    value_heads: usize,
    key_dim: usize,
    value_dim: usize,
    qkv: Linear,
    gate: Linear,
    decay: Linear,
    strength: Linear,
    output: Linear,
    /// `[channels, 1, taps]`
    conv: Tensor,
    decay_bias: Tensor,
    log_rate: Tensor,
    norm: Norm,
}

impl DeltaNet {
    fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }

    pub fn check(&self, width: usize) -> PyResult<()> {
        let (heads, values) = (self.value_heads, self.value_heads * self.value_dim);
        ensure!(
            self.key_dim > 0
                && heads.is_multiple_of(self.key_heads)
                && self.conv.shape == [self.channels(), 1, self.conv.width().max(1)]
                && [&self.decay_bias, &self.log_rate].iter().all(|vector| vector.shape == [heads]),
            "the delta net's sizes disagree"
        );
        self.norm.check(self.value_dim)?;
        self.qkv.check(width, self.channels())?;
        self.gate.check(width, values)?;
        self.decay.check(width, heads)?;
        self.strength.check(width, heads)?;
        self.output.check(values, width)
    }

    pub fn apply(&self, cpu: &mut Cpu, x: &mut [f32], call: &mut Call) -> PyResult<Buffer> {
        let Self { key_heads, value_heads, key_dim, value_dim, .. } = *self;
        let Call { batches, tokens, .. } = *call;
        if let Some(mask) = &call.mask {
            clear_padding(x, mask, [batches, tokens])?;
        }
        let [inputs, mut gate, mut decay, mut strength] =
            Linear::apply_all(cpu, x, [&self.qkv, &self.gate, &self.decay, &self.strength])?;
        let (bias, log_rate) = (self.decay_bias.floats()?, self.log_rate.floats()?);
        for (decay, (bias, log_rate)) in decay.iter_mut().zip(bias.iter().zip(&*log_rate).cycle()) {
            *decay = -log_rate.exp() * softplus(*decay + bias);
        }
        cpu.activate(Activation::Sigmoid, &mut strength);

        let mut mixed = Buffer::new(gate.len());
        let mut advance = |recent: &mut [f32], states: &mut [f32]| {
            let mut qkv = self.convolve(cpu, &inputs, tokens, recent)?;
            let shape = packwise_kernels::DeltaNet { key_heads, value_heads, key_dim, value_dim, tiled: false };
            let mut sequences: Vec<_> = states.chunks_exact_mut(states.len() / batches).map(|s| (tokens, s)).collect();
            cpu.delta_net(&shape, &mut qkv, &decay, &strength, &mut sequences, &mut mixed);
            Ok(())
        };
        let shapes = [&[batches, self.channels(), self.conv.width()][..], &[batches, value_heads, key_dim, value_dim]];
        if let Some([recent, states]) = &mut call.state {
            ensure!([&recent.shape, &states.shape] == shapes, "the cache's states must have the shapes {shapes:?}");
            recent.update(|recent| states.update(|states| advance(recent, states)))?;
        } else {
            let [mut recent, mut states] = shapes.map(|shape| Buffer::zeros(shape.iter().product()));
            advance(&mut recent, &mut states)?;
        }
        self.norm.apply(cpu, None, &mut mixed)?;
        cpu.gate(Activation::Silu, &mut gate, &mixed);
        self.output.apply(cpu, &gate)
    }

    /// `recent` is each sequence's last inputs, `[channels][taps]`. The kernel wants them by position, and one fewer.
    fn convolve(&self, cpu: &Cpu, inputs: &[f32], tokens: usize, recent: &mut [f32]) -> PyResult<Buffer> {
        let (channels, taps) = (self.channels(), self.conv.width());
        let (weights, mut out) = (transposed(&self.conv.floats()?, taps), Buffer::new(inputs.len()));
        let sequences = inputs.chunks_exact(tokens * channels).zip(out.chunks_exact_mut(tokens * channels));
        let mut sequences: Vec<_> = sequences.zip(recent.chunks_exact_mut(channels * taps)).collect();
        // The threads share out the sequences of a decoding step, or else each sequence's tokens.
        let together = if tokens == 1 { 1 } else { sequences.len().max(1) };
        cpu.pool().for_chunks(&mut sequences, together, |_, sequences| {
            for ((inputs, out), recent) in sequences {
                let mut history = transposed(recent, taps);
                let oldest = match tokens.checked_sub(taps) {
                    Some(token) => &inputs[token * channels..],
                    None => &history[tokens * channels..],
                };
                let oldest = Buffer::copy_of(&oldest[..channels]);
                let state = &mut [(tokens, &mut history[channels..])];
                cpu.causal_conv(inputs, &weights, channels, Some(Activation::Silu), state, out);
                history[..channels].copy_from_slice(&oldest);
                for (tap, row) in history.chunks_exact(channels).enumerate() {
                    recent.chunks_exact_mut(taps).zip(row).for_each(|(channel, &value)| channel[tap] = value);
                }
            }
        });
        Ok(out)
    }
}

/// Turns rows of `width` values into columns.
fn transposed(values: &[f32], width: usize) -> Buffer {
    let mut out = Buffer::new(values.len());
    for (column, out) in out.chunks_exact_mut(values.len() / width).enumerate() {
        out.iter_mut().zip(values.chunks_exact(width)).for_each(|(out, row)| *out = row[column]);
    }
    out
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

fn clear_padding(x: &mut [f32], mask: &Tensor, shape: [usize; 2]) -> PyResult<()> {
    mask.require(Dtype::Bool, "the mask")?;
    ensure!(mask.shape == shape && mask.is_dense_in(2), "the mask must be contiguous, with the shape {shape:?}");
    let rows = x.chunks_exact_mut(x.len() / mask.len()).zip(mask.memory());
    rows.filter(|(_, kept)| **kept == 0).for_each(|(row, _)| row.fill(0.0));
    Ok(())
}
