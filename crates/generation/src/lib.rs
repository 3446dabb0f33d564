//! The generation loop of `packwise run` and `packwise serve`: it joins the engine, which sees only tokens, to the
//! tokenizer and the reply parser, which see no model.
//!
//! [`Generation::job`] makes a job for the engine's scheduler. For each row of logits, the job applies its grammar,
//! samples a token, detokenizes and parses it, passes the result to a [`Sink`], and decides whether to stop.
//! [`Generation::finish`] takes the job back from the scheduler and reports how it ended.

#![forbid(unsafe_code)]

mod constraint;
mod gbnf;
mod generation;
mod guide;
mod input;
mod output;
mod retrieval;
mod schema_limits;
mod vision;

pub use constraint::{Constraint, GrammarCompiler, GrammarError};
pub use gbnf::{GbnfError, gbnf_to_lark};
pub use generation::Generation;
pub use guide::Guidance;
pub use input::{GenerationInput, GenerationParams};
pub use output::{FinishReason, Finished, GenerationError, Logprob, Sink, TokenUsage};
pub use packwise_vision::MAX_IMAGE_BYTES;
pub use retrieval::{InputOptions, ModelKind, Retrieval, RetrievalError, RetrievalInput};
pub use schema_limits::{SchemaLimit, check_schema};
pub use vision::{DEFAULT_MAX_IMAGE_TOKENS, Vision, VisionError, cannot_see};
