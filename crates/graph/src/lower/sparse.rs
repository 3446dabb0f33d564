//! The operations of attention to compressed entries, and of its indexer. Comments give the width of a row.

use packwise_arch::blueprint::{CompressedAttention, Compressor, Indexer};

use super::Lowering;
use crate::builder::Value;
use crate::{AttentionOp, Compress, KvId, KvSpec, Op, SparseAttention, Visible};

impl Lowering<'_> {
    pub(super) fn compressed_attention(&mut self, attention: &CompressedAttention, x: Value) -> Value {
        let CompressedAttention { heads, query_down: (down, down_norm), rope, scale, .. } = *attention;
        let head_dim = attention.key.outputs;
        let cache = self.key_cache(head_dim, 1, Some(attention.window));
        let mut keys = self.linear("keys", &attention.key, x); // head_dim
        keys = self.norm(&Some(attention.key_norm), keys);
        keys = self.rotated(cache, rope, keys);
        self.graph.effect(Op::WriteKv(cache), &[keys]);

        let mut low_rank = self.linear("low_rank_queries", &down, x);
        low_rank = self.norm(&Some(down_norm), low_rank);
        let entries = attention.compressor.map(|compressor| self.compress(&compressor, x));
        let selected = attention.indexer.map(|indexer| self.select(&indexer, x, low_rank));
        let mut queries = self.linear("queries", &attention.query, low_rank); // heads * head_dim
        queries = self.norm(&Some(attention.query_norm), queries);
        queries = self.rotated(cache, rope, queries);

        let sinks = Some(attention.sinks);
        let dense = AttentionOp { cache, heads, scale, soft_cap: None, sinks, causal: true, latent: false };
        let op = Op::SparseAttention(SparseAttention { dense, visible: Visible::WindowAnd(entries) });
        let inputs: Vec<Value> = [queries].into_iter().chain(selected).collect();
        let mut context = self.graph.compute("context", queries.width, op, &inputs);
        context = self.hadamard(cache, head_dim, context);
        context = self.graph.map(Op::Rope { rope: attention.inverse_rope, head_dim }, &[context]);
        context = self.per_head("context", attention.output_down, context);
        self.linear("attention_output", &attention.output, context)
    }

    /// The indices of each token's groups. `query_input` is what the indexer's queries are projected from.
    pub(super) fn select(&mut self, indexer: &Indexer, x: Value, query_input: Value) -> Value {
        let cache = self.compress(&indexer.keys, x);
        let mut queries = self.linear("index_queries", &indexer.query, query_input);
        queries = self.norm(&indexer.query_norm, queries);
        queries = self.rotated(cache, indexer.rope, queries);
        let weights = indexer.head_weights.map(|linear| self.linear("head_weights", &linear, x));
        let inputs: Vec<Value> = [queries].into_iter().chain(weights).collect();
        self.graph.compute("selected", indexer.count, Op::Select { cache, count: indexer.count }, &inputs)
    }

    /// Writes the entries of the groups that end in this batch, and returns their cache.
    fn compress(&mut self, compressor: &Compressor, x: Value) -> KvId {
        let (ratio, width) = (compressor.ratio, compressor.norm.width);
        let cache = self.key_cache(width, ratio, None);
        let values = self.linear("group_values", &compressor.values, x); // width, or twice that
        let gates = compressor.gate.map(|(gate, _)| self.linear("group_gates", &gate, x));
        let state = self.state(Compress::STATE_PER_VALUE * values.width);
        let op = Op::Compress(Compress { ratio, width, bias: compressor.gate.map(|(_, bias)| bias), state });
        let inputs: Vec<Value> = [values].into_iter().chain(gates).collect();
        let mut entries = self.graph.compute("entries", width, op, &inputs);
        entries = self.norm(&Some(compressor.norm), entries);
        entries = self.rotated(cache, compressor.rope, entries);
        self.graph.effect(Op::WriteKv(cache), &[entries]);
        cache
    }

    /// Declares a cache of one head that has only keys.
    fn key_cache(&mut self, key_dim: usize, ratio: usize, window: Option<usize>) -> KvId {
        self.kv_caches.push(KvSpec { layer: self.layer, heads: 1, key_dim, value_dim: 0, window, ratio });
        KvId(self.kv_caches.len() - 1)
    }

    /// Heads in the form in which a cache holds its keys.
    fn rotated(&mut self, cache: KvId, rope: usize, heads: Value) -> Value {
        let head_dim = self.kv_caches[cache.0].key_dim;
        let heads = self.graph.map(Op::Rope { rope, head_dim }, &[heads]);
        self.hadamard(cache, head_dim, heads)
    }
}
