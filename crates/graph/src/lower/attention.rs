//! The operations of attention blocks. Comments give the width of a row.

use packwise_arch::blueprint::{Activation, Attention, KvSource, LatentAttention, Norm, PerHead};

use super::Lowering;
use crate::builder::Value;
use crate::{AttentionOp, KvId, KvSpec, Op, SparseAttention, Visible};

impl Lowering<'_> {
    pub(super) fn attention(&mut self, attention: &Attention, x: Value) -> Value {
        let Attention { heads, head_dim, value_dim, scale, soft_cap, sinks, causal, .. } = *attention;
        let cache = self.kv_cache(attention);
        let mut queries = self.linear("queries", &attention.query, x); // heads * head_dim, and the gates
        let softplus_gates = attention.softplus_gate.map(|gate| self.linear("gates", &gate, x));
        self.write_kv(attention, cache, x);

        let mut gates = None;
        if attention.gated {
            let period = head_dim + value_dim;
            gates = Some(self.columns("gates", head_dim..period, period, queries));
            queries = self.columns("queries", 0..head_dim, period, queries);
        }
        queries = self.norm_and_rope(attention, &attention.query_norm, queries);
        if let Some(temperature) = attention.temperature {
            queries = self.graph.map(Op::Temperature(temperature), &[queries]);
        }
        queries = self.hadamard(cache, head_dim, queries);

        let dense = AttentionOp { cache, heads, scale, soft_cap, sinks, causal, latent: false };
        let (op, inputs) = match &attention.indexer {
            Some(indexer) => {
                let op = SparseAttention { dense, visible: Visible::Groups(indexer.keys.ratio) };
                (Op::SparseAttention(op), vec![queries, self.select(indexer, x, x)])
            }
            None => (Op::Attention(dense), vec![queries]),
        };
        let mut context = self.graph.compute("context", heads * value_dim, op, &inputs);
        context = self.hadamard(cache, value_dim, context);
        if let Some(gates) = gates {
            context = self.graph.map(Op::Glu(Activation::Sigmoid), &[gates, context]);
        }
        if let Some(gates) = softplus_gates {
            let gates = self.graph.map(Op::Activation(Activation::Softplus), &[gates]);
            context = self.graph.map(Op::Mul, &[context, gates]);
        }
        self.linear("attention_output", &attention.output, context)
    }

    /// Caches the block's keys and values, unless it shares another's.
    pub(super) fn write_kv(&mut self, attention: &Attention, cache: KvId, x: Value) {
        let KvSource::Own { key, value, key_norm, value_norm } = &attention.kv else { return };
        let mut keys = self.linear("keys", key, x); // kv_heads * head_dim
        let mut values = value.map_or(keys, |value| self.linear("values", &value, x)); // kv_heads * value_dim
        values = self.norm(value_norm, values);
        values = self.hadamard(cache, attention.value_dim, values);
        keys = self.norm_and_rope(attention, key_norm, keys);
        keys = self.hadamard(cache, attention.head_dim, keys);
        self.graph.effect(Op::WriteKv(cache), &[keys, values]);
    }

    /// Queries are taken into the latent space and results out of it, so that all heads attend to the cached latents
    /// themselves. The cache holds the latent as its key and the rotated key as its value, as transformers' does.
    pub(super) fn latent_attention(&mut self, attention: &LatentAttention, x: Value) -> Value {
        let (heads, latent_dim, rope_dim) = (attention.heads, attention.latent.outputs, attention.rope_key.outputs);
        let spec =
            KvSpec { layer: self.layer, heads: 1, key_dim: latent_dim, value_dim: rope_dim, window: None, ratio: 1 };
        self.kv_caches.push(spec);
        let cache = KvId(self.kv_caches.len() - 1);

        let mut latents = self.linear("latents", &attention.latent, x); // latent_dim
        let rope_keys = self.linear("rope_keys", &attention.rope_key, x); // rope_dim
        let low_rank = attention.query_down.map_or(x, |(down, norm)| {
            let low_rank = self.linear("low_rank_queries", &down, x);
            self.norm(&Some(norm), low_rank)
        });
        let queries = self.linear("queries", &attention.query, low_rank); // heads * (plain_dim + rope_dim)
        latents = self.norm(&Some(attention.latent_norm), latents);
        latents = self.hadamard(cache, latent_dim, latents);
        let rope_keys = self.rotated_part(attention, cache, rope_keys);
        self.graph.effect(Op::WriteKv(cache), &[latents, rope_keys]);

        let period = queries.width / heads;
        let plain = self.columns("queries", 0..period - rope_dim, period, queries);
        let rotated = self.columns("rope_queries", period - rope_dim..period, period, queries);
        let plain = self.per_head("latent_queries", attention.query_to_latent, plain); // heads * latent_dim
        let parts = [self.hadamard(cache, latent_dim, plain), self.rotated_part(attention, cache, rotated)];
        let queries = self.join("queries", heads, parts);

        let (scale, soft_cap, sinks) = (attention.scale, None, None);
        let op = Op::Attention(AttentionOp { cache, heads, scale, soft_cap, sinks, causal: true, latent: true });
        let mut context = self.graph.compute("context", heads * latent_dim, op, &[queries]);
        context = self.hadamard(cache, latent_dim, context);
        context = self.per_head("context", attention.latent_to_value, context);
        self.linear("attention_output", &attention.output, context)
    }

    fn rotated_part(&mut self, attention: &LatentAttention, cache: KvId, mut heads: Value) -> Value {
        let head_dim = attention.rope_key.outputs;
        if attention.separates_pairs {
            let halves = [0..1, 1..2].map(|member| self.columns(heads.name, member, 2, heads));
            heads = self.join(heads.name, heads.width / head_dim, halves);
        }
        heads = self.graph.map(Op::Rope { rope: attention.rope, head_dim }, &[heads]);
        self.hadamard(cache, head_dim, heads)
    }

    pub(super) fn per_head(&mut self, name: &'static str, product: PerHead, x: Value) -> Value {
        let outputs = if product.transposed { product.columns } else { product.rows };
        self.graph.compute(name, product.heads * outputs, Op::PerHead(product), &[x])
    }

    /// Declares the block's KV cache, or finds the one that it shares.
    pub(super) fn kv_cache(&mut self, attention: &Attention) -> KvId {
        let layer = match attention.kv {
            KvSource::Own { .. } => self.layer,
            KvSource::SharedWith(owner) => {
                // A layer that is lowered without its owner declares the cache, and never writes to it.
                if let Some(index) = self.kv_caches.iter().position(|cache| cache.layer == owner) {
                    return KvId(index);
                }
                owner
            }
        };
        let Attention { kv_heads, head_dim, value_dim, window, .. } = *attention;
        self.kv_caches.push(KvSpec { layer, heads: kv_heads, key_dim: head_dim, value_dim, window, ratio: 1 });
        KvId(self.kv_caches.len() - 1)
    }

    fn norm_and_rope(&mut self, attention: &Attention, norm: &Option<Norm>, mut heads: Value) -> Value {
        let (before, after) = if attention.norms_follow_rope { (&None, norm) } else { (norm, &None) };
        heads = self.norm(before, heads);
        if self.description.tower().is_some_and(|tower| tower.ropes_halves_apart) {
            // Swapping the middle quarters puts each pair half a head apart. Queries and keys both stay in that order.
            let quarter = attention.head_dim / 4;
            let members =
                [0..quarter, quarter..2 * quarter].map(|run| self.columns(heads.name, run, 2 * quarter, heads));
            heads = self.join(heads.name, heads.width / attention.head_dim, members);
        }
        if let Some(rope) = attention.rope {
            heads = self.graph.map(Op::Rope { rope, head_dim: attention.head_dim }, &[heads]);
        }
        self.norm(after, heads)
    }

    /// A few channels of a trained model's keys are far larger than the rest, and would set the scale of their whole
    /// block in a quantized cache. The Hadamard transform evens them out. It is orthogonal and its own inverse, so
    /// attention is unchanged if it is applied to queries, keys and values, and once more to the result.
    pub(super) fn hadamard(&mut self, cache: KvId, head_dim: usize, heads: Value) -> Value {
        if self.quantized_kv { self.graph.map(Op::Hadamard { cache, head_dim }, &[heads]) } else { heads }
    }
}
