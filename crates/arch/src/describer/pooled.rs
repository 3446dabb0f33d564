//! Pooling and what follows it: classifiers, and sentence-transformers' Dense modules.

use serde_json::{Map, Value as Json};

use super::{Describer, Setting, Source};
use crate::blueprint::{Dense, DenseActivation, Embedding, Layer, Linear, Norm, PooledHead, Pooling, Truncation};
use crate::checkpoint::canonical_name;
use crate::{Blueprint, POOLING_SETTINGS, Result, Role};

/// Each with its `pooling_type`, and its older and newer names in sentence-transformers.
const POOLINGS: [(Pooling, u32, &str, &str); 3] = [
    (Pooling::Mean, 1, "pooling_mode_mean_tokens", "mean"),
    (Pooling::First, 2, "pooling_mode_cls_token", "cls"),
    (Pooling::Last, 3, "pooling_mode_lasttoken", "lasttoken"),
];
/// The `pooling_type` of a classifier.
const RANK: u32 = 4;
const CLASSIFIER: &str = "ForSequenceClassification";
/// llama.cpp numbers Dense modules as sentence-transformers does, after the transformer and the pooling.
const FIRST_DENSE: usize = 2;

impl Describer<'_> {
    /// Whether the source has the head of a sequence classifier, and does not ask for embeddings in its place.
    pub fn is_classifier(&mut self) -> bool {
        let pooling = self.setting("pooling_type", POOLING_SETTINGS);
        if self.reads_gguf() {
            return pooling.value == RANK || (self.file_has("cls.output.weight") && !is_stated(&pooling));
        }
        let classes = self.config_value("architectures").value;
        let mut classes = classes.as_array().into_iter().flatten().filter_map(Json::as_str);
        !pooling.is_set() && classes.any(|class| class.ends_with(CLASSIFIER))
    }

    /// Makes `model` a classifier: `layers`, and then `module`, which has an output for each label.
    pub fn classifier(
        &mut self,
        model: Blueprint,
        pooling: Pooling,
        mut layers: Vec<Dense>,
        (module, bias): (&str, bool),
    ) -> Result<Blueprint> {
        let labels = self.labels()?;
        let output = self.head_linear("cls.output", module, [labels.len(), self.hidden], bias);
        layers.push(Dense::new(output, DenseActivation::Identity));

        let stem = self.class.name.trim_end_matches("Model").trim_end_matches("ForCausalLM");
        self.set_config("architectures", vec![format!("{stem}{CLASSIFIER}")]);
        let by_id = labels.iter().enumerate().map(|(id, label)| (id.to_string(), label.as_str().into()));
        self.set_config("id2label", by_id.collect::<Map<_, _>>());
        self.set_gguf("classifier.output_labels", labels.clone());
        self.set_gguf("pooling_type", RANK);
        let pooled_head = PooledHead { layers, labels, separator: self.separator(&model), truncation: None };
        Ok(Blueprint { pooling: Some(pooling), pooled_head, ..model })
    }

    /// A decoder whose last token's state goes through `score`, in place of an LM head.
    pub fn last_token_classifier(&mut self, embedding: Embedding, layers: Vec<Layer>, norm: Norm) -> Result<Blueprint> {
        self.ignore(Some("output.weight"), "lm_head.");
        let model = Blueprint { final_norm: Some(norm), ..self.encoder(embedding, layers) };
        self.classifier(model, Pooling::Last, Vec::new(), ("score", false))
    }

    /// A projection of the pooled state. It runs once for each text, so it is never quantized.
    pub fn head_linear(&mut self, tensor: &str, module: &str, shape: [usize; 2], bias: bool) -> Linear {
        let linear = self.linear(tensor, &canonical_name(module, self.class), shape, bias);
        self.links[linear.weight.0].role = Role::Precise;
        linear
    }

    /// Whether the source is a checkpoint that holds this parameter.
    pub fn checkpoint_has(&self, parameter: &str) -> bool {
        matches!(self.source, Source::Checkpoint(checkpoint) if checkpoint.tensors.contains_key(parameter))
    }

    /// Adds how the model pools and projects its embeddings, unless its family has made it a classifier.
    pub(super) fn pooled(&mut self, mut model: Blueprint) -> Result<Blueprint> {
        if model.pooled_head.labels.is_empty() {
            model.pooling = self.pooling(&model)?;
            model.pooled_head.layers = self.dense_modules()?;
        }
        let last = model.pooled_head.layers.last();
        let width = last.map_or(self.hidden, |dense| dense.linear.outputs);
        self.gguf_value("embedding_length_out").require_absent_or(width)?;
        if last.is_some() {
            model.head = None;
        }
        if model.pooled_head.labels.is_empty() {
            if width != self.hidden {
                self.set_gguf_count("embedding_length_out", width);
            }
            let kept = self.unprefixed_value("sentence_transformers.truncate_dim").optional(Setting::count)?;
            let normalizes_first = self.gguf_value("normalize_embeddings").or_value(false).flag()?;
            model.pooled_head.truncation =
                kept.filter(|&kept| kept < width).map(|width| Truncation { width, normalizes_first });
        }
        Ok(model)
    }

    fn pooling(&mut self, model: &Blueprint) -> Result<Option<Pooling>> {
        let setting = self.setting("pooling_type", POOLING_SETTINGS);
        let switched_on = |mode: &str| {
            let modes = setting.value.as_object().into_iter().flatten();
            let on = modes.filter(|(name, value)| name.starts_with("pooling_mode_") && **value == true);
            on.map(|(name, _)| name).eq([mode])
        };
        let mode = if is_stated(&setting) {
            let named = |&(_, id, switch, name): &(_, u32, _, &str)| {
                setting.value == id || switched_on(switch) || setting.value["pooling_mode"] == name
            };
            Some(POOLINGS.into_iter().find(named).ok_or_else(|| setting.unsupported())?)
        } else {
            model.head.is_none().then_some(POOLINGS[0])
        };
        if let Some((_, id, ..)) = mode {
            self.set_gguf("pooling_type", id);
        }
        Ok(mode.map(|(pooling, ..)| pooling))
    }

    fn dense_modules(&mut self) -> Result<Vec<Dense>> {
        let listed = self.config_value(POOLING_SETTINGS).field("dense");
        let mut layers: Vec<Dense> = Vec::new();
        loop {
            let (index, inputs) = (layers.len(), layers.last().map_or(self.hidden, |dense| dense.linear.outputs));
            let name = format!("dense_{}", FIRST_DENSE + index);
            let key = |suffix: &str| format!("{name}_{suffix}");
            let (outputs, bias, activation) = if self.file_has(&format!("{name}.weight")) {
                let rows = self.file_rows(&format!("{name}.weight"))?;
                let outputs = self.gguf_value(&key("feat_out")).or_value(rows);
                self.gguf_value(&key("feat_in")).require_absent_or(inputs)?;
                (outputs, self.file_has(&format!("{name}.bias")), self.gguf_value(&key("activation")))
            } else if let Some(module) = listed.value.get(index) {
                let module = Setting { name: format!("Dense module {index}"), value: module.clone() };
                (module.field("out_features"), module.field("bias").or_value(true).flag()?, module.field("activation"))
            } else {
                return Ok(layers);
            };
            let (outputs, activation) = (outputs.count()?, activation.or_value("identity"));
            self.set_gguf_count(&key("feat_in"), inputs);
            self.set_gguf_count(&key("feat_out"), outputs);
            if activation.value != "identity" {
                self.set_gguf(&key("activation"), activation.text()?);
            }
            let linear = self.head_linear(&name, &format!("dense.{index}.linear"), [outputs, inputs], bias);
            layers.push(Dense::new(linear, activation.dense_activation()?));
        }
    }

    fn labels(&mut self) -> Result<Vec<String>> {
        let setting = self.setting("classifier.output_labels", "id2label");
        let count = match (&setting.value, self.file_shape("cls.output.weight")) {
            (_, Some(shape)) => shape.iter().product::<usize>() / self.hidden,
            (Json::Object(by_id), _) => by_id.len(),
            _ => self.config_value("num_labels").or_value(2).count()?,
        };
        let label = |id: usize| match &setting.value {
            Json::Null => Some(format!("LABEL_{id}")),
            labels => labels.get(id).or(labels.get(id.to_string()))?.as_str().map(str::to_owned),
        };
        let labels: Option<Vec<String>> = (0..count.max(1)).map(label).collect();
        labels.ok_or_else(|| setting.bad(format!("a name for each of the classifier's {count} outputs")))
    }

    /// Only BERT's own tokenizer gives the second text of a pair another token type.
    fn separator(&self, model: &Blueprint) -> Option<u32> {
        let types = self.links[model.embedding.token_types?.0].shape[0];
        let value = |key: &str| self.unprefixed_value(&format!("tokenizer.ggml.{key}"));
        let id = value("seperator_token_id").or(value("eos_token_id")).or_value(102).value.as_u64()?;
        (types > 1 && value("model").value == "bert").then_some(id as u32)
    }

    fn unprefixed_value(&self, key: &str) -> Setting {
        Setting::from_gguf(key.into(), if let Source::Gguf(file) = self.source { file.get(key) } else { None })
    }
}

impl Setting {
    pub fn dense_activation(&self) -> Result<DenseActivation> {
        match self.text()? {
            "identity" => Ok(DenseActivation::Identity),
            "tanh" => Ok(DenseActivation::Tanh),
            "gelu" => Ok(DenseActivation::Gelu),
            "silu" => Ok(DenseActivation::Silu),
            _ => Err(self.unsupported()),
        }
    }
}

/// A file says 0 for no pooling.
fn is_stated(pooling: &Setting) -> bool {
    pooling.is_set() && pooling.value != 0
}
