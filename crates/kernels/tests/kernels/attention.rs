use fastrand::Rng;
use packwise_gguf::TensorType::{self, *};
use packwise_kernels::{Attention, Cpu, KV_TILE, KvCache, KvTile, Queries};

use crate::support::*;

/// Keys and values as `[position][kv_head][head_dim]`, which every sequence shares.
pub struct Cache {
    keys: Vec<u8>,
    values: Vec<u8>,
    row_bytes: [usize; 2],
    kv_heads: usize,
}

impl KvCache for Cache {
    fn tile(&self, _: usize, kv_head: usize, tile: usize) -> KvTile<'_> {
        let [key, value] = self.row_bytes.map(|bytes| (tile * KV_TILE * self.kv_heads + kv_head) * bytes);
        KvTile { keys: &self.keys[key..], values: &self.values[value..], stride: self.kv_heads * self.row_bytes[0] }
    }

    fn value_stride(&self) -> Option<usize> {
        Some(self.kv_heads * self.row_bytes[1])
    }
}

pub fn cache(rng: &mut Rng, shape: &Attention, length: usize) -> Cache {
    let dims = shape.cached_dims();
    let [keys, values] = dims.map(|dim| pack(shape.kv_type, &noise(rng, length * shape.kv_heads * dim)));
    Cache { keys, values, row_bytes: dims.map(|dim| shape.kv_type.row_bytes(dim).unwrap()), kv_heads: shape.kv_heads }
}

pub fn attend(cpu: &mut Cpu, shape: &Attention, cache: &Cache, queries: &[f32], sequences: &[Queries]) -> Vec<f32> {
    let mut out = vec![f32::NAN; queries.len() / shape.head_dim * shape.output_dim()];
    cpu.attention(shape, queries, sequences, cache, &mut out);
    out
}

fn reference(shape: &Attention, cache: &Cache, queries: &[f32], Queries { tokens, length }: Queries) -> Vec<f64> {
    let (mut keys, mut values, dim) =
        (unpack(shape.kv_type, &cache.keys), unpack(shape.kv_type, &cache.values), shape.head_dim);
    if shape.latent {
        let [latent_dim, rest_dim] = shape.cached_dims();
        let parts = keys.chunks(latent_dim).zip(values.chunks(rest_dim));
        (keys, values) = (parts.flat_map(|(latent, rest)| [latent, rest].concat()).collect(), keys);
    }
    let mut out = Vec::new();
    for (index, query) in queries.chunks(dim).enumerate() {
        let (head, position) = (index % shape.heads, length - tokens + index / shape.heads);
        let row = |at: usize| at * shape.kv_heads + head * shape.kv_heads / shape.heads;
        let seen = |&at: &usize| {
            (!shape.causal || at <= position) && shape.window.is_none_or(|window| position.abs_diff(at) < window)
        };
        let weigh = |at: usize| {
            let score = dot(query, &keys[row(at) * dim..]) * f64::from(shape.scale);
            (at, shape.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()).exp())
        };
        let weights: Vec<(usize, f64)> = (0..length).filter(seen).map(weigh).collect();
        let total = weights.iter().map(|(_, weight)| weight).sum::<f64>()
            + shape.sinks.map_or(0.0, |sinks| f64::from(sinks[head]).exp());
        out.extend((0..shape.output_dim()).map(|i| {
            weights
                .iter()
                .map(|&(at, weight)| weight * f64::from(values[row(at) * shape.output_dim() + i]))
                .sum::<f64>()
                / total
        }));
    }
    out
}

pub fn shapes() -> Vec<Attention<'static>> {
    let shape = |heads, kv_heads, dim, kind: TensorType, edit: fn(&mut Attention)| {
        let mut shape = Attention::new(heads, kv_heads, dim, kind);
        shape.scale *= 6.0;
        edit(&mut shape);
        shape
    };
    vec![
        shape(8, 2, 64, F16, |_| ()),
        shape(3, 1, 32, F16, |shape| shape.window = Some(45)),
        shape(2, 2, 10, F32, |shape| shape.soft_cap = Some(2.0)),
        shape(5, 1, 40, F16, |shape| shape.sinks = Some(&[0.5, -1.0, 3.0, 0.0, 6.0])),
        shape(2, 1, 12, BF16, |shape| shape.causal = false),
        shape(4, 2, 32, F16, |shape| (shape.causal, shape.window) = (false, Some(9))),
        shape(2, 1, 64, Q8_0, |shape| shape.window = Some(1)),
        shape(2, 2, 32, Q4_0, |_| ()),
    ]
}

#[test]
fn attention_matches_a_plain_softmax() {
    let mut rng = Rng::with_seed(1);
    let unequal_widths = [(48, 32, F16), (10, 70, F32), (96, 32, Q8_0)].map(|(key_dim, value_dim, kind)| {
        let mut shape = Attention::new(4, 2, key_dim, kind);
        shape.value_dim = Some(value_dim);
        shape
    });
    let latent = [(96, 64, F16), (45, 35, F16), (96, 32, Q8_0)].map(|(key_dim, value_dim, kind)| {
        let mut shape = Attention::new(5, 1, key_dim, kind);
        (shape.value_dim, shape.latent) = (Some(value_dim), true);
        shape
    });
    for shape in shapes().into_iter().chain(unequal_widths).chain(latent) {
        for (tokens, length) in [(1, 1), (37, 37), (3, 64), (2, 1025), (40, 530)] {
            let (cache, queries) =
                (cache(&mut rng, &shape, length), noise(&mut rng, tokens * shape.heads * shape.head_dim));
            let expected = reference(&shape, &cache, &queries, Queries { tokens, length });
            for cpu in &mut cpus(2) {
                let out = attend(cpu, &shape, &cache, &queries, &[Queries { tokens, length }]);
                assert_close(&out, &expected, 5e-6, (cpu.isa(), shape, tokens, length));
            }
        }
    }
}

#[test]
fn a_token_does_not_depend_on_chunks_batches_or_threads() {
    let mut rng = Rng::with_seed(2);
    for shape in shapes().into_iter().filter(|shape| shape.causal).take(4) {
        let (first, tokens, width) = (500, 25, shape.heads * shape.head_dim);
        let (cache, queries) = (cache(&mut rng, &shape, first + tokens), noise(&mut rng, tokens * width));
        for (one, many) in cpus(1).iter_mut().zip(&mut cpus(4)) {
            let whole = bits(&attend(one, &shape, &cache, &queries, &[Queries { tokens, length: first + tokens }]));
            for step in [1, 5] {
                let parts: Vec<Queries> =
                    (1..=tokens / step).map(|n| Queries { tokens: step, length: first + n * step }).collect();
                let apart = parts.iter().zip(queries.chunks(step * width));
                let apart: Vec<f32> =
                    apart.flat_map(|(&part, queries)| attend(many, &shape, &cache, queries, &[part])).collect();
                assert!(bits(&apart) == whole, "{} {shape:?} in chunks of {step}", one.isa());
                assert!(
                    bits(&attend(many, &shape, &cache, &queries, &parts)) == whole,
                    "{} {shape:?} batched",
                    one.isa()
                );
            }
        }
    }
}
