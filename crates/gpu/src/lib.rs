//! Kernels for packed weights on Metal, Vulkan and DX12, through wgpu.
//!
//! Every operation is a method of [`Gpu`] that only records a dispatch. All that is recorded runs as one compute
//! pass at [`Gpu::submit`], which does not wait for it, or at [`Gpu::read`], which does. Work that might trip a driver's
//! watchdog is submitted in parts. Operations therefore return no errors: the first failure is stored, later operations
//! do nothing, and `submit` and `read` report it.
//!
//! The basic kernels compute in float32, assume no subgroup size, and need no more than WebGPU's default limits. A
//! [`Tuning`] turns on variants of them. The layouts of the block formats are those of `packwise-kernels`, whose scalar
//! references the tests compare with.

mod activations;
mod adapter;
mod attention;
mod codebook;
mod copies;
mod device;
mod encoding;
mod experts;
mod kernel;
mod mapping;
mod matmul;
mod matrix;
mod memory;
mod pages;
mod pipeline;
mod recurrent;
mod source;
mod streams;
#[cfg(test)]
mod tests;
mod top_k;
mod tuning;

use packwise_gguf::TensorType;

pub use activations::{Activations, Function, Norm, NormInput, Rope};
pub use adapter::{AdapterInfo, Settings};
pub use attention::{Attention, Keys, Visible};
pub use device::{Gpu, Work};
pub use encoding::{Encoding, Fold};
pub use experts::{Router, Routes, Scoring};
pub use matmul::{Fusion, Projection, Stack};
pub use matrix::Matrix;
pub use memory::{Buffer, Slots};
pub use pages::{KvShape, PAGE_TOKENS, PageTable, Pages, SequencePages};
pub use recurrent::{Compress, Conv, DeltaNet, Scan, Span, Spans};
pub use streams::StreamWeights;
pub use tuning::{Tuning, Variant};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("no GPU was found; install a Vulkan, Metal or DX12 driver, or use --device cpu")]
    NoAdapter,
    #[error("PACKWISE_GPU is {wanted:?}, which names no GPU; unset it or choose from: {found}")]
    AdapterName { wanted: String, found: String },
    #[error("PACKWISE_GPU_MEMORY is {0:?}; give a number of bytes, or a size such as 512MB or 7.5GB")]
    MemorySetting(String),
    #[error("PACKWISE_GPU_TUNING names {name:?}; give basic, or any of {known}")]
    TuningSetting { name: String, known: String },
    #[error("{adapter} cannot run the kernel variant {variant}; leave it out of PACKWISE_GPU_TUNING")]
    UnsupportedVariant { adapter: String, variant: &'static str },
    #[error("cannot open {adapter} ({cause}); update its driver, or use --device cpu")]
    Open { adapter: String, cause: String },
    #[error("the GPU has no kernel for {0}; use --device cpu, or a file quantized to another type, such as Q4_K_M")]
    UnsupportedType(TensorType),
    #[error("the GPU's kernels need {0}; use --device cpu")]
    UnsupportedShape(String),
    #[error("packwise has no GPU kernel for {0}; use --device cpu")]
    UnsupportedOperation(String),
    #[error(
        "the GPU is out of memory with {:.1} MB in use; shorten the context, or use --kv-type q8_0 or --device cpu",
        *.used as f64 / 1e6
    )]
    OutOfMemory { used: usize },
    #[error("one buffer needs {bytes} bytes, and this GPU allows {limit}; shorten the context, or use --device cpu")]
    BufferSize { bytes: usize, limit: usize },
    #[error("the GPU was lost ({0}); start again, or use --device cpu")]
    Lost(String),
    #[error("the GPU failed; use --device cpu, and please report this: {0}")]
    Driver(String),
}
