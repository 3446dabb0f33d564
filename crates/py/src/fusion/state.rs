//! One call's RoPE angles, mask and cache tensors, in the layouts that transformers gives them.

use std::ops::Range;

use packwise_graph::cpu::{Activations, SequenceState, StateSlices, transpose};
use packwise_graph::{KvId, StateId};
use packwise_kernels::{Attention, Cpu, Pairing};
use pyo3::prelude::*;

use super::{FusedModule, Mixer};
use crate::attention::{KvTensors, attend, write_rows};
use crate::mask::{self, QueryGroup};
use crate::refusal;
use crate::tensor::{Dtype, Tensor};

/// What a call takes besides its hidden states. The fields are those of the package's `LayerInputs`.
#[derive(FromPyObject)]
pub struct CallInputs(
    /// RoPE's cosines and sines.
    Option<Tensor>,
    Option<Tensor>,
    /// The attention mask, or for a recurrent block the padding mask.
    Option<Tensor>,
    /// The per-layer embedding.
    Option<Tensor>,
    /// The position ids.
    Option<Tensor>,
    /// Keys and values, or recurrent states. If the number of tokens that they have seen follows, the new tokens go after
    /// those and the number is updated. Otherwise the keys and values end with the slots for the new tokens.
    Vec<Tensor>,
);

/// Everything here has been checked against the module and the input's shape.
pub struct TorchState<'a> {
    batches: usize,
    tokens: usize,
    angles: Option<Angles>,
    /// For each token of one sequence, or of them all.
    positions: &'a [i64],
    padding: Option<&'a [u8]>,
    per_layer_input: Vec<f32>,
    tensors: &'a mut [Tensor],
    counter: Option<&'a mut i64>,
    /// For attention: the first new token's slot, and what each query sees.
    first_slot: usize,
    queries: Vec<QueryGroup>,
}

/// Each is `[batch * tokens, pairs]`.
struct Angles {
    pairing: Pairing,
    cos: Vec<f32>,
    sin: Vec<f32>,
    /// transformers gives each of a pair's two values its own copy of the angle, and a hook may make them differ.
    of_second_half: Option<[Vec<f32>; 2]>,
}

impl<'a> TorchState<'a> {
    pub fn new(module: &FusedModule, inputs: &'a mut CallInputs, [batches, tokens]: [usize; 2]) -> PyResult<Self> {
        let CallInputs(cos, sin, mask, per_layer_input, positions, state) = inputs;
        let (tensors, counter) = split_counter(state)?;
        let mut state = Self {
            batches,
            tokens,
            angles: None,
            positions: &[],
            padding: None,
            per_layer_input: Vec::new(),
            tensors,
            counter,
            first_slot: 0,
            queries: Vec::new(),
        };
        if let Some(width) = module.per_layer_width {
            let input = per_layer_input.as_ref().filter(|input| input.shape == [batches, tokens, width]);
            let expected =
                || refusal(format!("the per-layer input must have the shape {:?}", [batches, tokens, width]));
            state.per_layer_input = input.ok_or_else(expected)?.floats()?.into_owned();
        }
        let Some(mixer) = &module.mixer else { return Ok(state) };
        if let Some(pairing) = mixer.pairing {
            let (Some(cos), Some(sin)) = (cos, sin) else { return Err(refusal("attention needs position embeddings")) };
            state.angles = Some(Angles::new(cos, sin, pairing, mixer.rope_pairs, [batches, tokens])?);
        }
        if mixer.needs_positions {
            let fits = |ids: &&Tensor| ids.shape == [1, tokens] || ids.shape == [batches, tokens];
            let expected = || refusal(format!("the position ids must have the shape {:?}", [batches, tokens]));
            state.positions = positions.as_ref().filter(fits).ok_or_else(expected)?.indices()?;
        }
        match mixer.kv_shape {
            Some(kv_shape) => state.prepare_attention(mixer, kv_shape, mask.as_ref())?,
            None => state.prepare_recurrence(mixer, mask.as_ref())?,
        }
        Ok(state)
    }

    fn prepare_attention(&mut self, mixer: &Mixer, kv_shape: [usize; 3], mask: Option<&Tensor>) -> PyResult<()> {
        let (Self { batches, tokens, .. }, [heads, key_dim, value_dim]) = (&*self, kv_shape);
        let [keys, values] = &*self.tensors else { return Err(refusal("attention needs keys and values")) };
        let length = KvTensors::of(keys, values)?.length;
        for (tensor, width) in [(keys, key_dim), (values, value_dim)] {
            let expected = [*batches, heads, length, width];
            ensure!(
                tensor.shape == expected,
                "the cache has the shape {:?}, but these inputs need {expected:?}",
                tensor.shape
            );
        }
        let first_slot = match &self.counter {
            Some(counter) => usize::try_from(**counter).unwrap_or(usize::MAX),
            None => length.saturating_sub(*tokens),
        };
        ensure!(
            !mixer.writes_kv || first_slot.saturating_add(*tokens) <= length,
            "the cache has {length} positions, too few for {tokens} after {first_slot}; make a longer one"
        );
        self.queries = mask::query_groups(mask, mixer.causal, [*batches, *tokens, length])?;
        self.first_slot = first_slot;
        Ok(())
    }

    fn prepare_recurrence(&mut self, mixer: &Mixer, mask: Option<&'a Tensor>) -> PyResult<()> {
        let shapes: Vec<_> = mixer.state_shapes.iter().map(|shape| [&[self.batches], &shape[..]].concat()).collect();
        let fits = self.tensors.iter().map(|tensor| &tensor.shape).eq(&shapes);
        ensure!(fits, "the cache's states must have the shapes {shapes:?}");
        self.tensors.iter().try_for_each(Tensor::require_contiguous_floats)?;
        if let Some(mask) = mask {
            let shape = [self.batches, self.tokens];
            mask.require(Dtype::Bool, "the mask")?;
            ensure!(
                mask.shape == shape && mask.is_dense_in(2),
                "the mask must be contiguous, with the shape {shape:?}"
            );
            self.padding = Some(mask.memory());
        }
        Ok(())
    }

    pub fn per_layer_input(&self, rows: Range<usize>, output: &mut Activations) {
        let width = self.per_layer_input.len() / (self.batches * self.tokens);
        output.set(&self.per_layer_input[rows.start * width..rows.end * width], width);
    }

    pub fn mask_padding(&self, x: &mut Activations) {
        let width = x.width();
        for (row, &is_token) in x.chunks_exact_mut(width).zip(self.padding.unwrap_or_default()) {
            if is_token == 0 {
                row.fill(0.0);
            }
        }
    }

    /// Counts the call's tokens as seen.
    pub fn finish(self) {
        if let Some(counter) = self.counter {
            *counter += self.tokens as i64;
        }
    }
}

fn split_counter(state: &mut [Tensor]) -> PyResult<(&mut [Tensor], Option<&mut i64>)> {
    if state.last().is_none_or(|last| last.dtype != Dtype::Long) {
        return Ok((state, None));
    }
    let (tensors, counter) = state.split_at_mut(state.len() - 1);
    ensure!(counter[0].len() == 1, "the cache's length must be one number");
    Ok((tensors, Some(bytemuck::from_bytes_mut(counter[0].memory_mut()))))
}

impl Angles {
    /// A row of `cos` or `sin` has a value for each pair, or all of those twice.
    fn new(
        cos: &Tensor,
        sin: &Tensor,
        pairing: Pairing,
        pairs: usize,
        [batches, tokens]: [usize; 2],
    ) -> PyResult<Self> {
        let [sequences, length, width] = cos.axes("position embeddings")?;
        ensure!(
            [1, batches].contains(&sequences)
                && length == tokens
                && [pairs, 2 * pairs].contains(&width)
                && sin.shape == cos.shape,
            "position embeddings of {:?} do not fit {batches} sequences of {tokens} tokens with {pairs} pairs",
            cos.shape
        );
        let tables = [cos.floats()?, sin.floats()?];
        let columns_from = |first: usize| {
            tables.each_ref().map(|table| {
                let rows = table.chunks_exact(width).cycle().take(batches * tokens);
                rows.map(|row| &row[first..first + pairs]).collect::<Vec<_>>().concat()
            })
        };
        let repeats = |table: &[f32]| table.chunks_exact(width).all(|row| row[..pairs] == row[width - pairs..]);
        let halves_differ = pairing == Pairing::Halves && !tables.iter().all(|table| repeats(table));
        let [cos, sin] = columns_from(0);
        Ok(Self { pairing, cos, sin, of_second_half: halves_differ.then(|| columns_from(pairs)) })
    }
}

impl SequenceState for TorchState<'_> {
    fn rope(&mut self, cpu: &Cpu, _rope: usize, head_dim: usize, x: &mut Activations) {
        let Angles { pairing, cos, sin, of_second_half } = self.angles.as_ref().expect("the mixer has RoPE");
        let (heads, pairs) = (x.width() / head_dim, cos.len() / x.rows());
        let second = of_second_half.as_ref().map(|[cos, sin]| {
            let mut copy = x.to_vec();
            cpu.rope(&mut copy, heads, head_dim, *pairing, cos, sin);
            copy
        });
        cpu.rope(x, heads, head_dim, *pairing, cos, sin);
        for (head, second) in x.chunks_exact_mut(head_dim).zip(second.unwrap_or_default().chunks_exact(head_dim)) {
            head[pairs..2 * pairs].copy_from_slice(&second[pairs..2 * pairs]);
        }
    }

    fn position(&self, row: usize) -> usize {
        usize::try_from(self.positions[row % self.positions.len()]).unwrap_or(0)
    }

    fn write_kv(&mut self, cpu: &Cpu, _cache: KvId, keys: &Activations, values: &Activations) {
        for (cache, rows) in self.tensors.iter_mut().zip([keys, values]) {
            write_rows(cpu, cache, self.first_slot..self.first_slot + self.tokens, rows);
        }
    }

    fn attend(&mut self, cpu: &mut Cpu, _cache: KvId, shape: Attention, queries: &[f32], out: &mut [f32]) {
        let kv = KvTensors::of(&self.tensors[0], &self.tensors[1]).expect("they were checked");
        attend(cpu, shape, queries, kv, &self.queries, out);
    }

    /// transformers keeps `[channels, kernel_size]` for each sequence, which is one input more than the kernel needs.
    fn with_conv_history(&mut self, cpu: &Cpu, id: StateId, x: &Activations, convolve: &mut dyn FnMut(StateSlices)) {
        let (tensor, tokens) = (&mut self.tensors[id.0], self.tokens);
        let (channels, kernel_size) = (x.width(), tensor.width());
        let length = channels * kernel_size;
        let updated = tensor.update(|stored| {
            let mut by_time = vec![0.0; stored.len()];
            cpu.pool().for_chunks(&mut by_time, length, |sequence, by_time| {
                transpose(&stored[sequence * length..][..length], kernel_size, by_time);
                // The first row is not the kernel's, and becomes what will then be the oldest of the kept inputs.
                match tokens.checked_sub(kernel_size) {
                    Some(token) => by_time[..channels].copy_from_slice(x.row(sequence * tokens + token)),
                    None => by_time.copy_within(tokens * channels..(tokens + 1) * channels, 0),
                }
            });
            let histories = by_time.chunks_exact_mut(length).map(|by_time| (tokens, &mut by_time[channels..]));
            convolve(&mut histories.collect::<Vec<_>>());
            cpu.pool().for_chunks(stored, length, |sequence, stored| {
                for (time, row) in by_time[sequence * length..][..length].chunks_exact(channels).enumerate() {
                    stored.chunks_exact_mut(kernel_size).zip(row).for_each(|(channel, &value)| channel[time] = value);
                }
            });
            Ok(())
        });
        updated.expect("the state was checked");
    }

    fn with_state(&mut self, id: StateId, update: &mut dyn FnMut(StateSlices)) {
        let updated = self.tensors[id.0].update(|states| {
            let sequences = states.chunks_exact_mut(states.len() / self.batches);
            update(&mut sequences.map(|state| (self.tokens, state)).collect::<Vec<_>>());
            Ok(())
        });
        updated.expect("the state was checked");
    }
}
