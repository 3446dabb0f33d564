//! Element-wise functions, built on one vectorized `exp`.

use crate::isa::{Floats, Ints, Isa, MAX_LANES};

#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    Silu,
    Sigmoid,
    /// GELU by the error function.
    Gelu,
    /// GELU by its `tanh` approximation.
    GeluTanh,
    Relu,
    /// `log(1 + exp(x))`
    Softplus,
    /// `x * sigmoid(alpha * x)` with `x` at most `limit`. As a gate, it multiplies one plus the value clamped to
    /// `-limit..=limit`.
    ClampedSilu {
        alpha: f32,
        limit: f32,
    },
    /// SiLU with `x` at most `limit`. As a gate, it multiplies the value clamped to `-limit..=limit`.
    LimitedSilu {
        limit: f32,
    },
}

/// `e^x`, within two units in the last place. It is 0 below -87, constant above 88, and NaN for NaN.
#[inline(always)]
pub(crate) fn exp<V: Floats>(x: V) -> V {
    // Adding this rounds to an integer, and leaves that integer plus the exponent bias in the mantissa's low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = at_most(x, 88.0);
    let biased = x.mul_add(x.splat(std::f32::consts::LOG2_E), x.splat(ROUNDER));
    let whole = biased - x.splat(ROUNDER);
    let rest = whole.mul_add(x.splat(-LN_2[1]), whole.mul_add(x.splat(-LN_2[0]), x));
    let series = polynomial(rest, &[1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    x.select_if_less(x.splat(-87.0), x.splat(0.0), series * (biased.as_ints() << 23).as_floats())
}

/// Horner's rule, highest power first.
#[inline(always)]
fn polynomial<V: Floats>(x: V, coefficients: &[f32]) -> V {
    let mut value = x.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = value.mul_add(x, x.splat(coefficient));
    }
    value
}

#[inline(always)]
fn at_most<V: Floats>(x: V, limit: f32) -> V {
    x.splat(limit).select_if_less(x, x.splat(limit), x)
}

#[inline(always)]
fn within<V: Floats>(x: V, limit: f32) -> V {
    x.select_if_less(x.splat(-limit), x.splat(-limit), at_most(x, limit))
}

/// `numerator * sigmoid(x)`.
#[inline(always)]
pub(crate) fn times_sigmoid<V: Floats>(numerator: V, x: V) -> V {
    numerator / (x.splat(1.0) + exp(x.splat(0.0) - x))
}

/// The hyperbolic tangent, with a small relative error near zero too.
#[inline(always)]
pub(crate) fn tanh<V: Floats>(x: V) -> V {
    let square = x * x;
    let near_zero = x * polynomial(square, &[62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
    square.select_if_less(x.splat(0.0625), near_zero, times_sigmoid(x.splat(2.0), x + x) - x.splat(1.0))
}

/// The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun (absolute error under 1e-7).
#[inline(always)]
fn normal_cdf<V: Floats>(x: V) -> V {
    let (one, size) = (x.splat(1.0), x.as_ints().mask(0x7FFF_FFFF).as_floats());
    let t = one / size.mul_add(x.splat(0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2), one);
    let series = polynomial(t, &[1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0]);
    let tail = series * exp(x * x * x.splat(-0.5)) * x.splat(0.5);
    x.select_if_less(x.splat(0.0), tail, one - tail)
}

/// `max(x, 0) + log(1 + t)` with `t = exp(-|x|)`, by the series of `2 atanh(t / (2 + t))`.
#[inline(always)]
fn softplus<V: Floats>(x: V) -> V {
    let t = exp(x.splat(0.0) - x.as_ints().mask(0x7FFF_FFFF).as_floats());
    let z = t / (t + x.splat(2.0));
    let series = polynomial(z * z, &[2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0]);
    z.mul_add(series, relu(x))
}

#[inline(always)]
fn relu<V: Floats>(x: V) -> V {
    x.select_if_less(x.splat(0.0), x.splat(0.0), x)
}

impl Activation {
    #[inline(always)]
    fn apply<V: Floats>(self, x: V, gated: Option<V>) -> V {
        let value = match self {
            Self::Silu => times_sigmoid(x, x),
            Self::Sigmoid => times_sigmoid(x.splat(1.0), x),
            Self::Gelu => x * normal_cdf(x),
            Self::GeluTanh => {
                const TWICE_ROOT_2_OVER_PI: f32 = 1.595_769_2;
                times_sigmoid(x, x * polynomial(x * x, &[0.044_715 * TWICE_ROOT_2_OVER_PI, TWICE_ROOT_2_OVER_PI]))
            }
            Self::Relu => relu(x),
            Self::Softplus => softplus(x),
            Self::ClampedSilu { alpha, limit } => times_sigmoid(at_most(x, limit), at_most(x, limit) * x.splat(alpha)),
            Self::LimitedSilu { limit } => times_sigmoid(at_most(x, limit), at_most(x, limit)),
        };
        match (self, gated) {
            (_, None) => value,
            (Self::ClampedSilu { limit, .. }, Some(up)) => value * (within(up, limit) + x.splat(1.0)),
            (Self::LimitedSilu { limit }, Some(up)) => value * within(up, limit),
            (_, Some(up)) => value * up,
        }
    }

    /// Applies the function to `values`, and multiplies them by `up` if given.
    #[inline(always)]
    fn apply_all<I: Isa>(self, isa: I, values: &mut [f32], up: Option<&[f32]>) {
        let whole = values.len() - values.len() % I::LANES;
        let (values, rest) = values.split_at_mut(whole);
        self.apply_vectors(isa, values, up);
        if !rest.is_empty() {
            let (mut padded, mut padded_up) = ([0.0; MAX_LANES], [0.0; MAX_LANES]);
            padded[..rest.len()].copy_from_slice(rest);
            if let Some(up) = up {
                padded_up[..rest.len()].copy_from_slice(&up[whole..]);
            }
            self.apply_vectors(isa, &mut padded, up.and(Some(&padded_up)));
            rest.copy_from_slice(&padded[..rest.len()]);
        }
    }

    #[inline(always)]
    fn apply_vectors<I: Isa>(self, isa: I, values: &mut [f32], up: Option<&[f32]>) {
        let values = values.chunks_exact_mut(I::LANES);
        match up {
            Some(up) => {
                for (values, up) in values.zip(up.chunks_exact(I::LANES)) {
                    self.apply(isa.load(values), Some(isa.load(up))).store(values);
                }
            }
            None => {
                for values in values {
                    self.apply(isa.load(values), None).store(values);
                }
            }
        }
    }
}

/// `values = activation(values)`, times `up` if given.
#[inline(always)]
pub fn activate<I: Isa>(isa: I, activation: Activation, values: &mut [f32], up: Option<&[f32]>) {
    activation.apply_all(isa, values, up);
}

/// `values = cap * tanh(values / cap)`.
#[inline(always)]
pub fn soft_cap<I: Isa>(isa: I, cap: f32, values: &mut [f32]) {
    for values in values.chunks_mut(I::LANES) {
        let mut padded = [0.0; MAX_LANES];
        padded[..values.len()].copy_from_slice(values);
        (tanh(isa.load(&padded) / isa.floats(cap)) * isa.floats(cap)).store(&mut padded);
        values.copy_from_slice(&padded[..values.len()]);
    }
}
