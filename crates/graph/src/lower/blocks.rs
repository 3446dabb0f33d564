//! The operations of each kind of block. Comments give the width of a row.

use std::ops::Range;

use packwise_arch::blueprint::{
    Activation, Attention, Block, Body, Conv, DeltaNet, Experts, KvSource, Mlp, PerLayerGate, ShortConv,
};

use super::Lowering;
use crate::builder::Value;
use crate::{AttentionOp, DeltaRule, HostOp, Input, KvId, KvSpec, Moe, Op, StateId, StateSpec};

impl Lowering<'_> {
    pub(super) fn residual_block(&mut self, block: &Block, hidden: Value) -> Value {
        let update = self.branch(block, hidden);
        let sum = self.graph.map(Op::Add, &[hidden, update]);
        self.norm(&block.residual_norm, sum)
    }

    /// A block's body between its norms.
    fn branch(&mut self, block: &Block, input: Value) -> Value {
        let x = self.norm(&block.pre_norm, input);
        let y = self.body(&block.body, x, input);
        self.norm(&block.post_norm, y)
    }

    /// `block_input` is what the block's norm made `x` from.
    pub(super) fn body(&mut self, body: &Body, x: Value, block_input: Value) -> Value {
        match body {
            Body::Attention(attention) => self.attention(attention, x),
            Body::DeltaNet(net) => self.delta_net(net, x),
            Body::ShortConv(conv) => self.short_conv(conv, x),
            Body::Mlp(mlp) => self.mlp(mlp, x),
            Body::Experts(experts) => self.moe(experts, x, block_input),
            Body::PerLayerGate(gate) => self.per_layer_gate(gate, x),
            Body::Gated { gate, body } => {
                let gate = self.linear("gate", gate, x); // 1
                let y = self.body(body, x, block_input);
                self.graph.map(Op::RowGate, &[y, gate])
            }
            Body::Parallel(blocks) => {
                let mut sum = self.branch(&blocks[0], x);
                for block in &blocks[1..] {
                    let y = self.branch(block, x);
                    sum = self.graph.map(Op::Add, &[sum, y]);
                }
                sum
            }
        }
    }

    fn attention(&mut self, attention: &Attention, x: Value) -> Value {
        let Attention { heads, head_dim, value_dim, scale, soft_cap, sinks, causal, .. } = *attention;
        let cache = self.kv_cache(attention);
        let mut queries = self.linear("queries", &attention.query, x); // heads * head_dim, and the gates

        if let KvSource::Own { key, value, key_norm, value_norm } = &attention.kv {
            let mut keys = self.linear("keys", key, x); // kv_heads * head_dim
            let mut values = value.map_or(keys, |value| self.linear("values", &value, x)); // kv_heads * value_dim
            values = self.norm(value_norm, values);
            values = self.hadamard(cache, value_dim, values);
            keys = self.norm(key_norm, keys);
            keys = self.rope(attention, keys);
            keys = self.hadamard(cache, head_dim, keys);
            self.graph.effect(Op::WriteKv(cache), &[keys, values]);
        }

        let mut gates = None;
        if attention.gated {
            let period = head_dim + value_dim;
            gates = Some(self.columns("gates", head_dim..period, period, queries));
            queries = self.columns("queries", 0..head_dim, period, queries);
        }
        queries = self.norm(&attention.query_norm, queries);
        queries = self.rope(attention, queries);
        queries = self.hadamard(cache, head_dim, queries);

        let op = Op::Attention(AttentionOp { cache, heads, scale, soft_cap, sinks, causal });
        let mut context = self.graph.compute("context", heads * value_dim, op, &[queries]);
        context = self.hadamard(cache, value_dim, context);
        if let Some(gates) = gates {
            context = self.graph.map(Op::Glu(Activation::Sigmoid), &[gates, context]);
        }
        self.linear("attention_output", &attention.output, context)
    }

    /// Declares the block's KV cache, or finds the one that it shares.
    fn kv_cache(&mut self, attention: &Attention) -> KvId {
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
        self.kv_caches.push(KvSpec { layer, heads: kv_heads, key_dim: head_dim, value_dim, window });
        KvId(self.kv_caches.len() - 1)
    }

    fn rope(&mut self, attention: &Attention, heads: Value) -> Value {
        let Some(rope) = attention.rope else { return heads };
        self.graph.map(Op::Rope { rope, head_dim: attention.head_dim }, &[heads])
    }

    /// A few channels of a trained model's keys are far larger than the rest, and would set the scale of their whole
    /// block in a quantized cache. The Hadamard transform evens them out. It is orthogonal and its own inverse, so
    /// attention is unchanged if it is applied to queries, keys and values, and once more to the result.
    fn hadamard(&mut self, cache: KvId, head_dim: usize, heads: Value) -> Value {
        if self.quantized_kv { self.graph.map(Op::Hadamard { cache, head_dim }, &[heads]) } else { heads }
    }

    fn delta_net(&mut self, net: &DeltaNet, x: Value) -> Value {
        let DeltaNet { key_heads, value_heads, key_dim, value_dim, tiled, decay_bias, decay_rate, .. } = *net;
        let x = self.mask_padding(x);
        let qkv = self.linear("qkv", &net.qkv, x); // 2 * key_heads * key_dim + value_heads * value_dim
        let gate = self.linear("gate", &net.gate, x); // value_heads * value_dim
        let decay = self.linear("decay", &net.decay, x); // value_heads
        let beta = self.linear("beta", &net.beta, x); // value_heads
        let qkv = self.conv(net.conv, true, qkv);

        let shape = packwise_kernels::DeltaNet { key_heads, value_heads, key_dim, value_dim, tiled };
        let state = self.state(value_heads * key_dim * value_dim);
        let op = Op::DeltaRule(DeltaRule { shape, state, decay_bias, decay_rate });
        let mut context = self.graph.compute("context", value_heads * value_dim, op, &[qkv, decay, beta]);
        context = self.norm(&Some(net.norm), context);
        context = self.graph.map(Op::Glu(Activation::Silu), &[gate, context]);
        self.linear("delta_net_output", &net.output, context)
    }

    fn short_conv(&mut self, block: &ShortConv, x: Value) -> Value {
        let x = self.mask_padding(x);
        let input_gate = self.linear("input_gate", &block.input_gate, x);
        let output_gate = self.linear("output_gate", &block.output_gate, x);
        let mut y = self.linear("conv_input", &block.input, x);
        y = self.graph.map(Op::Mul, &[y, input_gate]);
        y = self.conv(block.conv, false, y);
        y = self.graph.map(Op::Mul, &[y, output_gate]);
        self.linear("conv_output", &block.output, y)
    }

    fn conv(&mut self, conv: Conv, silu: bool, x: Value) -> Value {
        let history = self.state((conv.kernel_size - 1) * conv.channels);
        self.graph.compute(x.name, x.width, Op::Conv { conv, history, silu }, &[x])
    }

    /// Declares a recurrent state.
    fn state(&mut self, values: usize) -> StateId {
        self.states.push(StateSpec { layer: self.layer, values });
        StateId(self.states.len() - 1)
    }

    /// Attention has a mask for padding. A recurrent block takes zeros in its place.
    fn mask_padding(&mut self, x: Value) -> Value {
        if self.has_padding { self.graph.map(Op::Host(HostOp::MaskPadding), &[x]) } else { x }
    }

    fn mlp(&mut self, mlp: &Mlp, x: Value) -> Value {
        let gate = mlp.gate.map(|gate| self.linear("gate", &gate, x));
        let up = self.linear("up", &mlp.up, x);
        let activated = match gate {
            Some(gate) => self.graph.map(Op::Glu(mlp.activation), &[gate, up]),
            None => self.graph.map(Op::Activation(mlp.activation), &[up]),
        };
        self.linear("mlp_output", &mlp.down, activated)
    }

    fn moe(&mut self, experts: &Experts, x: Value, block_input: Value) -> Value {
        let router_input = if experts.router_norm.is_some() { self.norm(&experts.router_norm, block_input) } else { x };
        let mut logits = self.linear("router_logits", &experts.router, router_input); // experts.count
        logits = self.scale(experts.router_scale, logits);
        let lora = [&experts.gate, &experts.up, &experts.down].map(|linear| self.description.lora_of(linear));
        let op = Op::Moe(Box::new(Moe { experts: experts.clone(), lora }));
        self.graph.compute("moe_output", x.width, op, &[x, logits])
    }

    fn per_layer_gate(&mut self, block: &PerLayerGate, x: Value) -> Value {
        let gate = self.linear("gate", &block.gate, x);
        let start = self.layer * gate.width;
        let input = match self.per_layer_inputs {
            Some(all) => self.columns("per_layer_input", start..start + gate.width, all.width, all),
            None => self.input(Input::PerLayer, "per_layer_input", gate.width),
        };
        let gated = self.graph.map(Op::Glu(block.activation), &[gate, input]);
        self.linear("per_layer_output", &block.output, gated)
    }

    fn columns(&mut self, name: &'static str, columns: Range<usize>, period: usize, x: Value) -> Value {
        self.graph.compute(name, x.width / period * columns.len(), Op::Columns { columns, period }, &[x])
    }
}
