//! The entry points of an instruction set, as three traits, and the macros that implement them.
//!
//! A macro takes a token type and the attributes that enable its instructions, which must be no more than
//! [`Isa::detect`](crate::isa::Isa::detect) checks. Each entry point is a function of its own, so a profile shows
//! names such as `packwise_isa_avx512::gemm::Q4_K`.

use crate::isa::Tiles;
use crate::matmul::{Chunk, InputLayout, Kernel, MatmulTask};
use crate::{AlignedBuffer, TensorType};

/// Matmul with quantized weights.
pub trait PackedKernels: Send + Sync {
    /// Whether this kernel was compiled for this format.
    fn has(&self, kernel: Kernel, kind: TensorType) -> bool;
    /// The quantized inputs that its kernels take for a format.
    fn input_layout(&self, kind: TensorType) -> InputLayout;
    fn multiply(&self, kernel: Kernel, task: &MatmulTask, inputs: &[Chunk], scratch: &mut AlignedBuffer);
}

/// Implements [`PackedKernels`], by default with every kernel and format.
#[macro_export]
macro_rules! packed_kernels {
    ($isa:ty, $features:tt) => {
        $crate::packed_kernels!($isa, $features, [gemv small_batch gemm]);
    };
    ($isa:ty, $features:tt, $kernels:tt) => {
        $crate::with_all_formats!(packed_kernels!($isa, $features, $kernels));
    };
    ($isa:ty, $features:tt, [$($kernel:ident)*], $formats:tt) => {
        $($crate::packed_kernels!(@module $isa, $features, $kernel, $formats);)*

        impl $crate::kernels::PackedKernels for $isa {
            fn has(&self, kernel: $crate::matmul::Kernel, kind: $crate::TensorType) -> bool {
                [$($crate::matmul::$kernel::KERNEL),*].contains(&kernel)
                    && $crate::with_format!(kind, _F => true, _ => false, $formats)
            }

            fn input_layout(&self, kind: $crate::TensorType) -> $crate::matmul::InputLayout {
                $crate::with_format!(kind, F => $crate::matmul::input_layout::<F, $isa>(), _ => unreachable!(), $formats)
            }

            fn multiply(
                &self,
                kernel: $crate::matmul::Kernel,
                task: &$crate::matmul::MatmulTask,
                inputs: &[$crate::matmul::Chunk],
                scratch: &mut $crate::AlignedBuffer,
            ) {
                $(if kernel == $crate::matmul::$kernel::KERNEL {
                    return $kernel::run(*self, task, inputs, scratch);
                })*
                unreachable!("{kernel:?} was not compiled")
            }
        }
    };
    (@module $isa:ty, $features:tt, $kernel:ident, [$($format:ident)*]) => {
        #[allow(non_snake_case)]
        mod $kernel {
            use $crate::matmul::{Chunk, MatmulTask};

            use super::*;

            $($crate::entry_point!($features fn $format(isa: $isa, task: &MatmulTask, inputs: &[Chunk], scratch: &mut $crate::AlignedBuffer) {
                $crate::matmul::$kernel::run::<$crate::formats::$format, _>(isa, task, inputs, scratch)
            });)*

            #[allow(unused_unsafe)]
            pub(super) fn run(isa: $isa, task: &MatmulTask, inputs: &[Chunk], scratch: &mut $crate::AlignedBuffer) {
                match task.weights.kind {
                    // SAFETY: the token proves that the instructions exist.
                    $($crate::TensorType::$format => unsafe { $format(isa, task, inputs, scratch) },)*
                    other => unreachable!("{other} was not compiled"),
                }
            }
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! entry_point {
    ([$($feature:meta),*] $($function:tt)*) => {
        $(#[$feature])*
        #[inline(never)]
        #[allow(clippy::too_many_arguments)]
        $($function)*
    };
}

/// Passes the operations on floats to `$receiver`, each with the generic function that it runs.
#[doc(hidden)]
#[macro_export]
macro_rules! with_float_operations {
    ($receiver:ident!($($arguments:tt)*)) => {
        $crate::$receiver! { $($arguments)*;
            quantize_inputs(layout: $crate::matmul::InputLayout, values: &[f32], next: &[f32], terms: &mut [$crate::matmul::Chunk]) = matmul::quantize_inputs;
            float_gemv(task: &$crate::matmul::MatmulTask, x: &[f32]) = matmul::float::gemv;
            float_gemm(task: &$crate::matmul::MatmulTask, packed: &[f32], scratch: &mut $crate::AlignedBuffer) = matmul::float::gemm;
            pack_floats(row: &[f32], out: &mut [f32]) = matmul::float::pack;
            read_lines(lines: &[[u8; 64]], streams: usize) = matmul::read_lines;
            attend(args: &$crate::attention::AttentionArgs, task: &$crate::attention::AttentionTask, states: &mut [f32], scratch: &mut $crate::AlignedBuffer) = attention::attend;
            activate(activation: $crate::activation::Activation, values: &mut [f32], up: Option<&[f32]>) = activation::activate;
            soft_cap(cap: f32, values: &mut [f32]) = activation::soft_cap;
            normalize(x: Option<&[f32]>, weight: &[f32], epsilon: f32, subtract_mean: bool, out: &mut [f32]) = norm::normalize;
            rope(row: &mut [f32], head_dim: usize, pairing: $crate::rope::Pairing, cos: &[f32], sin: &[f32]) = rope::rope;
            convolve(history: &[f32], x: &[f32], taps: &[f32], token: usize, out: &mut [f32]) = convolution::convolve;
            normalize_heads(shape: &$crate::delta_net::DeltaNet, row: &mut [f32]) = delta_net::normalize_heads;
            delta_net(args: &$crate::delta_net::DeltaNetArgs, head: &mut $crate::delta_net::Head, scratch: &mut $crate::AlignedBuffer) = delta_net::run;
            state_space(args: &$crate::state_space::StateSpaceArgs, head: &mut $crate::delta_net::Head, scratch: &mut $crate::AlignedBuffer) = state_space::run;
            combine_rows(factors: &[f32], rows: &[f32], width: usize, out: &mut [f32]) = attention::combine_rows;
        }
    };
}

/// The same for the operations that quantize and dequantize blocks. Wider vectors gain them little.
#[doc(hidden)]
#[macro_export]
macro_rules! with_block_operations {
    ($receiver:ident!($($arguments:tt)*)) => {
        $crate::$receiver! { $($arguments)*;
            dequantize(kind: $crate::TensorType, blocks: &[u8], out: &mut [f32]) = formats::dequantize;
            quantize(kind: $crate::TensorType, values: &[f32], out: &mut [u8]) = quantize::round;
            quantize_groups_of_16(job: &$crate::quantize::QuantizeJob, out: &mut [u8]) = quantize::groups_of_16;
            quantize_groups_of_32(job: &$crate::quantize::QuantizeJob, out: &mut [u8]) = quantize::groups_of_32;
            quantize_non_linear(job: &$crate::quantize::QuantizeJob, out: &mut [u8]) = quantize::non_linear;
            search_line(search: &$crate::quantize::Search, group: &$crate::quantize::Columns, line: &mut $crate::quantize::Line) = quantize::search_line;
            round_group(grid: &$crate::quantize::Grid, group: &$crate::quantize::Columns, line: &$crate::quantize::Line, out: &mut $crate::quantize::Rounded) = quantize::round_group;
            carry(factors: $crate::quantize::Factors, errors: &[$crate::quantize::Lanes], carried: &mut [$crate::quantize::Lanes]) = quantize::carry;
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! declare_operations {
    ($(#[$doc:meta])* $name:ident; $($operation:ident($($argument:ident: $type:ty),*) = $($path:ident)::+;)*) => {
        $(#[$doc])*
        pub trait $name: Send + Sync {
            fn lanes(&self) -> usize;
            fn tiles(&self) -> Tiles;
            $(fn $operation(&self, $($argument: $type),*);)*
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! implement_operations {
    ($name:ident, $isa:ty, $features:tt; $($operation:ident($($argument:ident: $type:ty),*) = $($path:ident)::+;)*) => {
        $($crate::entry_point!($features fn $operation(isa: $isa, $($argument: $type),*) {
            $crate::$($path)::+(isa, $($argument),*)
        });)*

        #[allow(unused_unsafe)]
        impl $crate::kernels::$name for $isa {
            fn lanes(&self) -> usize {
                <Self as $crate::isa::Isa>::LANES
            }

            fn tiles(&self) -> $crate::isa::Tiles {
                <Self as $crate::isa::Isa>::TILES
            }

            $(fn $operation(&self, $($argument: $type),*) {
                // SAFETY: the token proves that the instructions exist.
                unsafe { $operation(*self, $($argument),*) }
            })*
        }
    };
}

with_float_operations!(declare_operations!(
    /// The operations on floats.
    FloatKernels
));
with_block_operations!(declare_operations!(
    /// The operations that quantize and dequantize blocks.
    BlockKernels
));

/// Implements [`FloatKernels`].
#[macro_export]
macro_rules! float_kernels {
    ($isa:ty, $features:tt) => {
        $crate::with_float_operations!(implement_operations!(FloatKernels, $isa, $features));
    };
}

/// Implements [`BlockKernels`].
#[macro_export]
macro_rules! block_kernels {
    ($isa:ty, $features:tt) => {
        $crate::with_block_operations!(implement_operations!(BlockKernels, $isa, $features));
    };
}
