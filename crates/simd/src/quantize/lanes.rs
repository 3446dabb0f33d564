//! Sixteen floats, one for each group in a tile, with element-wise arithmetic that the compiler vectorizes.
//!
//! This is plain IEEE arithmetic with nothing fused, so every processor quantizes a tensor to the same bytes.

use std::ops::{Add, Div, Mul, Sub};

use half::f16;

pub(super) const LANES: usize = 16;
/// Adding this rounds to an integer, which is left in the low bits of the mantissa.
pub(super) const SHIFT: f32 = (3 << 22) as f32;

#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Lanes(pub(super) [f32; LANES]);

/// The lanes whose lane `$i` is `$value`. A closure might not be inlined, and would then lose the instruction set.
macro_rules! lanes {
    (|$i:ident| $value:expr) => {{
        let mut lanes = Lanes::ZERO;
        let mut $i = 0;
        while $i < LANES {
            lanes.0[$i] = $value;
            $i += 1;
        }
        lanes
    }};
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl $operator for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                lanes!(|i| self.0[i].$method(other.0[i]))
            }
        }

        impl $operator<f32> for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(Self::all(other))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl Lanes {
    pub const ZERO: Self = Self::all(0.0);

    #[inline(always)]
    pub const fn all(value: f32) -> Self {
        Self([value; LANES])
    }

    /// `then` where `self < limit`, and `otherwise` elsewhere and for NaN.
    #[inline(always)]
    pub fn select_if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
        lanes!(|i| if self.0[i] < limit.0[i] { then.0[i] } else { otherwise.0[i] })
    }

    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        self.select_if_less(other, self, other)
    }

    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        other.select_if_less(self, self, other)
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        lanes!(|i| self.0[i].abs())
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        lanes!(|i| self.0[i].sqrt())
    }

    /// Replaces the bits of the mantissa that are in `mask`.
    #[inline(always)]
    pub fn with_low_bits(self, mask: u32, bits: u32) -> Self {
        lanes!(|i| f32::from_bits(self.0[i].to_bits() & !mask | bits))
    }

    /// NaN becomes `low`.
    #[inline(always)]
    pub fn clamp(self, low: f32, high: f32) -> Self {
        self.max(Self::all(low)).min(Self::all(high))
    }

    /// The nearest integer, for magnitudes under 2^22.
    #[inline(always)]
    pub fn round(self) -> Self {
        self + SHIFT - SHIFT
    }

    /// `1 / self`, or 0 where that would be huge.
    #[inline(always)]
    pub fn inverse(self) -> Self {
        Self::all(1e-30).select_if_less(self.abs(), Self::all(1.0) / self, Self::ZERO)
    }

    /// The nearest finite half-precision number.
    #[inline(always)]
    pub fn to_half(self) -> Self {
        // Adding a power of two that is 2^13 times larger pushes out the bits that half precision lacks.
        let size = self.abs().clamp(0.0, f16::MAX.to_f32_const());
        let normal = size.max(Self::all(f16::MIN_POSITIVE.to_f32_const()));
        let shift = lanes!(|i| f32::from_bits(normal.0[i].to_bits() & 0x7F80_0000)) * 8192.0;
        let rounded = size + shift - shift;
        lanes!(|i| rounded.0[i].copysign(self.0[i]))
    }

    /// Gives each run of `width` lanes its sum.
    #[inline(always)]
    pub fn run_sums(mut self, width: usize) -> Self {
        for run in self.0.chunks_exact_mut(width) {
            run.fill(run.iter().sum());
        }
        self
    }

    /// Gives each run of `width` lanes the value in it that is farthest from zero.
    #[inline(always)]
    pub fn run_extremes(mut self, width: usize) -> Self {
        for run in self.0.chunks_exact_mut(width) {
            run.fill(run.iter().fold(0.0_f32, |far, &value| if value.abs() > far.abs() { value } else { far }));
        }
        self
    }
}
