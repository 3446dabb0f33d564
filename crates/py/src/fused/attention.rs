//! A self-attention module: projections, rotary embedding, the write to the cache and attention.

use packwise_gguf::TensorType;
use packwise_kernels::{Activation, Cpu};
use pyo3::prelude::*;

use super::{Call, Norm};
use crate::attention::{Memory, Strided, attend};
use crate::buffer::Buffer;
use crate::linear::Linear;
use crate::tensor::Tensor;
use crate::{mask, refusal};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Attention {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    /// Whether each head's query is followed by a gate for its result.
    gated: bool,
    /// For each head's query and key.
    norms: Option<[Norm; 2]>,
    scale: f32,
    soft_cap: Option<f32>,
    causal: bool,
}

impl Attention {
    pub fn check(&self, width: usize) -> PyResult<()> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        ensure!(heads * head_dim > 0 && heads.is_multiple_of(kv_heads), "{heads} heads cannot share {kv_heads}");
        self.norms.iter().flatten().try_for_each(|norm| norm.check(head_dim))?;
        self.query.check(width, heads * head_dim * (1 + usize::from(self.gated)))?;
        self.key.check(width, kv_heads * head_dim)?;
        self.value.check(width, kv_heads * head_dim)?;
        self.output.check(heads * head_dim, width)
    }

    pub fn apply(&self, cpu: &mut Cpu, x: &[f32], call: &mut Call) -> PyResult<Buffer> {
        let (&Self { heads, kv_heads, head_dim, .. }, &mut Call { batches, tokens, .. }) = (self, &mut *call);
        let [mut queries, mut keys, values] = Linear::apply_all(cpu, x, [&self.query, &self.key, &self.value])?;
        let gate = self.gated.then(|| self.split_off_gate(cpu, &mut queries));
        for (norm, part) in self.norms.iter().flatten().zip([&mut queries, &mut keys]) {
            norm.apply(cpu, None, part)?;
        }
        self.rotate(cpu, call, [&mut queries, &mut keys])?;

        let start = call.counter()?.map(|counter| usize::try_from(*counter).unwrap_or(usize::MAX));
        let (memory, kind, length) = if let Some(cache) = &mut call.state {
            self.store(cpu, cache, start, [batches, tokens], [&keys, &values])?;
            let (memory, kind, shape) = Memory::of(&cache[0], &cache[1])?;
            (memory, kind, shape[2])
        } else {
            let strides = [tokens * kv_heads, 1, kv_heads].map(|rows| rows * head_dim * size_of::<f32>());
            let parts = [&keys, &values].map(|part| Strided::new(bytemuck::cast_slice(part), strides));
            (Memory(parts), TensorType::F32, tokens)
        };
        let runs = mask::runs(call.mask.as_ref(), self.causal, [batches, tokens, length])?;
        let mut shape = packwise_kernels::Attention::new(heads, kv_heads, head_dim, kind);
        (shape.scale, shape.soft_cap) = (self.scale, self.soft_cap);
        let mut mixed = Buffer::new(queries.len());
        attend(cpu, shape, &queries, memory, &runs, &mut mixed);
        if let Some(mut gate) = gate {
            cpu.gate(Activation::Sigmoid, &mut gate, &mixed);
            mixed = gate;
        }
        self.output.apply(cpu, &mixed)
    }

    fn split_off_gate(&self, cpu: &Cpu, queries: &mut Buffer) -> Buffer {
        let [plain, gate] = [0, 1].map(|half| {
            let mut part = Buffer::new(queries.len() / 2);
            cpu.pool().for_rows(&mut part, self.head_dim, |head, row| {
                row.copy_from_slice(&queries[(2 * head + half) * row.len()..][..row.len()]);
            });
            part
        });
        *queries = plain;
        gate
    }

    /// transformers gives each of a pair's two values an angle of its own, and a hook may make them differ.
    fn rotate(&self, cpu: &Cpu, call: &Call, parts: [&mut Buffer; 2]) -> PyResult<()> {
        let [cos, sin] = call.angles.as_ref().ok_or_else(|| refusal("attention needs position embeddings"))?;
        let [sequences, tokens, turned] = cos.axes("position embeddings")?;
        ensure!(
            [1, call.batches].contains(&sequences) && tokens == call.tokens && sin.shape == cos.shape,
            "position embeddings of {:?} do not fit {} sequences of {} tokens",
            cos.shape,
            call.batches,
            call.tokens
        );
        ensure!(turned <= self.head_dim && turned % 2 == 0, "{turned} of a head's values cannot rotate");
        let (cos, sin, pairs) = (cos.floats()?, sin.floats()?, turned / 2);
        for (part, heads) in parts.into_iter().zip([self.heads, self.kv_heads]) {
            cpu.pool().for_rows(part, heads * self.head_dim, |token, row| {
                let start = token % (sequences * tokens) * turned;
                let (cos, sin) = (&cos[start..][..turned], &sin[start..][..turned]);
                let angles = |from| cos[from..].iter().zip(&sin[from..]);
                for head in row.chunks_exact_mut(self.head_dim) {
                    let (first, second) = head.split_at_mut(pairs);
                    for ((a, b), (for_a, for_b)) in first.iter_mut().zip(second).zip(angles(0).zip(angles(pairs))) {
                        (*a, *b) = (*a * for_a.0 - *b * for_a.1, *b * for_b.0 + *a * for_b.1);
                    }
                }
            });
        }
        Ok(())
    }

    /// Writes the new keys and values from position `start`, or else at the cache's end.
    fn store(
        &self,
        cpu: &Cpu,
        cache: &mut [Tensor; 2],
        start: Option<usize>,
        [batches, tokens]: [usize; 2],
        fresh: [&[f32]; 2],
    ) -> PyResult<()> {
        let (_, kind, shape @ [.., length, _]) = Memory::of(&cache[0], &cache[1])?;
        let expected = [batches, self.kv_heads, length, self.head_dim];
        ensure!(shape == expected, "the cache has the shape {shape:?}, but these inputs need {expected:?}");
        let start = start.unwrap_or(length.saturating_sub(tokens));
        ensure!(
            start.saturating_add(tokens) <= length,
            "the cache has {length} positions, too few for {tokens} after {start}; make a longer one"
        );
        let (row_bytes, sequence_len) = (self.head_dim * kind.block_bytes(), tokens * self.kv_heads * self.head_dim);
        for (cache, fresh) in cache.iter_mut().zip(fresh) {
            let strides = cache.strides.clone();
            let extent = Strided::offset(&strides, [0, self.kv_heads - 1, length.saturating_sub(1)]) + row_bytes;
            // Each sequence is a task, unless their rows are interleaved.
            let (together, task_bytes) = if strides[0] >= extent { (1, strides[0]) } else { (batches, usize::MAX) };
            cpu.pool().for_chunks(cache.memory_mut(), task_bytes, |task, memory| {
                let fresh = &fresh[task * sequence_len..][..together * sequence_len];
                for (index, row) in fresh.chunks_exact(self.head_dim).enumerate() {
                    let (token, head) = (index / self.kv_heads, index % self.kv_heads);
                    let offset = Strided::offset(&strides, [token / tokens, head, start + token % tokens]);
                    packwise_kernels::quantize(kind, row, &mut memory[offset..][..row_bytes])
                        .expect("it is a float type");
                }
            });
        }
        Ok(())
    }
}
