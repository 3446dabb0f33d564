//! Why a model cannot be loaded, or tokens cannot be run.

use packwise_gguf::TensorType;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Architecture(#[from] packwise_arch::Error),
    #[error(transparent)]
    Kernels(#[from] packwise_kernels::Error),
    #[error(transparent)]
    File(#[from] packwise_gguf::Error),
    #[cfg(feature = "gpu")]
    #[error(transparent)]
    Gpu(#[from] packwise_gpu::Error),
    #[cfg(feature = "gpu")]
    #[error("the tensor {name} cannot go on the GPU: {cause}")]
    GpuTensor { name: String, cause: packwise_gpu::Error },
    #[error("the GPU is out of memory at {:.1} MB, before it holds the last layer and all that it needs; use --device cpu", *.used as f64 / 1e6)]
    GpuTooSmall { used: usize },
    #[error(
        "{0}; use --device cpu, or skip the trial with PACKWISE_GPU_TUNING=basic; `packwise bench --report` tries again"
    )]
    GpuTrial(String),
    #[error("this build has no GPU support; turn on packwise-engine's `gpu` feature, or use the CPU")]
    BuiltWithoutGpu,
    #[error("the tensor {name} has the type {kind}, which packwise cannot compute with; use another quantization")]
    TensorType { name: String, kind: TensorType },
    #[error("a {kind} KV cache needs heads whose size is a multiple of 32, and this model's is {head_dim}; use f16")]
    KvType { kind: TensorType, head_dim: usize },
    #[error("this model has learned only {learned} positions, so it cannot take a context of {asked}")]
    Positions { asked: usize, learned: usize },
    #[error("the input has {tokens} tokens, but the context holds {context}; shorten it or raise the context")]
    Context { tokens: usize, context: usize },
    #[error("the token id {token} is outside the model's vocabulary of {vocabulary}")]
    Token { token: u32, vocabulary: usize },
    #[error("the embeddings have {values} values, but {tokens} tokens need {hidden} each")]
    EmbeddingsLength { values: usize, tokens: usize, hidden: usize },
    #[error("there are {positions} positions for {tokens} tokens; give one for each")]
    PositionsLength { positions: usize, tokens: usize },
    #[error("the position {position} is outside the context of {context}; use smaller ones or raise the context")]
    Position { position: usize, context: usize },
    #[error("the input has no tokens")]
    NoTokens,
    #[error("this is an embedding model: it gives no logits and cannot generate text")]
    NoLogits,
    #[error(
        "this file has no MTP block that packwise knows; use a Qwen3.5, DeepSeek V3 or GLM file that kept its block, \
         put its mtp-*.gguf beside it, or speculate by ngram"
    )]
    NoPredictor,
    #[error(
        "its MTP block is for a model of width {block}, and this one's is {model}; use this model's own mtp-*.gguf"
    )]
    MtpWidth { block: usize, model: usize },
    #[error("the draft model's vocabulary is not this model's; choose a smaller model of the same family")]
    DraftVocabulary,
    #[error("cannot run the draft model: {0}")]
    Draft(Box<Error>),
    #[error("cannot keep a disk cache in {}: {cause}", folder.display())]
    DiskCache { folder: std::path::PathBuf, cause: std::io::Error },
    #[error("a KV cache on the GPU cannot be saved to disk; use --device cpu, or leave out --disk-cache")]
    DiskCacheOnGpu,
    #[error("cannot read an image: {0}")]
    Image(String),
    #[error("the projector cannot take tiles of the sizes {0:?}; use a smaller image")]
    TileSizes(Vec<[usize; 2]>),
    #[error("the images need the token {filler} {needed} times, and the prompt has it {found} times")]
    ImageTokens { filler: u32, found: usize, needed: usize },
    #[error("a feed has an image that is not encoded yet, or only a part of one whose tokens see each other")]
    ImageNotReady,
    #[error("the projector does not fit in the GPU's memory beside the model")]
    TowerTooLarge,
    #[error("the GPU's results for a small image differ from the CPU's by {:.0}%", 100.0 * .0)]
    WrongTower(f32),
    #[error("the projector gave values that are not numbers (NaN); its file may be damaged")]
    ImageNotFinite,
    #[error("this sequence belongs to another model")]
    ForeignSequence,
    #[error("a sequence of {length} tokens no longer holds what it needs to go back to {target}")]
    Truncation { length: usize, target: usize },
}
