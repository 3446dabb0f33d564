//! Matrix multiplication: `out[token][row] = matrix[row] . x[token]`.
//!
//! Packed weights are multiplied with a matrix row in each vector lane. Within a span all sums are integers, so their
//! order does not matter; then [`sums::accumulate_span`] adds the span to a float total, first span first. Every kernel
//! keeps to that, so they agree to the bit:
//!
//! - [`gemv`] multiplies codes while they are still in registers, for one token.
//! - [`small_batch`] does so for a few tokens.
//! - [`gemm`] unpacks a panel of weights into the cache and runs tiles of tokens over it.
//!
//! [`float`] takes float weights, of 8 to 32 bits.

pub mod float;
pub mod gemm;
pub mod gemv;
mod inputs;
pub mod small_batch;
mod stream;
mod sums;
mod task;

pub use inputs::{CHUNK, Chunk, InputLayout, quantize_inputs};
pub use sums::input_layout;
pub use task::{Kernel, MatmulTask, Prefetch, Weights};

use crate::isa::Isa;

/// The vectors of rows in a GEMM's panel. A token's inputs are read from the outer caches once for all of them.
pub const PANEL_SETS: usize = 4;

/// Runs `$body` for each block in chunk `$chunk` of `$rows`, with its index in the chunk and its bytes.
///
/// A super-block fills the chunk, so it gets no loop: the compiler would take seconds to remove one.
macro_rules! each_block {
    ($format:ident, $rows:expr, $chunk:expr, |$place:ident, $bytes:ident| $body:block) => {
        let per_chunk = CHUNK / $format::VALUES;
        let (first, mut $place) = ($chunk * per_chunk, 0);
        loop {
            let $bytes = $rows.columns((first + $place) * $format::BYTES, $format::BYTES);
            $body
            $place += 1;
            if const { $format::IS_SUPER_BLOCK } {
                break;
            }
            if $place == per_chunk || (first + $place) * $format::BYTES == $rows.width() {
                break;
            }
        }
    };
}
use each_block;

/// Reads every line as the GEMV would, with no arithmetic: in several streams, each prefetched a little ahead.
#[inline(always)]
pub fn read_lines<I: Isa>(isa: I, lines: &[[u8; 64]], streams: usize) {
    const AHEAD: usize = 512;
    let (band, mut sum) = (lines.len().div_ceil(streams) | 1, 0);
    for first in 0..band {
        for stream in 0..streams {
            if let Some(line) = lines.get(stream * band + first) {
                isa.prefetch(line.as_ptr().wrapping_add(AHEAD));
                sum ^= line[0];
            }
        }
    }
    std::hint::black_box(sum);
}
