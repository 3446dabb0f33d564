//! Every kernel, on every available instruction set, against a plain computation in double precision.

mod aligned;
mod attention;
mod elementwise;
mod gptq;
mod matmul;
#[cfg(not(target_family = "wasm"))]
mod pool;
mod recurrent;
mod same_bits;
mod support;
