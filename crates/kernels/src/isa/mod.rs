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
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(all(target_arch = "x86_64", feature = "emulated-isa"))]
mod emulated;
mod gather;
mod level;
#[cfg(target_arch = "aarch64")]
mod neon;
pub(crate) mod portable;
mod rows;
#[cfg(target_arch = "wasm32")]
mod wasm;

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

pub(crate) use gather::{Lookups, Table};
pub(crate) use level::{Level, dispatch, dispatch_common, dispatch_floats, with_levels};
pub(crate) use rows::Rows;

/// The most lanes that any instruction set has.
pub(crate) const MAX_LANES: usize = 16;
/// For byte shuffles: the index of the first byte of each lane, in all of that lane's bytes.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "wasm32"))]
const LANE_STARTS: [u32; 4] = [0, 0x0404_0404, 0x0808_0808, 0x0C0C_0C0C];

/// An instruction set that this processor has. Loads and stores panic on a slice shorter than a vector.
pub(crate) trait Isa: Copy + Send + Sync {
    /// The number of 32-bit lanes in a vector.
    const LANES: usize;
    /// The largest magnitude that a sum made by [`Ints::dot`] may reach.
    const DOT_LIMIT: usize;
    /// Whether [`Ints::dot_two`] is faster than four times [`Ints::dot`].
    const DOTS_TWO: bool = false;

    type Ints: Ints<Floats = Self::Floats>;
    type Floats: Floats<Ints = Self::Ints>;

    /// The token, if this processor has the instructions.
    fn detect() -> Option<Self>;

    /// Calls `kernel` in a function compiled for this instruction set.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Calls a piece of a kernel in a function that the compiler simplifies once, and then should inline. For a piece
    /// that a kernel repeats, that takes a fraction of the time of simplifying every copy.
    #[inline(always)]
    fn piece<R>(self, piece: impl FnOnce() -> R) -> R {
        #[inline]
        fn call<R>(piece: impl FnOnce() -> R) -> R {
            piece()
        }
        call(piece)
    }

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
    fn dot_limit(self) -> usize {
        Self::DOT_LIMIT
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

    /// Puts two vectors of codes in the order that [`Ints::dot_two`] takes.
    #[inline(always)]
    fn interleave(codes: [Self; 2]) -> [Self; 2] {
        codes
    }

    /// [`Ints::dot`] of two vectors of codes with two words of each of two tokens. The two tokens' running sums may
    /// be mixed until [`Ints::separate`].
    #[inline(always)]
    fn dot_two(mut running: [Self; 2], codes: [Self; 2], inputs: [[u32; 2]; 2], signed: bool) -> [Self; 2] {
        for (running, [first, second]) in running.iter_mut().zip(inputs) {
            *running = running.dot(codes[0], running.splat(first), signed).dot(codes[1], running.splat(second), signed);
        }
        running
    }

    #[inline(always)]
    fn separate(running: [Self; 2]) -> [Self; 2] {
        running
    }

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
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "wasm32"))]
macro_rules! operators {
    ($vector:ident $(<$flag:ident>)?: $operator:ident $method:ident $intrinsic:ident $(, $($more:tt)*)?) => {
        impl $(<const $flag: bool>)? std::ops::$operator for $vector $(<$flag>)? {
            type Output = Self;

            #[inline(always)]
            #[allow(unused_unsafe)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: a vector exists only where its instruction set was detected.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
        operators!($vector $(<$flag>)?: $($($more)*)?);
    };
    ($vector:ident $(<$flag:ident>)?:) => {};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "wasm32"))]
use operators;
