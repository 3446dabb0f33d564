//! CPU kernels that compute on packed GGUF blocks where they lie.
//!
//! Every operation is a method of [`Cpu`] on row-major `f32` slices with one row for each token. A row's result is
//! bit-identical whatever the other rows, and however many threads there are. Operations panic if slice lengths
//! disagree with each other; sizes that come from a file are checked, with an [`Error`], by [`Matrix::new`].

mod activation;
mod attention;
mod bandwidth;
mod convolution;
mod delta_net;
mod experts;
mod formats;
mod isa;
mod matmul;
mod matrix;
mod norm;
mod pool;
mod quantize;
mod rope;
mod self_check;

use packwise_gguf::TensorType;

pub use activation::Activation;
pub use attention::{Attention, KV_TILE, KvCache, KvTile, Queries};
pub use delta_net::DeltaNet;
pub use experts::{Experts, Projection, Route};
pub use formats::{dequantize, supports};
pub use matrix::Matrix;
pub use pool::{Launcher, Pool};
pub use quantize::{quantize, quantize_weights};
pub use rope::Pairing;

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
    #[error("cannot run on {0} threads; choose from 1 to {max}", max = Pool::MAX_THREADS)]
    ThreadCount(usize),
    #[error("cannot start a thread ({0}); ask for fewer")]
    Spawn(std::io::Error),
}

/// The processor: a thread pool, an instruction set, and working memory that is kept between operations.
pub struct Cpu {
    pool: Pool,
    level: isa::Level,
    exact: bool,
    inputs: matmul::Inputs,
    scratch: [Vec<f32>; 3],
}

impl Cpu {
    /// Uses the fastest instruction set at hand, or the one that `PACKWISE_ISA` names, if it passes a quick test.
    pub fn new(pool: Pool) -> Result<Self, Error> {
        Ok(Self::with_level(pool, self_check::chosen_level()?))
    }

    /// A processor for each instruction set at hand, slowest first, so that tests can cover them all.
    #[doc(hidden)]
    pub fn each_isa(threads: usize) -> Result<Vec<Self>, Error> {
        isa::Level::available().into_iter().map(|level| Ok(Self::with_level(Pool::new(threads)?, level))).collect()
    }

    fn with_level(pool: Pool, level: isa::Level) -> Self {
        Self { pool, level, exact: false, inputs: Default::default(), scratch: Default::default() }
    }

    /// Chooses between multiplying packed weights by eight-bit inputs (the default) and float32 throughout.
    pub fn set_exact(&mut self, exact: bool) {
        self.exact = exact;
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The name of the instruction set in use, such as `avx2`.
    pub fn isa(&self) -> &'static str {
        self.level.name()
    }

    /// Calls `work(index, row)` for each row of `width` values, in parallel if there are enough to gain from it.
    fn for_rows(&self, data: &mut [f32], width: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
        const TASK_VALUES: usize = 4096;
        assert!(width > 0 && data.len().is_multiple_of(width), "{} values are not rows of {width}", data.len());
        let rows = TASK_VALUES.div_ceil(width);
        self.pool.for_chunks(data, rows * width, |task, part| {
            for (index, row) in (task * rows..).zip(part.chunks_exact_mut(width)) {
                work(index, row);
            }
        });
    }
}

/// The first `len` values of a buffer that only ever grows. They hold whatever was left there.
fn grown(buffer: &mut Vec<f32>, len: usize) -> &mut [f32] {
    // Starting on a cache line keeps vector loads from straddling two.
    const LINE: usize = 16;
    if buffer.len() < len + LINE {
        buffer.resize(len + LINE, 0.0);
    }
    let start = buffer.as_ptr().align_offset(4 * LINE).min(LINE);
    &mut buffer[start..][..len]
}
