//! Residual blocks, and the operations of those that treat each token alone. Comments give the width of a row.

use std::ops::Range;

use packwise_arch::blueprint::{Activation, Block, Body, Experts, Mlp, PerLayerGate, Scoring};

use super::Lowering;
use crate::builder::Value;
use crate::{Input, Moe, Op};

impl Lowering<'_> {
    pub(super) fn residual_block(&mut self, block: &Block, hidden: Value) -> Value {
        if let Some(connection) = &block.connection {
            return self.connected_block(connection, block, hidden);
        }
        let update = self.branch(block, hidden);
        let sum = self.graph.map(Op::Add, &[hidden, update]);
        self.norm(&block.residual_norm, sum)
    }

    /// A block's body between its norms.
    pub(super) fn branch(&mut self, block: &Block, input: Value) -> Value {
        let x = self.norm(&block.pre_norm, input);
        let y = self.body(&block.body, x, input);
        let y = self.norm(&block.post_norm, y);
        self.scale(block.scale, y)
    }

    /// `block_input` is what the block's norm made `x` from.
    pub(super) fn body(&mut self, body: &Body, x: Value, block_input: Value) -> Value {
        match body {
            Body::Attention(attention) => self.attention(attention, x),
            Body::LatentAttention(attention) => self.latent_attention(attention, x),
            Body::CompressedAttention(attention) => self.compressed_attention(attention, x),
            Body::DeltaNet(net) => self.delta_net(net, x),
            Body::Mamba(mamba) => self.mamba(mamba, x),
            Body::ShortConv(conv) => self.short_conv(conv, x),
            Body::Mlp(mlp) => self.mlp(mlp, x),
            Body::Experts(experts) => self.moe(experts, x, block_input),
            Body::PerLayerGate(gate) => self.per_layer_gate(gate, x),
            Body::NgramEmbedding(ngrams) => self.ngram_embedding(ngrams, x),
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

    fn mlp(&mut self, mlp: &Mlp, x: Value) -> Value {
        let gate = mlp.gate.map(|gate| self.linear("gate", &gate, x));
        let up = match (mlp.gate, gate) {
            (Some(linear), Some(gate)) if linear.is(&mlp.up) => gate,
            _ => self.linear("up", &mlp.up, x),
        };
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
        logits = match experts.routing.scoring {
            Scoring::Softmax => logits,
            Scoring::Sigmoid => self.graph.map(Op::Activation(Activation::Sigmoid), &[logits]),
            Scoring::SqrtSoftplus => self.graph.map(Op::Activation(Activation::Softplus), &[logits]),
        };
        let lora = [&experts.gate, &experts.up, &experts.down].map(|linear| self.description.lora_of(linear));
        let op = Op::Moe(Box::new(Moe { experts: experts.clone(), lora }));
        let x = experts.latent.map_or(x, |[down, _]| self.linear("latent", &down, x));
        let y = self.graph.compute("moe_output", x.width, op, &[x, logits]);
        experts.latent.map_or(y, |[_, up]| self.linear("moe_output", &up, y))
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

    pub(super) fn join(&mut self, name: &'static str, runs: usize, [x, y]: [Value; 2]) -> Value {
        self.graph.compute(name, x.width + y.width, Op::Join { runs }, &[x, y])
    }

    pub(super) fn columns(&mut self, name: &'static str, columns: Range<usize>, period: usize, x: Value) -> Value {
        self.graph.compute(name, x.width / period * columns.len(), Op::Columns { columns, period }, &[x])
    }
}
