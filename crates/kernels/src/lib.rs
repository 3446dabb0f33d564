//! CPU kernels that compute directly on quantized GGUF blocks, with no repacking.
//!
//! Every operation is a method of [`Cpu`] on row-major `f32` slices with one row for each token. A row's result is
//! bit-identical whatever the other rows, the number of threads and the instruction set, WebAssembly's aside.
//! Operations panic if slice lengths disagree with each other; sizes that come from a file are checked, with an
//! [`Error`], by [`Matrix::new`].

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod activation;
mod attention;
mod bandwidth;
mod blocks;
mod compat;
mod convolution;
mod delta_net;
mod experts;
mod gptq;
mod heads;
mod isa_level;
mod matmul;
mod matrix;
mod norm;
mod pool;
mod rope;
mod self_check;
mod state_space;
mod tuning;

use packwise_gguf::TensorType;
use packwise_simd::kernels::FloatKernels;

pub use blocks::{dequantize, quantize, quantize_weights, supports};
#[doc(hidden)]
pub use compat::Pool;
pub use experts::{ExpertAdjustments, Experts, Projection, Route};
#[doc(hidden)]
pub use gptq::{Feedback, Hessian};
pub use matrix::Matrix;
pub use packwise_simd::AlignedBuffer;
pub use packwise_simd::activation::Activation;
pub use packwise_simd::attention::{Attention, KV_TILE, KvCache, KvTile, Queries};
pub use packwise_simd::delta_net::DeltaNet;
pub use packwise_simd::rope::Pairing;
#[doc(hidden)]
pub use packwise_simd::state_space::StateSpace;
pub use pool::{Launcher, ThreadPool};

use self::isa_level::IsaLevel;
use self::tuning::Tuner;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("packwise cannot compute with {0} tensors; use a file quantized to another type, such as Q4_K_M")]
    UnsupportedType(TensorType),
    #[error("packwise reads {0} but cannot write it; choose another type")]
    NoQuantizer(TensorType),
    #[error("a row of {columns} values does not fill whole {kind} blocks of {}", kind.block_values())]
    RaggedRow { kind: TensorType, columns: usize },
    #[error("{bytes} bytes is not the size of {rows} rows of {columns} {kind} values")]
    Size { kind: TensorType, rows: usize, columns: usize, bytes: usize },
    #[error("PACKWISE_ISA is {name:?}, which this processor lacks; unset it or choose one of: {available}")]
    Isa { name: String, available: String },
    #[error("PACKWISE_TUNING has the entry {entry:?}, but {reason}; unset it, or copy entries from `packwise bench`")]
    Tuning { entry: String, reason: &'static str },
    #[error("cannot run on {0} threads; choose from 1 to {max}", max = ThreadPool::MAX_THREADS)]
    ThreadCount(usize),
    #[error("cannot start a thread ({0}); ask for fewer")]
    Spawn(std::io::Error),
}

/// The CPU back end: a thread pool, the kernel configurations that have proved fastest, and reusable scratch memory.
pub struct Cpu {
    pool: ThreadPool,
    /// The newest instruction set that may be used.
    level: &'static IsaLevel,
    /// The kernels for float operations that are not timed. They use the instruction set that was fastest for
    /// attention.
    floats: &'static dyn FloatKernels,
    tuner: Tuner,
    exact: bool,
    inputs: matmul::Inputs,
    scratch: [AlignedBuffer; 3],
}

impl Cpu {
    /// Chooses among the available instruction sets by timing its own work, unless `PACKWISE_ISA` names one or
    /// `PACKWISE_TUNING` pins the choices.
    pub fn new(pool: ThreadPool) -> Result<Self, Error> {
        let mut cpu = Self::with_levels(pool, self_check::usable_levels()?);
        if let Some(text) = std::env::var_os(tuning::VARIABLE).filter(|text| !text.is_empty()) {
            cpu.pin(&text.to_string_lossy())?;
        }
        Ok(cpu)
    }

    /// A `Cpu` for each available instruction set, slowest first, so that tests can cover them all.
    #[doc(hidden)]
    pub fn each_isa(threads: usize) -> Result<Vec<Self>, Error> {
        IsaLevel::available().chunks(1).map(|levels| Ok(Self::with_levels(ThreadPool::new(threads)?, levels))).collect()
    }

    fn with_levels(pool: ThreadPool, levels: &'static [IsaLevel]) -> Self {
        let (level, tuner) = (&levels[levels.len() - 1], Tuner::new(levels));
        let (inputs, scratch) = Default::default();
        Self { pool, level, floats: level.floats, tuner, exact: false, inputs, scratch }
    }

    /// Chooses between quantizing activations to int8 (the default) and keeping float32 precision, which takes three
    /// times the arithmetic.
    pub fn set_exact(&mut self, exact: bool) {
        self.exact = exact;
    }

    pub fn pool(&self) -> &ThreadPool {
        &self.pool
    }

    /// Replaces the thread pool, and keeps the tuning results.
    pub fn set_pool(&mut self, pool: ThreadPool) {
        self.pool = pool;
    }

    /// The name of the newest instruction set in use, such as `avx2`.
    pub fn isa(&self) -> &'static str {
        self.level.name
    }

    /// The fastest kernel configuration so far for each kind of job that has run, as entries of `PACKWISE_TUNING`.
    pub fn tuning(&self) -> Vec<String> {
        self.tuner.choices()
    }

    /// Does what `PACKWISE_TUNING` does.
    #[doc(hidden)]
    pub fn pin(&mut self, entries: &str) -> Result<(), Error> {
        self.tuner.pin(entries)
    }

    /// Whether tuning is off, so that nothing depends on timing.
    #[doc(hidden)]
    pub fn is_pinned(&self) -> bool {
        self.tuner.is_pinned()
    }
}
