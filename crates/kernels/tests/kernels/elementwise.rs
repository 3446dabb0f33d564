use fastrand::Rng;
use packwise_gguf::TensorType;
use packwise_kernels::{Activation, Pairing};

use crate::support::*;

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The normal distribution function, by the midpoint rule.
fn normal_cdf(x: f64) -> f64 {
    let step = x.clamp(-8.0, 8.0) / 4000.0;
    let area: f64 = (0..4000).map(|i| (-((f64::from(i) + 0.5) * step).powi(2) / 2.0).exp() * step).sum();
    0.5 + area / std::f64::consts::TAU.sqrt()
}

#[test]
fn activations_match_their_definitions() {
    let x: Vec<f32> = (-150..=150).map(|i| (i as f32 / 25.0).powi(3)).collect();
    let up: Vec<f32> = noise(&mut Rng::with_seed(1), x.len()).iter().map(|value| 9.0 * value).collect();
    let clamped = Activation::ClampedSilu { alpha: 1.702, limit: 7.0 };
    let limited = Activation::LimitedSilu { limit: 7.0 };
    for activation in [
        Activation::Silu,
        Activation::Sigmoid,
        Activation::Gelu,
        Activation::GeluTanh,
        Activation::Relu,
        Activation::Softplus,
        clamped,
        limited,
    ] {
        let function = |x: f64| match activation {
            Activation::Silu => x * sigmoid(x),
            Activation::Sigmoid => sigmoid(x),
            Activation::Gelu => x * normal_cdf(x),
            Activation::GeluTanh => {
                x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
            }
            Activation::Relu => x.max(0.0),
            Activation::Softplus => x.exp().ln_1p(),
            Activation::LimitedSilu { .. } => x.min(7.0) * sigmoid(x.min(7.0)),
            _ => x.min(7.0) * sigmoid(1.702 * x.min(7.0)),
        };
        let expected: Vec<f64> = x.iter().map(|&x| function(f64::from(x))).collect();
        for cpu in cpus(1) {
            let (mut plain, mut gated) = (x.clone(), x.clone());
            cpu.activate(activation, &mut plain);
            cpu.gate(activation, &mut gated, &up);
            for (at, &expected) in expected.iter().enumerate() {
                assert_close(
                    &plain[at..=at],
                    &[expected],
                    6e-7 * (1.0 + expected.abs()),
                    (cpu.isa(), activation, x[at]),
                );
                let factor = match activation {
                    Activation::ClampedSilu { .. } => up[at].clamp(-7.0, 7.0) + 1.0,
                    Activation::LimitedSilu { .. } => up[at].clamp(-7.0, 7.0),
                    _ => up[at],
                };
                assert_eq!(gated[at], plain[at] * factor);
            }
            let mut bad = [f32::NAN];
            cpu.activate(activation, &mut bad);
            assert!(bad[0].is_nan());
        }
    }
}

#[test]
fn soft_capping_is_accurate_near_zero_and_far_from_it() {
    for cpu in cpus(1) {
        let x: Vec<f32> = (-200..=200).map(|i| (i as f32 / 15.0).powi(3)).collect();
        let mut out = x.clone();
        cpu.soft_cap(30.0, &mut out);
        for (x, out) in x.into_iter().zip(out) {
            let expected = 30.0 * (f64::from(x) / 30.0).tanh();
            assert_close(&[out], &[expected], 1e-6 * expected.abs(), (cpu.isa(), x));
        }
    }
}

#[test]
fn norms_match_their_definitions() {
    let mut rng = Rng::with_seed(2);
    for (cpu, width) in cpus(2).iter().flat_map(|cpu| [1, 7, 100, 3000].map(|width| (cpu, width))) {
        let (x, weight, bias) = (noise(&mut rng, 5 * width), noise(&mut rng, width), noise(&mut rng, width));
        let normalized = |centre: bool| -> Vec<f64> {
            let rows = x.chunks(width).flat_map(|row| {
                let mean = if centre { dot(row, &vec![1.0; width]) / width as f64 } else { 0.0 };
                let deviation = (dot(row, row) / width as f64 - mean * mean + 0.01).sqrt();
                let shift = bias.iter().map(move |&bias| if centre { f64::from(bias) } else { 0.0 });
                row.iter()
                    .zip(&weight)
                    .zip(shift)
                    .map(move |((&x, &w), b)| (f64::from(x) - mean) / deviation * f64::from(w) + b)
            });
            rows.collect()
        };
        let (mut rms, mut layer) = (vec![0.0; x.len()], x.clone());
        cpu.rms_norm(Some(&x), &weight, 0.01, &mut rms);
        cpu.layer_norm(None, &weight, Some(&bias), 0.01, &mut layer);
        assert_close(&rms, &normalized(false), 1e-6, width);
        assert_close(&layer, &normalized(true), 1e-6, width);
    }
}

#[test]
fn rope_rotates_the_leading_pairs_of_every_head() {
    for cpu in cpus(1) {
        let head = [1.0, 2.0, 3.0, 4.0, 5.0];
        for (pairing, rotated) in
            [(Pairing::Adjacent, [-2.0, 1.0, -3.0, -4.0, 5.0]), (Pairing::Halves, [-3.0, -2.0, 1.0, -4.0, 5.0])]
        {
            let mut x = head.repeat(4);
            cpu.rope(&mut x, 2, 5, pairing, &[1.0, 1.0, 0.0, -1.0], &[0.0, 0.0, 1.0, 0.0]);
            assert_eq!(x, [head, head, rotated, rotated].concat());
        }
    }
}

#[test]
fn quantizing_rounds_to_the_nearest_level() {
    let values = noise(&mut Rng::with_seed(3), 32 * 9 + 3);
    let expected: Vec<f64> = values.iter().copied().map(f64::from).collect();
    for (kind, error) in [
        (TensorType::F32, 0.0),
        (TensorType::F16, 2.5e-4),
        (TensorType::BF16, 2e-3),
        (TensorType::Q8_0, 4.5e-3),
        (TensorType::Q4_0, 0.126),
    ] {
        let len = values.len() - values.len() % kind.block_values();
        assert_close(&unpack(kind, &pack(kind, &values[..len])), &expected[..len], error, kind);
    }
}

#[test]
fn weights_that_have_a_low_bit_types_levels_are_kept_exactly() {
    let mut rng = Rng::with_seed(4);
    let imatrix: Vec<f32> = noise(&mut rng, 256).iter().map(|x| (1e3 * x * x * x).max(0.0)).collect();
    for kind in [TensorType::Q1_0, TensorType::Q2_0] {
        for fill in [None, Some(0x00), Some(0x55), Some(0x92), Some(0xFF)] {
            let values = unpack(kind, &blocks(&mut rng, kind, 16 * 256, fill));
            for imatrix in [None, Some(&imatrix[..])] {
                let mut bytes = vec![0xAA; kind.row_bytes(values.len()).unwrap()];
                packwise_kernels::quantize_weights(kind, &values, imatrix, &mut bytes).unwrap();
                assert!(unpack(kind, &bytes) == values, "{kind} filled with {fill:?}");
            }
        }
    }
}
