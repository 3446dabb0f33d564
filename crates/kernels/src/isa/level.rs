//! The choice of an instruction set at run time.

use super::Isa;

/// Passes every instruction set of this target to `$receiver`, slowest first, as its variant, name and token type.
///
/// A build with emulated instructions leaves out AVX2, which the ordinary build tests.
macro_rules! with_levels {
    ($($receiver:ident)::+!($($arguments:tt)*)) => {
        $($receiver)::+! {
            $($arguments)*;
            #[cfg(true)] Portable "portable" portable::Portable,
            #[cfg(all(target_arch = "x86_64", not(feature = "emulated-isa")))] Avx2 "avx2" avx2::Avx2<false>,
            #[cfg(target_arch = "x86_64")] AvxVnni "avx-vnni" avx2::Avx2<true>,
            #[cfg(target_arch = "x86_64")] Avx512 "avx512-vnni" avx512::Avx512,
            #[cfg(target_arch = "aarch64")] Neon "neon" neon::Neon<false>,
            #[cfg(target_arch = "aarch64")] NeonI8mm "neon-i8mm" neon::Neon<true>,
            #[cfg(target_arch = "wasm32")] Simd128 "simd128" wasm::Simd128,
        }
    };
}
pub(crate) use with_levels;

macro_rules! define_level {
    (; $(#[$target:meta] $variant:ident $name:literal $module:ident::$token:ident $(<$flag:literal>)?,)*) => {
        /// One of this processor's instruction sets.
        #[derive(Clone, Copy, Debug)]
        pub(crate) enum Level {
            $(#[$target] $variant(super::$module::$token $(<$flag>)?),)*
        }

        impl Level {
            /// Every instruction set that this processor has, slowest first.
            pub(crate) fn available() -> Vec<Self> {
                [$(#[$target] Isa::detect().map(Self::$variant),)*].into_iter().flatten().collect()
            }

            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(#[$target] Self::$variant(_) => $name,)*
                }
            }
        }
    };
}
with_levels!(define_level!());

/// Evaluates `$kernel` with `$isa` bound to the token of `$level`, compiled for that instruction set.
macro_rules! dispatch {
    ($level:expr, |$isa:ident| $kernel:expr) => {
        $crate::isa::with_levels!(crate::isa::dispatch!(@arms $level, $isa, $kernel))
    };
    (@arms $level:expr, $isa:ident, $kernel:expr; $(#[$target:meta] $variant:ident $name:literal $token:ty,)*) => {
        match $level {
            $(#[$target] $crate::isa::Level::$variant($isa) => $crate::isa::Isa::enter($isa, #[inline(always)] || $kernel),)*
        }
    };
}
pub(crate) use dispatch;

/// [`dispatch!`] for code that has no use for dot products. It is built twice and not once for each level.
macro_rules! dispatch_common {
    ($level:expr, |$isa:ident| $kernel:expr) => {
        match ($level.common(), $crate::isa::portable::Portable) {
            (Some($isa), _) => $crate::isa::Isa::enter(
                $isa,
                #[inline(always)]
                || $kernel,
            ),
            (None, $isa) => $crate::isa::Isa::enter(
                $isa,
                #[inline(always)]
                || $kernel,
            ),
        }
    };
}
pub(crate) use dispatch_common;

/// [`dispatch!`] for code that has no use for dot products, but does gain from wider vectors.
macro_rules! dispatch_floats {
    ($level:expr, |$isa:ident| $kernel:expr) => {
        match $level {
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Level::Avx512($isa) => $crate::isa::Isa::enter(
                $isa,
                #[inline(always)]
                || $kernel,
            ),
            level => $crate::isa::dispatch_common!(level, |$isa| $kernel),
        }
    };
}
pub(crate) use dispatch_floats;

/// What all of this target's vector levels have.
#[cfg(target_arch = "x86_64")]
type Common = super::avx2::Avx2<false>;
#[cfg(target_arch = "aarch64")]
type Common = super::neon::Neon<false>;
#[cfg(target_arch = "wasm32")]
type Common = super::wasm::Simd128;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "wasm32")))]
type Common = super::portable::Portable;

impl Level {
    pub(crate) fn common(self) -> Option<impl Isa> {
        Common::detect().filter(|_| !matches!(self, Self::Portable(_)))
    }

    pub(crate) const PORTABLE: Self = Self::Portable(super::portable::Portable);

    pub(crate) fn lanes(self) -> usize {
        dispatch!(self, |isa| isa.lanes())
    }

    pub(crate) fn dot_limit(self) -> usize {
        dispatch!(self, |isa| isa.dot_limit())
    }
}
