//! The instruction-set layer: the few vector operations that every kernel is written in.
//!
//! An [`Isa`] is a token that only run-time detection can make, and a vector can only be made from a token. Holding
//! either proves that the instructions exist, so kernels, which are generic over the token, are safe code.
//!
//! Kernels must be `#[inline(always)]` all the way down, and must not call closures in their loops: the compiler only
//! emits an instruction set's code inside the one function that [`dispatch!`] enters.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod rows;

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use crate::Error;
pub(crate) use rows::Rows;

/// The most lanes that any instruction set has.
pub(crate) const MAX_LANES: usize = 16;

/// An instruction set that this processor has. Loads and stores panic on a slice shorter than a vector.
pub(crate) trait Isa: Copy + Send + Sync {
    /// The number of 32-bit lanes in a vector.
    const LANES: usize;
    /// The largest magnitude that a sum made by [`Ints::dot`] may reach.
    const DOT_LIMIT: usize;

    type Ints: Ints<Floats = Self::Floats>;
    type Floats: Floats<Ints = Self::Ints>;

    /// Calls `kernel` in a function compiled for this instruction set.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn ints(self, value: u32) -> Self::Ints;
    fn load_f32(self, bytes: &[u8]) -> Self::Floats;
    fn load_f16(self, bytes: &[u8]) -> Self::Floats;
    fn load_bf16(self, bytes: &[u8]) -> Self::Floats;

    /// Reads the 16 bytes at `offset` in each of `LANES` rows. Lane `r` of vector `j` is word `j` of row `r`.
    fn load_across(self, rows: Rows, offset: usize) -> [Self::Ints; 4];

    /// Asks for the cache line at `address`, which need not be valid.
    fn prefetch(self, address: *const u8);

    #[inline(always)]
    fn lanes(self) -> usize {
        Self::LANES
    }

    #[inline(always)]
    fn floats(self, value: f32) -> Self::Floats {
        self.ints(value.to_bits()).as_floats()
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::Floats {
        self.load_f32(bytemuck::cast_slice(values))
    }
}

/// A vector of 32-bit lanes, each of which may also be seen as four bytes or two 16-bit halves. `>>` fills with zeros.
///
/// # Safety
///
/// The type must consist of its lanes and nothing else.
pub(crate) unsafe trait Ints:
    Copy
    + Add<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + Shl<usize, Output = Self>
    + Shr<usize, Output = Self>
{
    type Floats;

    /// Another vector, with `value` in every lane.
    fn splat(self, value: u32) -> Self;
    /// Converts signed lanes to floats.
    fn to_floats(self) -> Self::Floats;
    /// Takes the lanes' bits as floats.
    fn as_floats(self) -> Self::Floats;
    /// Widens the low and the high half of each lane from half precision.
    fn halves(self) -> [Self::Floats; 2];

    /// Adds byte to byte, wrapping.
    fn add_bytes(self, other: Self) -> Self;
    /// 0xFF where the bytes are equal, else 0.
    fn equal_bytes(self, other: Self) -> Self;
    /// 0xFF where this signed byte is the smaller, else 0.
    fn less_bytes(self, other: Self) -> Self;
    /// Replaces each byte, which must be under 16, by its entry in `table`.
    fn look_up(self, table: [u8; 16]) -> Self;
    /// Copies byte `index` of each lane to all four of its bytes.
    fn spread(self, index: usize) -> Self;

    /// Sign-extends bytes 0 and 2, then bytes 1 and 3, to 16-bit halves, and multiplies them by `factor`.
    fn to_pairs(self, factor: i16) -> [Self; 2];
    /// Adds to each lane the two products of the signed halves of `a` and `b`.
    fn add_pair_products(self, a: Self, b: Self) -> Self;

    /// Adds the four products of each lane's bytes to a running sum, whose layout is the instruction set's own
    /// and which starts as zero. Inputs lie in -127..=127. Codes lie in 0..=127 or, if `signed`, in -128..=127.
    fn dot(self, codes: Self, inputs: Self, signed: bool) -> Self;
    /// Byte `index` of each lane, in the form that [`Ints::add_scaled`] takes.
    fn to_scale(self, index: usize, signed: bool) -> Self;
    /// Adds to each lane a running sum from [`Ints::dot`] times a scale from [`Ints::to_scale`].
    fn add_scaled(self, sum: Self, scale: Self) -> Self;

    #[inline(always)]
    fn mask(self, bits: u32) -> Self {
        self & self.splat(bits)
    }

    /// Takes `width` bits of every byte, starting at bit `from`, and leaves them alone in the byte, starting at `to`.
    #[inline(always)]
    fn bits(self, from: usize, width: usize, to: usize) -> Self {
        let moved = if from >= to { self >> (from - to) } else { self << (to - from) };
        moved.mask((((1 << width) - 1) << to) * 0x0101_0101)
    }
}

/// Replaces each lane, modulo `N` (a power of two), by its entry in `table`.
///
/// This is scalar work on purpose. Gather instructions are slow on AMD processors and, with current microcode, on
/// Intel's, and so is assembling a vector from single loads. Given many vectors at once, the moves between the vector
/// and the scalar unit overlap.
#[inline(always)]
pub(crate) fn gather<V: Ints, const N: usize>(vectors: &mut [V], table: &[u32; N]) {
    const { assert!(N.is_power_of_two()) };
    for vector in &mut *vectors {
        *vector = vector.mask(N as u32 - 1);
    }
    for some in vectors.chunks_mut(4) {
        let lanes = some.as_mut_ptr().cast::<u32>();
        for lane in 0..size_of_val(some) / 4 {
            // SAFETY: vectors consist of their lanes, and the mask left each under `N`. The accesses are volatile so
            // that the compiler does not vectorize them after all.
            unsafe { lanes.add(lane).write_volatile(*table.get_unchecked(lanes.add(lane).read_volatile() as usize)) };
        }
    }
}

/// A vector of single-precision floats.
pub(crate) trait Floats:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    type Ints: Ints<Floats = Self>;

    fn as_ints(self) -> Self::Ints;
    fn store(self, out: &mut [f32]);
    fn store_f16(self, out: &mut [u8]);
    /// `self * factor + addend`, fused where the hardware can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger of each two lanes; either one if there is a NaN.
    fn max(self, other: Self) -> Self;
    /// `then` where `self < limit`, and `otherwise` elsewhere and for NaN.
    fn if_less(self, limit: Self, then: Self, otherwise: Self) -> Self;
    fn sum_lanes(self) -> f32;
    fn max_lane(self) -> f32;

    /// Another vector, with `value` in every lane.
    #[inline(always)]
    fn splat(self, value: f32) -> Self {
        self.as_ints().splat(value.to_bits()).as_floats()
    }
}

/// Implements binary operators on a vector type, each by one intrinsic.
macro_rules! operators {
    ($vector:ident: $($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: a vector exists only where its instruction set was detected.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use operators;

/// One of this processor's instruction sets, chosen at run time.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Level {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

/// Evaluates `$kernel` with `$isa` bound to the token of `$level`, compiled for that instruction set.
macro_rules! dispatch {
    ($level:expr, |$isa:ident| $kernel:expr) => {
        match $level {
            $crate::isa::Level::Portable($isa) => $crate::isa::dispatch!(@enter $isa, $kernel),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Level::Avx2($isa) => $crate::isa::dispatch!(@enter $isa, $kernel),
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Level::Neon($isa) => $crate::isa::dispatch!(@enter $isa, $kernel),
        }
    };
    (@enter $isa:ident, $kernel:expr) => {
        $crate::isa::Isa::enter($isa, #[inline(always)] || $kernel)
    };
}
pub(crate) use dispatch;

impl Level {
    /// Every instruction set that this processor has, slowest first.
    pub(crate) fn available() -> Vec<Self> {
        let levels = [
            Some(Self::Portable(portable::Portable)),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Self::Neon),
        ];
        levels.into_iter().flatten().collect()
    }

    /// The fastest instruction set.
    pub(crate) fn best() -> Self {
        static BEST: std::sync::OnceLock<Level> = std::sync::OnceLock::new();
        *BEST.get_or_init(|| Self::available().pop().unwrap_or(Self::Portable(portable::Portable)))
    }

    /// The instruction set that `PACKWISE_ISA` names, else the fastest.
    pub(crate) fn chosen() -> Result<Self, Error> {
        let Some(name) = std::env::var_os("PACKWISE_ISA").filter(|name| !name.is_empty()) else {
            return Ok(Self::best());
        };
        let levels = Self::available();
        levels.iter().copied().find(|level| name.eq_ignore_ascii_case(level.name())).ok_or_else(|| Error::Isa {
            name: name.to_string_lossy().into_owned(),
            available: levels.iter().map(|level| level.name()).collect::<Vec<_>>().join(", "),
        })
    }

    pub(crate) fn lanes(self) -> usize {
        dispatch!(self, |isa| isa.lanes())
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
        }
    }
}
