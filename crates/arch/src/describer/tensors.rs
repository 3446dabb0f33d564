//! Tensor and parameter names. These methods only record links; the source is checked against them all at the end.

use super::{Describer, Source};
use crate::blueprint::{Block, Body, Conv, Embedding, Layer, Linear, Norm, TensorId};
use crate::description::shape_of;
use crate::{Blueprint, Error, Link, Order, Result, Role, Storage, Transform, fused_name};

impl Describer<'_> {
    /// Links a tensor to a parameter. Both names are relative to the current layer.
    pub fn link(
        &mut self,
        tensor: &str,
        parameter: &str,
        shape: &[usize],
        role: Role,
        transform: Transform,
    ) -> TensorId {
        self.links.push(Link {
            tensor: format!("{}{tensor}", self.scope.0),
            shape: shape.to_vec(),
            parameter: format!("{}{parameter}", self.scope.1),
            parameter_shape: transform.parameter_shape(shape),
            role,
            transform,
            storage: Storage::default(),
        });
        TensorId(self.links.len() - 1)
    }

    /// Gives a link's parameter axes of length one that the tensor lacks.
    pub fn reshape_parameter(&mut self, tensor: TensorId, shape: &[usize]) {
        self.links[tensor.0].parameter_shape = shape.to_vec();
    }

    /// Gives a matrix another role, and a tensor with more axes.
    pub fn store_as(&mut self, tensor: TensorId, role: Role, shape: &[usize]) {
        self.links[tensor.0].role = role;
        self.links[tensor.0].storage.stored_shape = Some(shape.to_vec());
    }

    /// Transposes the stacks of experts that a checkpoint has with their inputs first.
    pub fn transpose_experts_as_saved(&mut self) {
        let Source::Checkpoint(checkpoint) = self.source else { return };
        for link in self.links.iter_mut().filter(|link| link.shape.len() == 3) {
            let saved = checkpoint.tensors.get(&link.parameter).map(|&(_, shape)| shape);
            if saved.is_some_and(|shape| shape.len() == 3 && shape != link.parameter_shape) {
                link.transform.transposed = true;
                link.parameter_shape.swap(1, 2);
            }
        }
    }

    pub fn vector(&mut self, tensor: &str, parameter: &str, length: usize) -> TensorId {
        self.link(tensor, parameter, &[length], Role::Vector, Transform::NONE)
    }

    /// Links two modules' `weight`.
    pub fn weight(
        &mut self,
        tensor: &str,
        module: &str,
        shape: &[usize],
        role: Role,
        transform: Transform,
    ) -> TensorId {
        self.link(&format!("{tensor}.weight"), &format!("{module}.weight"), shape, role, transform)
    }

    /// A plain linear module, of the shape `[outputs, inputs]`.
    pub fn linear(&mut self, tensor: &str, module: &str, shape: [usize; 2], bias: bool) -> Linear {
        self.linear_as(tensor, module, shape, bias, Transform::NONE)
    }

    pub fn linear_as(
        &mut self,
        tensor: &str,
        module: &str,
        shape: [usize; 2],
        bias: bool,
        transform: Transform,
    ) -> Linear {
        let [outputs, inputs] = shape;
        let weight = self.weight(tensor, module, &shape, Role::Matrix, transform);
        let rows = Transform { rows: transform.rows, ..Transform::NONE };
        let bias = bias
            .then(|| self.link(&format!("{tensor}.bias"), &format!("{module}.bias"), &[outputs], Role::Vector, rows));
        Linear { weight, bias, first_row: 0, outputs, inputs }
    }

    /// A module that computes queries, keys and values together. A file may still store them apart.
    pub fn qkv(&mut self, module: &str, widths: [usize; 3]) -> [Linear; 3] {
        let (total, hidden) = (widths.iter().sum(), self.hidden);
        if !self.file_has("attn_q.weight") {
            return self.linear("attn_qkv", module, [total, hidden], false).split(widths);
        }
        std::array::from_fn(|part| {
            let rows = Order::Run { first: widths[..part].iter().sum(), length: widths[part], total };
            let tensor = ["attn_q", "attn_k", "attn_v"][part];
            self.linear_as(tensor, module, [widths[part], hidden], false, Transform::rows(rows))
        })
    }

    /// A module that computes a gate and an up projection together, which a file stores as these two tensors.
    pub fn gate_and_up(&mut self, tensors: [&str; 2], module: &str, width: usize) -> [Linear; 2] {
        let hidden = self.hidden;
        if self.is_live() {
            return self.linear(tensors[0], module, [2 * width, hidden], false).split([width; 2]);
        }
        [false, true].map(|second| {
            let half = Transform::rows(Order::Half { second, length: width });
            self.linear_as(tensors[usize::from(second)], module, [width, hidden], false, half)
        })
    }

    /// An MoE router or gate, which is never quantized.
    pub fn router(&mut self, tensor: &str, module: &str, outputs: usize, bias: bool) -> Linear {
        let router = self.linear(tensor, module, [outputs, self.hidden], bias);
        self.links[router.weight.0].role = Role::Precise;
        if outputs == 1 {
            self.links[router.weight.0].shape = vec![self.hidden];
        }
        router
    }

    /// A small table of rows to add to the residual stream.
    pub fn f32_table(&mut self, tensor: &str, module: &str, rows: usize) -> TensorId {
        self.weight(tensor, module, &[rows, self.hidden], Role::Precise, Transform::NONE)
    }

    pub fn conv(
        &mut self,
        tensor: &str,
        module: &str,
        [channels, kernel_size]: [usize; 2],
        transform: Transform,
    ) -> Conv {
        let weight = self.weight(tensor, module, &[channels, kernel_size], Role::Vector, transform);
        self.reshape_parameter(weight, &[channels, 1, kernel_size]);
        Conv { weight, bias: None, channels, kernel_size, dilation: 1 }
    }

    /// An RMS norm of the residual stream.
    pub fn norm(&mut self, tensor: &str, module: &str) -> Norm {
        self.norm_of(tensor, module, self.hidden)
    }

    pub fn norm_of(&mut self, tensor: &str, module: &str, width: usize) -> Norm {
        let transform = Transform { values: self.norm_values, ..Transform::NONE };
        Norm {
            weight: Some(self.weight(tensor, module, &[width], Role::Vector, transform)),
            ..self.unweighted_norm(width)
        }
    }

    /// An RMS norm with no weight.
    pub fn unweighted_norm(&self, width: usize) -> Norm {
        Norm { centered: false, width, epsilon: self.epsilon, weight: None, bias: None }
    }

    pub fn layer_norm(&mut self, tensor: &str, module: &str) -> Norm {
        self.layer_norm_of(tensor, module, self.hidden, self.epsilon)
    }

    pub fn layer_norm_of(&mut self, tensor: &str, module: &str, width: usize, epsilon: f32) -> Norm {
        let norm = self.norm_of(tensor, module, width);
        let bias = self.vector(&format!("{tensor}.bias"), &format!("{module}.bias"), width);
        Norm { centered: true, epsilon, bias: Some(bias), ..norm }
    }

    /// Allows tensors, or parameters, whose names start like this although nothing reads them.
    pub fn ignore(&mut self, tensor: Option<&str>, parameter: &str) {
        let (tensors, parameters) = &self.scope;
        let name = if self.reads_gguf() {
            tensor.map(|name| format!("{tensors}{name}"))
        } else {
            Some(format!("{parameters}{parameter}"))
        };
        self.ignored.extend(name);
    }

    /// Whether the source is a file that holds this tensor in the current layer.
    pub fn file_has(&self, tensor: &str) -> bool {
        self.file_shape(&format!("{}{tensor}", self.scope.0)).is_some()
    }

    /// Whether the source is a file that holds the tensor of this full name, by itself or fused with others.
    pub fn file_holds(&self, tensor: &str) -> bool {
        self.file_shape(tensor).or_else(|| self.file_shape(&fused_name(tensor)?)).is_some()
    }

    /// A tensor's shape, by its full name, if the source is a file that holds it.
    pub fn file_shape(&self, tensor: &str) -> Option<Vec<usize>> {
        let Source::Gguf(file) = self.source else { return None };
        self.layout.map_or_else(|| file.tensor(tensor), |layout| layout.tensor(tensor)).map(shape_of)
    }

    pub(super) fn file_rows(&self, tensor: &str) -> Result<usize> {
        match self.file_shape(tensor).as_deref() {
            Some(&[rows, _]) if rows > 0 => Ok(rows),
            Some(_) => Err(Error::BadTensor { name: tensor.into(), problem: "is not a matrix".into() }),
            None => Err(Error::MissingTensor(tensor.into())),
        }
    }

    /// Describes each layer, with names relative to `blk.N.` and to item N of the module list `list`.
    pub fn each_layer(&mut self, list: &str, layer: impl FnMut(&mut Self, usize) -> Layer) -> Vec<Layer> {
        self.each_layer_under("blk", list, layer)
    }

    pub(super) fn each_layer_under(
        &mut self,
        prefix: &str,
        list: &str,
        mut layer: impl FnMut(&mut Self, usize) -> Layer,
    ) -> Vec<Layer> {
        let layers = (0..self.layers).map(|index| {
            self.scope = (format!("{prefix}.{index}."), format!("{list}.{index}."));
            layer(self, index)
        });
        let layers = layers.collect();
        self.scope = Default::default();
        layers
    }

    pub fn embedding(&mut self, module: &str) -> Embedding {
        Embedding::of(self.weight("token_embd", module, &[self.vocabulary, self.hidden], Role::Table, Transform::NONE))
    }

    /// A model with no final norm and no head.
    pub fn encoder(&self, embedding: Embedding, layers: Vec<Layer>) -> Blueprint {
        let Self { hidden, vocabulary, context, .. } = *self;
        let (final_norm, head, logit_cap, pooling) = (None, None, None, None);
        Blueprint {
            hidden,
            streams: 1,
            vocabulary,
            context,
            embedding,
            ropes: Vec::new(),
            layers,
            final_connection: None,
            final_norm,
            head,
            logit_scale: 1.0,
            logit_cap,
            pooling,
            pooled_head: Default::default(),
            tower: None,
        }
    }

    /// A language model under Llama's names, whose layers are two blocks with a norm before each. `second_norm` is the
    /// file's name for the second. An MTP block has the index that follows the last layer's.
    pub fn usual_decoder(
        &mut self,
        second_norm: &str,
        mut bodies: impl FnMut(&mut Self, usize) -> [Body; 2],
    ) -> Result<Blueprint> {
        let embedding = self.embedding("model.embed_tokens");
        let mut layer = |d: &mut Self, index| {
            let norms = [d.norm("attn_norm", "input_layernorm"), d.norm(second_norm, "post_attention_layernorm")];
            let [mixer, feed_forward] = bodies(d, index);
            Layer::new([Block::new(norms[0], mixer), Block::new(norms[1], feed_forward)])
        };
        if self.mtp_follows_layers && self.describes_mtp() {
            return self.mtp(embedding, |d| layer(d, d.layers));
        }
        let layers = self.each_layer("model.layers", layer);
        let norm = self.norm("output_norm", "model.norm");
        self.decoder(embedding, layers, norm)
    }

    /// A language model. Its head is the embedding table unless the source holds another.
    pub fn decoder(&mut self, embedding: Embedding, layers: Vec<Layer>, final_norm: Norm) -> Result<Blueprint> {
        let tied = match self.source {
            Source::Gguf(_) => !self.file_has("output.weight"),
            Source::Checkpoint(checkpoint) => {
                let tied = self.config_value("tie_word_embeddings").or_value(false).flag()?;
                // An embedding model may have been saved without its head, which it never uses.
                let is_pooled = self.config_value(crate::POOLING_SETTINGS).is_set();
                (tied || is_pooled) && !checkpoint.tensors.contains_key("lm_head.weight")
            }
        };
        self.set_config("tie_word_embeddings", tied);
        let (outputs, inputs) = (self.vocabulary, self.hidden);
        let head = match tied {
            true => Linear { weight: embedding.tokens, bias: None, first_row: 0, outputs, inputs },
            false => self.linear("output", "lm_head", [outputs, inputs], false),
        };
        Ok(Blueprint { final_norm: Some(final_norm), head: Some(head), ..self.encoder(embedding, layers) })
    }
}
