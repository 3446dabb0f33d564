//! The operations of blocks that keep a recurrent state. Comments give the width of a row.

use packwise_arch::blueprint::{Activation, Conv, DeltaNet, Linear, Mamba, ProjectionPair, ShortConv};
use packwise_kernels::StateSpace;

use super::Lowering;
use crate::builder::Value;
use crate::{DeltaRule, HostOp, Op, Scan, StateId, StateSpec};

impl Lowering<'_> {
    pub(super) fn delta_net(&mut self, net: &DeltaNet, x: Value) -> Value {
        let DeltaNet { key_heads, value_heads, key_dim, value_dim, tiled, decay_bias, decay_rate, .. } = *net;
        let x = self.mask_padding(x);
        let inner = value_heads / key_heads;
        let (qkv, gate) = match &net.qkv_gate {
            ProjectionPair::Apart([qkv, gate]) => (self.linear("qkv", qkv, x), self.linear("gate", gate, x)),
            ProjectionPair::ByKeyHead(both) => {
                let lengths = [key_dim, key_dim, inner * value_dim, inner * value_dim];
                let [queries, keys, values, gate] = self.ungrouped(both, lengths, x);
                let queries_and_keys = self.join("qk", 1, [queries, keys]);
                (self.join("qkv", 1, [queries_and_keys, values]), gate)
            }
        }; // 2 * key_heads * key_dim + value_heads * value_dim, and value_heads * value_dim
        let [beta, decay] = match &net.beta_decay {
            ProjectionPair::Apart([beta, decay]) => [self.linear("beta", beta, x), self.linear("decay", decay, x)],
            ProjectionPair::ByKeyHead(both) => self.ungrouped(both, [inner; 2], x),
        }; // value_heads
        let qkv = self.conv(net.conv, true, qkv);

        let shape = packwise_kernels::DeltaNet { key_heads, value_heads, key_dim, value_dim, tiled };
        let state = self.state(value_heads * key_dim * value_dim);
        let op = Op::DeltaRule(DeltaRule { shape, state, decay_bias, decay_rate });
        let mut context = self.graph.compute("context", value_heads * value_dim, op, &[qkv, decay, beta]);
        context = self.norm(&Some(net.norm), context);
        context = self.graph.map(Op::Glu(net.gate_activation), &[gate, context]);
        self.linear("delta_net_output", &net.output, context)
    }

    /// A projection whose outputs are runs of these lengths over and over, as one value for each of the lengths.
    fn ungrouped<const N: usize>(&mut self, linear: &Linear, lengths: [usize; N], x: Value) -> [Value; N] {
        let (grouped, period, mut end) = (self.linear("grouped", linear, x), lengths.iter().sum(), 0);
        lengths.map(|length| {
            end += length;
            self.columns("part", end - length..end, period, grouped)
        })
    }

    pub(super) fn mamba(&mut self, mamba: &Mamba, x: Value) -> Value {
        let Mamba { heads, head_dim, groups, state_size, time_step_bias, decay_rate, skip, .. } = *mamba;
        let x = self.mask_padding(x);
        let gate = self.linear("gate", &mamba.gate, x); // heads * head_dim
        let mut inputs = self.linear("scan_inputs", &mamba.input, x); // heads * head_dim + 2 * groups * state_size
        let time_steps = self.linear("time_steps", &mamba.time_step, x); // heads
        inputs = self.conv(mamba.conv, true, inputs);
        inputs = self.mask_padding(inputs);

        let (shape, state) =
            (StateSpace { heads, head_dim, groups, state_size }, self.state(heads * head_dim * state_size));
        let op = Op::Scan(Scan { shape, state, time_step_bias, decay_rate, skip });
        let mut y = self.graph.compute("scanned", heads * head_dim, op, &[inputs, time_steps]);
        y = self.graph.map(Op::Glu(Activation::Silu), &[gate, y]);
        y = self.norm(&Some(mamba.norm), y);
        y = self.graph.map(Op::ScaleColumns(mamba.norm_weight), &[y]);
        self.linear("mamba_output", &mamba.output, y)
    }

    pub(super) fn short_conv(&mut self, block: &ShortConv, x: Value) -> Value {
        let x = self.mask_padding(x);
        let input_gate = self.linear("input_gate", &block.input_gate, x);
        let output_gate = self.linear("output_gate", &block.output_gate, x);
        let mut y = self.linear("conv_input", &block.input, x);
        y = self.graph.map(Op::Mul, &[y, input_gate]);
        y = self.conv(block.conv, false, y);
        y = self.graph.map(Op::Mul, &[y, output_gate]);
        self.linear("conv_output", &block.output, y)
    }

    pub(super) fn conv(&mut self, conv: Conv, silu: bool, x: Value) -> Value {
        let history = self.state(conv.history() * conv.channels);
        self.graph.compute(x.name, x.width, Op::Conv { conv, history, silu }, &[x])
    }

    /// Declares a recurrent state.
    pub(super) fn state(&mut self, values: usize) -> StateId {
        self.states.push(StateSpec { layer: self.layer, values });
        StateId(self.states.len() - 1)
    }

    /// Attention has a mask for padding. A recurrent block takes zeros in its place.
    fn mask_padding(&mut self, x: Value) -> Value {
        if self.has_padding { self.graph.map(Op::Host(HostOp::MaskPadding), &[x]) } else { x }
    }
}
