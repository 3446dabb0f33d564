//! The inner loops of `packwise-kernels`, generic over the instruction set. This is not a stable interface.
//!
//! Nothing here starts a thread or chooses a path. Each `packwise-isa-*` crate implements [`isa::Isa`] and compiles
//! these loops for it, with the macros in [`kernels`].
//!
//! Every instruction set gives the same bits. So a float sum has one order whatever the width of a vector, a
//! multiplication and an addition are fused either everywhere or nowhere, and no function comes from the system's
//! math library.
//!
//! # Terms
//!
//! | Term | Meaning |
//! |---|---|
//! | code | A quantized value as an integer: ggml's `qs` |
//! | `d`, `dmin` | The float scales of a block, as in ggml |
//! | super-block | A block of 256 values, as in the K-quants |
//! | group | The 16 or 32 values that share an integer scale and min: ggml's sub-block |
//! | span | The values that share one `d`: a whole super-block, or else one group |
//! | slice | 16 consecutive codes of a row |
//! | chunk | 256 activations of one token, quantized to int8 |
//! | term | One of the three int8 quantizations that add up to an activation in exact mode |
//! | row set | The weight rows that a kernel reads together, usually one for each vector lane |
//! | panel | The weights that the GEMM has unpacked into the L1 cache |

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod activation;
mod aligned;
pub mod attention;
pub mod convolution;
pub mod delta_net;
pub mod formats;
pub mod isa;
pub mod kernels;
pub mod matmul;
pub mod norm;
mod output;
pub mod quantize;
pub mod rope;
pub mod state_space;

pub use aligned::AlignedBuffer;
pub use output::Output;
pub use packwise_gguf::TensorType;

/// Repeats `$body` with `$index` as each of the listed constants, so that shifts and offsets become immediates.
#[macro_export]
macro_rules! unroll {
    ($index:ident in [$($value:literal),*] $body:block) => {
        $({ let $index: usize = $value; $body })*
    };
}

/// The array of `$value` for `$index` from 0 to 3.
#[macro_export]
macro_rules! four {
    (|$index:ident| $value:expr) => {
        $crate::four!($index, $value, 0 1 2 3)
    };
    ($index:ident, $value:expr, $($each:literal)*) => {
        [$({ let $index: usize = $each; $value }),*]
    };
}
