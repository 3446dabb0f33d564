//! Runs requests for embeddings and for reranking.

use packwise_generation::{RetrievalError, RetrievalInput};

use crate::error::ApiError;
use crate::log::RequestLog;
use crate::model::LoadedModel;

const FOREIGN_IDS_REMEDY: &str = "Send texts: LangChain's OpenAIEmbeddings sends OpenAI's token ids, unless it is given \
                                  check_embedding_ctx_length=False. To have a model's own ids taken as they are, send \
                                  \"add_special_tokens\": false";

pub(crate) struct EmbeddingRequest {
    pub inputs: Vec<RetrievalInput>,
    /// Truncate each vector to this length before it is normalized.
    pub dimensions: Option<usize>,
    pub normalizes: bool,
}

/// A vector or a score for each input, and the tokens of all the inputs.
pub(crate) struct Results<T> {
    pub items: Vec<T>,
    pub tokens: usize,
}

pub(crate) async fn embed(
    model: &LoadedModel,
    request: EmbeddingRequest,
    log: &RequestLog,
) -> Result<Results<Vec<f32>>, ApiError> {
    let EmbeddingRequest { inputs, dimensions, normalizes } = request;
    let width = model.retrieval.dimensions();
    if dimensions.is_some_and(|dimensions| dimensions > width) {
        return Err(ApiError::invalid("dimensions", format!("this model's vectors have only {width} dimensions")));
    }
    let mut vectors = run(model, inputs, log).await?;
    for vector in &mut vectors.items {
        vector.truncate(dimensions.unwrap_or(width));
        if normalizes {
            let norm = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
            vector.iter_mut().for_each(|x| *x /= norm);
        }
    }
    Ok(vectors)
}

/// Each pair's index and score, the most relevant first. `is_raw` asks for logits.
pub(crate) async fn rerank(
    model: &LoadedModel,
    pairs: Vec<RetrievalInput>,
    is_raw: bool,
    log: &RequestLog,
) -> Result<Results<(usize, f32)>, ApiError> {
    let Results { items, tokens } = run(model, pairs, log).await?;
    let mut ranked: Vec<_> = items.iter().enumerate().collect();
    // By logit, since the sigmoid rounds all high ones to 1.
    let logit = |logits: &[f32]| model.retrieval.score(logits, true);
    ranked.sort_by(|(_, a), (_, b)| logit(b).total_cmp(&logit(a)));
    let items = ranked.into_iter().map(|(index, logits)| (index, model.retrieval.score(logits, is_raw))).collect();
    Ok(Results { items, tokens })
}

async fn run(
    model: &LoadedModel,
    inputs: Vec<RetrievalInput>,
    log: &RequestLog,
) -> Result<Results<Vec<f32>>, ApiError> {
    let tokens = inputs.iter().map(|input| input.tokens.len()).sum();
    log.add("prompt", tokens);
    if let truncated @ 1.. = inputs.iter().filter(|input| input.is_truncated).count() {
        log.add("truncated", truncated);
    }
    let items = model.runner.embed(inputs.into_iter().map(|input| (input.tokens, input.unpooled)).collect()).await?;
    model.metrics.count_embedded(tokens);
    if !items.iter().flatten().all(|value| value.is_finite()) {
        return Err(ApiError::NanEmbedding);
    }
    Ok(Results { items, tokens })
}

/// The refusal of the item `index` of the request's field `param`.
pub(crate) fn refusal(error: RetrievalError, param: &'static str, index: usize, truncates: bool) -> ApiError {
    match error {
        RetrievalError::TooLong { tokens, limit } => {
            let remedy = if truncates {
                "Truncation would leave none of it, so shorten the query or raise the limit"
            } else {
                "Shorten it, send \"truncate\": true, or start the server with --truncate"
            };
            ApiError::InputTooLong { param, index, tokens, limit, remedy }
        }
        RetrievalError::UnknownPrompt { .. } => ApiError::invalid("prompt_name", error.to_string()),
        RetrievalError::ForeignIds(_) => {
            ApiError::invalid(param, format!("{param}[{index}]: {error}. {FOREIGN_IDS_REMEDY}."))
        }
        _ => ApiError::invalid(param, format!("{param}[{index}]: {error}")),
    }
}
