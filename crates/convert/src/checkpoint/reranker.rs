//! Rerankers: their scores' activation and their templates, and language models that answer "yes" or "no".
//!
//! As in llama.cpp, such a language model becomes a classifier whose head is the LM head's rows for those two tokens.

use std::fs;
use std::path::Path;

use packwise_gguf::Metadata;
use packwise_text::Tokenizer;
use serde_json::{Value as Json, json};

use super::parameter::{Parameter, Parameters, Quantized};
use super::{quoted, read_json};
use crate::{Error, Result};

pub(super) const HEAD: &str = "score.weight";
const QWEN3_NAME: &str = "qwen3-reranker";
/// The prompt that Qwen3-Reranker was trained on, with its default instruction.
const QWEN3_TEMPLATE: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query \
    and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n\
    <Instruct>: Given a web search query, retrieve relevant passages that answer the query\n<Query>: {query}\n\
    <Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";

/// Whether the checkpoint says that it is Qwen3-Reranker. Its config is that of any Qwen3, so only names can.
pub(super) fn is_qwen3(folder: &Path, config: &Json) -> bool {
    let repository = folder.parent().filter(|parent| parent.ends_with("snapshots")).and_then(Path::parent);
    let own_name = repository.unwrap_or(folder).file_name().unwrap_or_default().to_string_lossy().into_owned();
    let readme = fs::read_to_string(folder.join("README.md")).unwrap_or_default();
    let title = readme.lines().find(|line| line.starts_with("# ")).unwrap_or_default();
    let names = [&own_name, config["_name_or_path"].as_str().unwrap_or_default(), title];
    config["model_type"] == "qwen3" && names.iter().any(|name| name.to_lowercase().contains(QWEN3_NAME))
}

pub(super) fn yes_and_no(folder: &Path) -> Result<Vec<usize>> {
    let path = folder.join("tokenizer.json");
    let tokenizer = read_json(&path)?.unwrap_or_default();
    let ids = ["yes", "no"].map(|word| tokenizer["model"]["vocab"][word].as_u64().map(|id| id as usize));
    let ids: Option<Vec<usize>> = ids.into_iter().collect();
    ids.ok_or_else(|| Error::file(&path, "it lacks the tokens \"yes\" and \"no\", with which Qwen3-Reranker answers"))
}

/// Makes the config that of a classifier with a label for each answer.
pub(super) fn amend_config(config: &mut Json, answers: &[usize]) {
    config["architectures"] = json!(["Qwen3ForSequenceClassification"]);
    config["id2label"] = if answers.len() == 1 { json!({"0": "yes"}) } else { json!({"0": "yes", "1": "no"}) };
}

/// The answers' rows of the LM head, or of the embedding if that is the head.
pub(super) fn head(parameters: &Parameters, config: &Json, answers: &[usize]) -> Result<Parameter> {
    let is_tied = config["tie_word_embeddings"] == true && !parameters.contains_key("lm_head.weight");
    let name = if is_tied { "model.embed_tokens.weight" } else { "lm_head.weight" };
    let Some((Parameter::Plain(table), &[rows, width])) = parameters.get(name).map(|table| (table, table.shape()))
    else {
        return Err(Error::tensor(name, "is missing or quantized; convert the reranker's original checkpoint"));
    };
    let mut values = Vec::new();
    for &answer in answers {
        if answer >= rows {
            return Err(Error::tensor(name, format!("has no row for the answer's token, {answer}")));
        }
        values.extend(crate::floats(&table.part(answer, [width, 1])?)?);
    }
    Ok(Parameter::quantized(Rows { shape: [answers.len(), width], values }))
}

struct Rows {
    shape: [usize; 2],
    values: Vec<f32>,
}

impl Quantized for Rows {
    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn matrix(&self, _: usize) -> Result<Vec<u8>> {
        Ok(bytemuck::cast_slice(&self.values).to_vec())
    }
}

/// Whether CrossEncoder takes the sigmoid of the logit. `model` is `config_sentence_transformers.json`.
pub(super) fn takes_sigmoid(folder: &Path, config: &Json, model: &Json) -> Result<bool> {
    let older = [&config["sentence_transformers"]["activation_fn"], &config["sbert_ce_default_activation_function"]];
    let Some(class) = [&model["activation_fn"]].into_iter().chain(older).find(|class| !class.is_null()) else {
        return Ok(true);
    };
    match torch_class(class) {
        Some("Sigmoid") => Ok(true),
        Some("Identity") => Ok(false),
        _ => Err(Error::file(
            folder,
            format!("its activation_fn is {}, and only Sigmoid and Identity are supported", quoted(class)),
        )),
    }
}

/// The last part of a name such as `torch.nn.modules.activation.Tanh`.
pub(super) fn torch_class(name: &Json) -> Option<&str> {
    name.as_str()?.strip_prefix("torch.")?.rsplit('.').next()
}

/// The text that a pair is put into, if any. `transformer` is `sentence_bert_config.json`.
pub(super) fn template(
    tokenizer: &Metadata,
    transformer: &Json,
    instruction: Option<&str>,
    is_qwen3: bool,
) -> Result<Option<String>> {
    let modalities = &transformer["modality_config"];
    let variables = transformer["processing_kwargs"]["chat_template"].as_object().cloned().unwrap_or_default();
    let rendered = Tokenizer::from_metadata(tokenizer)?.rerank_template(tokenizer, instruction, variables);
    if !modalities["message"].is_null() {
        return Ok(Some(rendered?));
    }
    // Without settings, sentence-transformers uses a chat template if it has a place for the two texts.
    Ok(rendered.ok().filter(|_| modalities.is_null()).or_else(|| is_qwen3.then(|| QWEN3_TEMPLATE.to_owned())))
}
