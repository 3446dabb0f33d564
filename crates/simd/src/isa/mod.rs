//! The instruction-set layer: the few vector operations that every kernel is written in.
//!
//! An [`Isa`] is a token that only run-time detection can make, and a vector can only be made from a token. Holding
//! either proves that the instructions exist, so kernels, which are generic over the token, are safe code.
//!
//! Kernels must be `#[inline(always)]` all the way down, and must not call closures in their loops: the compiler only
//! emits an instruction set's code inside the entry points that [`kernels`](crate::kernels) generates.
#![allow(unsafe_code)]

mod gather;
mod rows;

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub(crate) use gather::{Lookups, Table};
pub use rows::StridedRows;

/// The most lanes that any instruction set has. Sums along a row keep this many partial sums on all of them.
pub const MAX_LANES: usize = 16;
/// For byte shuffles: the index of the first byte of each lane, in all of that lane's bytes.
pub const LANE_STARTS: [u32; 4] = [0, 0x0404_0404, 0x0808_0808, 0x0C0C_0C0C];
/// The ratio of an F8_E4M3 number to the half-precision one with the same exponent and mantissa.
pub const F8_OVER_F16: f32 = 256.0;

/// The instruction behind [`Ints::dot`].
#[derive(Clone, Copy)]
pub enum Dot {
    /// AVX2's `vpmaddubsw`. An accumulator is two 16-bit halves, each with two of a lane's four products.
    Halves,
    /// VNNI's `vpdpbusd`: unsigned codes, 32-bit sums. [`Ints::add_pair_products`] is one instruction too.
    Vnni,
    /// Signed codes, 32-bit sums.
    Signed,
    /// The same, and i8mm's `smmla` for [`Ints::dot_two`].
    Matrix,
}

/// The shapes of the tiles that fill an instruction set's registers. No result depends on them.
#[derive(Clone, Copy)]
pub struct Tiles {
    /// The tokens in a tile of the packed GEMM, 4 or 6. It is two vectors of rows high.
    pub gemm_tokens: usize,
    /// Whether that tile's scaled sums fit in registers beside its accumulators.
    pub sums_in_registers: bool,
    /// The vectors of rows in a tile of the float GEMM, 2 or 4. It is six tokens wide.
    pub float_gemm_vectors: usize,
    /// The rows that the float GEMV reads at once, 4 or 8.
    pub float_gemv_rows: usize,
    /// The queries in a tile of attention: 3, 6 or 8.
    pub attention_rows: usize,
}

/// An instruction set that this processor has. Loads and stores panic on a slice shorter than a vector.
pub trait Isa: Copy + Send + Sync + 'static {
    /// The number of 32-bit lanes in a vector.
    const LANES: usize;
    const DOT: Dot;
    const TILES: Tiles;
    /// Whether it has [`Ints::bit_fields`], [`Ints::lookup_64`] and [`Ints::select_by_bit`].
    const PERMUTES_BYTES: bool = false;

    type Ints: Ints<Floats = Self::Floats>;
    type Floats: Floats<Ints = Self::Ints>;

    /// The token, if this processor has the instructions.
    fn detect() -> Option<Self>;

    /// Calls a part of a kernel through a function that the compiler optimizes once and then inlines. For a part that
    /// is repeated many times, that compiles much faster than optimizing every copy.
    #[inline(always)]
    fn inline_late<R>(self, piece: impl FnOnce() -> R) -> R {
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
    /// Widens F8_E4M3 values; see [`Ints::unpack_f8`].
    fn load_f8(self, bytes: &[u8]) -> Self::Floats;

    /// Reads the 16 bytes at `offset` in each of `LANES` rows. Lane `r` of vector `j` is word `j` of row `r`.
    fn load_transposed(self, rows: StridedRows, offset: usize) -> [Self::Ints; 4];

    /// Prefetches the cache line at `address`, which need not be valid.
    fn prefetch(self, address: *const u8);

    /// Scratch memory, which must start on a cache line, as vectors.
    #[inline(always)]
    fn vectors(self, memory: &mut [f32]) -> &mut [Self::Ints] {
        // SAFETY: a vector consists of its lanes, any bits suit it and `f32`, and the token allows it to exist.
        let (before, vectors, _) = unsafe { memory.align_to_mut() };
        assert!(before.is_empty());
        vectors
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
pub unsafe trait Ints:
    Copy
    + Add<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + Shl<usize, Output = Self>
    + Shr<usize, Output = Self>
{
    type Floats: Mul<Output = Self::Floats> + Copy;

    /// Another vector, with `value` in every lane.
    fn splat(self, value: u32) -> Self;
    /// Converts signed lanes to floats.
    fn to_floats(self) -> Self::Floats;
    /// Takes the lanes' bits as floats.
    fn as_floats(self) -> Self::Floats;
    /// Widens the low and the high half of each lane from half precision.
    fn unpack_f16(self) -> [Self::Floats; 2];

    /// Adds byte to byte, wrapping.
    fn add_bytes(self, other: Self) -> Self;
    /// 0xFF where the bytes are equal, else 0.
    fn equal_bytes(self, other: Self) -> Self;
    /// 0xFF where this signed byte is the smaller, else 0.
    fn less_bytes(self, other: Self) -> Self;
    /// Replaces each byte, which must be under 16, by its entry in `table`.
    fn lookup_16(self, table: [u8; 16]) -> Self;
    /// Copies byte `index` of each lane to all four of its bytes.
    fn broadcast_byte(self, index: usize) -> Self;

    /// Sign-extends bytes 0 and 2, then bytes 1 and 3, to 16-bit halves, and multiplies them by `factor`.
    fn to_i16_pairs(self, factor: i16) -> [Self; 2];
    /// Adds to each lane the two products of the signed halves of `a` and `b`.
    fn add_pair_products(self, a: Self, b: Self) -> Self;

    /// Multiplies each lane's four codes by the four bytes of `inputs[word]`, and adds the products to an accumulator
    /// (see [`Dot`]). Inputs lie in -127..=127. Codes lie in 0..=127, or with [`Dot::Vnni`] in 0..=255. Without
    /// that they may be `signed`, in -128..=127. With 32-bit sums, `inputs` has at least four words.
    fn dot(self, codes: Self, inputs: &[u32], word: usize, signed: bool) -> Self;
    /// Byte `index` of each lane, in the form that [`Ints::add_scaled`] takes.
    fn to_scale(self, index: usize, signed: bool) -> Self;
    /// Adds to each lane an accumulator from [`Ints::dot`] times a scale from [`Ints::to_scale`].
    fn add_scaled(self, sum: Self, scale: Self) -> Self;

    /// Puts two vectors of codes in the order that [`Ints::dot_two`] takes. For [`Dot::Matrix`], as are the next three.
    fn interleave(_codes: [Self; 2]) -> [Self; 2] {
        unreachable!()
    }

    /// Interleaves the lanes of two tokens' vectors as [`Ints::dot_two`] does.
    fn interleave_tokens(_tokens: [Self; 2]) -> [Self; 2] {
        unreachable!()
    }

    /// [`Ints::dot`] of sixteen interleaved codes of each row with two tokens, whose accumulators are interleaved.
    fn dot_two(_running: [Self; 2], _codes: [Self; 4], _inputs: [&[u32; 4]; 2]) -> [Self; 2] {
        unreachable!()
    }

    /// Undoes [`Ints::interleave_tokens`].
    fn deinterleave_tokens(_mixed: [Self; 2]) -> [Self; 2] {
        unreachable!()
    }

    /// Gives byte `i` of each lane the lane's eight bits from `starts[i]` on. Bits outside the lane are arbitrary.
    fn bit_fields(self, _starts: [i8; 4]) -> Self {
        unreachable!()
    }

    /// Replaces each byte by the entry of `table` that its low six bits name.
    fn lookup_64(self, _table: &[u8; 64]) -> Self {
        unreachable!()
    }

    /// The bytes of `set` where this vector's bytes have bit `bit`, and those of `clear` elsewhere.
    fn select_by_bit(self, _bit: usize, _set: Self, _clear: Self) -> Self {
        unreachable!()
    }

    /// Widens bytes 0 and 2 of each lane from F8_E4M3: a sign, four bits of exponent with a bias of 7, and three of
    /// mantissa. It has no infinity, and a magnitude of 0x7F is NaN.
    ///
    /// Shifted into half precision, such a number keeps its subnormals and is [`F8_OVER_F16`] times too small. Adding
    /// one to a magnitude carries only for NaN, and that carry becomes the half's fifth bit of exponent.
    #[inline(always)]
    fn unpack_f8(self) -> [Self::Floats; 2] {
        let sizes = (self << 7).mask(0x3F80_3F80);
        let carries = (sizes + self.splat(0x0080_0080)).mask(0x4000_4000);
        let [low, high] = (sizes | carries | (self << 8).mask(0x8000_8000)).unpack_f16();
        let factor = self.splat(F8_OVER_F16.to_bits()).as_floats();
        [low * factor, high * factor]
    }

    /// The bits of `self` that `mask` has, and the other bits of `other`.
    #[inline(always)]
    fn blend(self, mask: u32, other: Self) -> Self {
        self.mask(mask) | other.mask(!mask)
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
pub trait Floats: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    type Ints: Ints<Floats = Self>;

    fn as_ints(self) -> Self::Ints;
    fn store(self, out: &mut [f32]);
    fn store_f16(self, out: &mut [u8]);
    /// `self * factor + addend`, with one rounding. Only WebAssembly rounds twice.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger of each two lanes; either one if there is a NaN.
    fn max(self, other: Self) -> Self;
    /// `then` where `self < limit`, and `otherwise` elsewhere and for NaN.
    fn select_if_less(self, limit: Self, then: Self, otherwise: Self) -> Self;
    fn max_lane(self) -> f32;

    /// Stores to memory that other threads may be writing too.
    #[inline(always)]
    fn store_shared(self, out: &[AtomicU32]) {
        let mut values = [0.0; MAX_LANES];
        self.store(&mut values);
        for (cell, value) in out[..size_of::<Self>() / 4].iter().zip(values) {
            cell.store(value.to_bits(), Relaxed);
        }
    }

    /// Another vector, with `value` in every lane.
    #[inline(always)]
    fn splat(self, value: f32) -> Self {
        self.as_ints().splat(value.to_bits()).as_floats()
    }
}

/// Implements binary operators on a vector type, each by one intrinsic.
#[macro_export]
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
        $crate::operators!($vector $(<$flag>)?: $($($more)*)?);
    };
    ($vector:ident $(<$flag:ident>)?:) => {};
}
