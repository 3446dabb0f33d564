//! The forward pass over one chunk of tokens, for any blueprint.

use std::ops::Range;

use packwise_arch::Description;
use packwise_arch::blueprint::{
    Activation, Attention, Block, DeltaNet, Dense, Embedding, Experts, FeedForward, KvSource, Layer, Linear, Mixer,
    MtpInput, Norm, PerLayerEmbedding, PerLayerGate, ShortConv,
};

use crate::Observer;
use crate::backend::Buffer::{self, Gate, Input, Key, Logits, Mixed, Query, Result, Side, Stream, Up, Value};
use crate::backend::{Backend, Combine, Index, Plan, Rescale};
use crate::cache::{Layout, PagePlace, StatePlace};

pub(crate) struct Pass<'a, 'o> {
    pub backend: &'a mut dyn Backend,
    pub description: &'a Description,
    pub layout: &'a Layout,
    pub plan: &'a Plan,
    pub observer: Option<&'a mut (dyn Observer + 'o)>,
    pub states: Option<&'a mut States>,
}

/// The final states that pass from a model to its prediction block. Both have a row for each token of a call.
#[derive(Default)]
pub(crate) struct States {
    /// What a prediction block joins to its tokens.
    pub given: Vec<f32>,
    pub made: Vec<f32>,
}

impl Pass<'_, '_> {
    /// Runs the layers and the final norm. The stream is left with the wanted rows only.
    pub fn body(&mut self) {
        let blueprint = self.description.blueprint();
        let needs_all_rows = self.observer.is_some() || self.states.is_some();
        self.backend.begin(self.plan);
        self.embed(&blueprint.embedding, blueprint.hidden);
        self.show_stream(0);
        for (index, layer) in blueprint.layers.iter().enumerate() {
            self.backend.begin_layer(index);
            self.mix(layer, index);
            // After the last mixer nothing looks at another row, so rows that nobody wants can stop here.
            if index + 1 == blueprint.layers.len() && !needs_all_rows {
                if self.plan.wanted.is_empty() {
                    return;
                }
                self.backend.keep_wanted(self.plan, Stream);
                if layer.per_layer.is_some() {
                    self.backend.keep_wanted(self.plan, Side);
                }
            }
            self.finish_layer(layer, index);
            self.show_stream(index + 1);
        }
        self.normalize(&blueprint.final_norm, Stream);
        if let Some(states) = &mut self.states {
            states.made.extend_from_slice(self.backend.read(Stream));
        }
        if needs_all_rows {
            self.backend.keep_wanted(self.plan, Stream);
        }
    }

    /// Fills `Logits` for some of the rows that [`Self::body`] left.
    pub fn head(&mut self, head: &Linear, rows: Range<usize>) {
        self.backend.copy_rows(Stream, rows, Input);
        self.project(Input, &[(head, Logits)]);
        if let Some(cap) = self.description.blueprint().logit_cap {
            self.backend.rescale(Rescale::SoftCap(cap), Logits);
        }
    }

    fn embed(&mut self, embedding: &Embedding, hidden: usize) {
        self.look_up(embedding.tokens, hidden, Index::Token, Stream);
        self.scale(embedding.scale, Stream);
        for (table, index) in [(embedding.token_types, Index::First), (embedding.positions, Index::Position)] {
            if let Some(table) = table {
                self.look_up(table, hidden, index, Result);
                self.backend.combine(Combine::Add, Stream, Result);
            }
        }
        self.normalize(&embedding.norm, Stream);
        if let Some(per_layer) = &embedding.per_layer {
            self.per_layer_embedding(per_layer);
        }
        if let Some(mtp_input) = &embedding.mtp_input {
            self.join(mtp_input, hidden);
        }
    }

    fn join(&mut self, mtp_input: &MtpInput, hidden: usize) {
        let states = self.states.as_ref().expect("a prediction block is given states");
        self.backend.write(&states.given[states.made.len()..][..self.plan.tokens.len() * hidden], hidden, Result);
        self.backend.normalize(&mtp_input.hidden_norm, Result, Result);
        self.backend.normalize(&mtp_input.embedding_norm, Stream, Stream);
        let tokens = self.backend.read(Stream).to_vec();
        let pairs = tokens.chunks(hidden).zip(self.backend.read(Result).chunks(hidden));
        let joined = pairs.flat_map(<[_; 2]>::from).collect::<Vec<_>>().concat();
        self.backend.write(&joined, 2 * hidden, Input); // [tokens, 2 * hidden]
        self.project(Input, &[(&mtp_input.projection, Stream)]);
    }

    fn per_layer_embedding(&mut self, per_layer: &PerLayerEmbedding) {
        self.project(Stream, &[(&per_layer.projection, Side)]); // [tokens, layers * width]
        self.scale((per_layer.projection.inputs as f32).sqrt().recip(), Side);
        self.backend.normalize(&per_layer.norm, Side, Side);
        self.look_up(per_layer.tokens, per_layer.projection.outputs, Index::Token, Up);
        self.scale((per_layer.width as f32).sqrt(), Up);
        self.backend.combine(Combine::Add, Side, Up);
        self.scale(std::f32::consts::FRAC_1_SQRT_2, Side);
    }

    fn mix(&mut self, layer: &Layer, index: usize) {
        let (pages, state) = (self.layout.page_places[index], &self.layout.state_places[index]);
        self.residual(&layer.mixer, |pass, mixer, input| match mixer {
            Mixer::Attention(attention) => pass.attention(attention, pages.expect("attention has pages"), input),
            Mixer::DeltaNet(net) => pass.delta_net(net, state, input),
            Mixer::ShortConv(mixer) => pass.short_conv(mixer, state, input),
        });
    }

    fn finish_layer(&mut self, layer: &Layer, index: usize) {
        self.residual(&layer.feed_forward, Self::feed_forward);
        if let Some(per_layer) = &layer.per_layer {
            self.residual(per_layer, |pass, gate, input| pass.per_layer_gate(gate, index, input));
        }
        if let Some(scale) = layer.output_scale {
            self.backend.rescale(Rescale::ByTensor(scale), Stream);
        }
    }

    /// Adds a block to the stream.
    fn residual<T>(&mut self, block: &Block<T>, body: impl FnOnce(&mut Self, &T, Buffer)) {
        self.branch(block, body);
        self.backend.combine(Combine::Add, Stream, Result);
        self.normalize(&block.residual_norm, Stream);
    }

    /// Runs a block's body between its norms. The body reads the buffer it is given, and writes `Result`.
    fn branch<T>(&mut self, block: &Block<T>, body: impl FnOnce(&mut Self, &T, Buffer)) {
        let input = block.pre_norm.as_ref().map_or(Stream, |norm| {
            self.backend.normalize(norm, Stream, Input);
            Input
        });
        body(self, &block.body, input);
        self.normalize(&block.post_norm, Result);
    }

    fn attention(&mut self, attention: &Attention, place: PagePlace, input: Buffer) {
        let dim = attention.head_dim;
        let query = (&attention.query, if attention.gated { Up } else { Query }); // [tokens, heads * dim]
        match &attention.kv {
            KvSource::SharedWith(_) => self.project(input, &[query]),
            KvSource::Own { key, value, key_norm, value_norm } => {
                if let Some(value) = value {
                    self.project(input, &[query, (key, Key), (value, Value)]); // [tokens, kv_heads * dim]
                } else {
                    self.project(input, &[query, (key, Key)]);
                    self.backend.pick_columns(Key, 0..dim, dim, Value);
                }
                self.position(attention, key_norm, Key);
                self.normalize(value_norm, Value);
                self.backend.remember(self.plan, attention, place, Key, Value);
            }
        }
        if attention.gated {
            self.backend.pick_columns(Up, 0..dim, 2 * dim, Query);
            self.backend.pick_columns(Up, dim..2 * dim, 2 * dim, Gate);
        }
        self.position(attention, &attention.query_norm, Query);
        self.backend.attend(self.plan, attention, place, Query, Mixed);
        if attention.gated {
            self.backend.combine(Combine::SigmoidGate, Mixed, Gate);
        }
        self.project(Mixed, &[(&attention.output, Result)]);
    }

    /// Normalizes and rotates each head of the queries or keys.
    fn position(&mut self, attention: &Attention, norm: &Option<Norm>, heads: Buffer) {
        self.normalize(norm, heads);
        if let Some(rope) = attention.rope {
            self.backend.rotate(rope, attention.head_dim, heads);
        }
    }

    fn delta_net(&mut self, net: &DeltaNet, place: &StatePlace, input: Buffer) {
        let (decay, beta) = (Key, Value); // [tokens, value_heads]
        self.project(input, &[(&net.qkv, Up), (&net.gate, Gate), (&net.decay, decay), (&net.beta, beta)]);
        self.backend.convolve(self.plan, net.conv, place, true, Up, Query);
        self.backend.delta_net(self.plan, net, place, [Query, decay, beta], Mixed); // [tokens, value_heads * dim]
        self.backend.normalize(&net.norm, Mixed, Mixed);
        self.backend.activate(Activation::Silu, Gate, Some(Mixed));
        self.project(Gate, &[(&net.output, Result)]);
    }

    fn short_conv(&mut self, mixer: &ShortConv, place: &StatePlace, input: Buffer) {
        self.project(input, &[(&mixer.input_gate, Key), (&mixer.output_gate, Gate), (&mixer.input, Value)]);
        self.backend.combine(Combine::Multiply, Value, Key);
        self.backend.convolve(self.plan, mixer.conv, place, false, Value, Mixed);
        self.backend.combine(Combine::Multiply, Mixed, Gate);
        self.project(Mixed, &[(&mixer.output, Result)]);
    }

    fn feed_forward(&mut self, feed_forward: &FeedForward, input: Buffer) {
        match feed_forward {
            FeedForward::Dense(dense) => self.dense(dense, input, Result),
            FeedForward::Experts { routed, shared: None } => {
                self.project(input, &[(&routed.router, Key)]);
                self.experts(routed, Key, input);
            }
            FeedForward::Experts { routed, shared: Some((gate, shared)) } => {
                self.project(input, &[(&routed.router, Key), (gate, Value)]);
                self.experts(routed, Key, input);
                self.dense(shared, input, Mixed);
                self.backend.combine(Combine::SigmoidGate, Mixed, Value);
                self.backend.combine(Combine::Add, Result, Mixed);
            }
            FeedForward::Branches { dense, routed, router_norm } => {
                self.branch(dense, |pass, dense, input| pass.dense(dense, input, Result));
                let hidden = dense.body.down.outputs;
                self.backend.pick_columns(Result, 0..hidden, hidden, Mixed);
                self.backend.normalize(router_norm, Stream, Input);
                self.project(Input, &[(&routed.body.router, Key)]);
                self.branch(routed, |pass, experts, input| pass.experts(experts, Key, input));
                self.backend.combine(Combine::Add, Result, Mixed);
            }
        }
    }

    fn dense(&mut self, dense: &Dense, input: Buffer, output: Buffer) {
        match &dense.gate {
            Some(gate) => self.project(input, &[(gate, Gate), (&dense.up, Up)]), // [tokens, width]
            None => self.project(input, &[(&dense.up, Gate)]),
        }
        self.backend.activate(dense.activation, Gate, dense.gate.map(|_| Up));
        self.project(Gate, &[(&dense.down, output)]);
    }

    fn experts(&mut self, experts: &Experts, scores: Buffer, input: Buffer) {
        self.scale(experts.router_scale, scores); // [tokens, experts]
        self.backend.experts(experts, [scores, input, Result], self.observer.as_deref_mut());
    }

    fn per_layer_gate(&mut self, per_layer: &PerLayerGate, layer: usize, input: Buffer) {
        let (width, layers) = (per_layer.gate.outputs, self.description.blueprint().layers.len());
        self.project(input, &[(&per_layer.gate, Gate)]);
        self.backend.pick_columns(Side, layer * width..(layer + 1) * width, layers * width, Up);
        self.backend.activate(per_layer.activation, Gate, Some(Up));
        self.project(Gate, &[(&per_layer.output, Result)]);
    }

    fn project(&mut self, input: Buffer, outputs: &[(&Linear, Buffer)]) {
        if let Some(observer) = &mut self.observer {
            let rows = self.backend.read(input);
            // The parts of a fused tensor all see the same rows, which count once.
            for (linear, _) in outputs.iter().filter(|(linear, _)| linear.first_row == 0) {
                observer.matmul_input(&self.description.links()[linear.weight.0].tensor, None, rows);
            }
        }
        self.backend.project(input, outputs);
        self.adapt(input, outputs);
    }

    fn normalize(&mut self, norm: &Option<Norm>, target: Buffer) {
        if let Some(norm) = norm {
            self.backend.normalize(norm, target, target);
        }
    }

    fn scale(&mut self, factor: f32, target: Buffer) {
        if factor != 1.0 {
            self.backend.rescale(Rescale::By(factor), target);
        }
    }

    fn show_stream(&mut self, layers: usize) {
        if let Some(observer) = &mut self.observer {
            observer.stream(layers, self.backend.read(Stream));
        }
    }
}
