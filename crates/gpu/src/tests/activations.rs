use fastrand::Rng;
use packwise_kernels::{Activation, Cpu, Pairing, ThreadPool};

use super::{gpu, noise, sigmoid};
use crate::kernel::MAX_GRID_X;
use crate::{Activations, Buffer, Function, Norm, NormInput, Rope};

fn cpu() -> Cpu {
    Cpu::new(ThreadPool::new(1).unwrap()).unwrap()
}

fn doubles(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

#[test]
fn activations_agree_with_the_cpu_alone_and_as_gates() {
    let (mut gpu, mut rng, cpu) = (gpu(), Rng::with_seed(7), cpu());
    let (alpha, limit) = (1.702, 3.0);
    for (function, activation) in [
        (Function::Silu, Activation::Silu),
        (Function::Sigmoid, Activation::Sigmoid),
        (Function::GeluTanh, Activation::GeluTanh),
        (Function::GeluErf, Activation::Gelu),
        (Function::ClampedSwiglu { alpha, limit }, Activation::ClampedSilu { alpha, limit }),
        (Function::LimitedSwiglu { limit }, Activation::LimitedSilu { limit }),
    ] {
        let [mut x, y] = [(); 2].map(|()| noise(&mut rng, 210).iter().map(|value| 6.0 * value).collect::<Vec<_>>());
        x[0] = -3000.0;
        let (mut alone, mut gated, other) = (gpu.rows(&x, 70), gpu.rows(&x, 70), gpu.rows(&y, 70));
        gpu.map(function, &mut alone, None);
        gpu.map(function, &mut gated, Some(&other));
        let mut product = x.clone();
        cpu.activate(activation, &mut x);
        cpu.gate(activation, &mut product, &y);
        gpu.assert_close(&alone, &doubles(&x), 2e-6, function);
        gpu.assert_close(&gated, &doubles(&product), 2e-6, function);
    }
}

#[test]
fn arithmetic_with_whole_rows_and_with_one_value_a_row() {
    let (mut gpu, mut rng) = (gpu(), Rng::with_seed(8));
    let (x, y) = (noise(&mut rng, 210), noise(&mut rng, 210));
    let mut check = |function: Function, repeat: usize, reference: fn(f64, f64) -> f64| {
        let (mut values, other) = (gpu.rows(&x, 70), gpu.rows(&y[..210 / repeat], 70 / repeat));
        gpu.map(function, &mut values, Some(&other));
        let expected: Vec<f64> = (0..210).map(|at| reference(x[at].into(), y[at / repeat].into())).collect();
        gpu.assert_close(&values, &expected, 2e-6, (function, repeat));
    };
    check(Function::Add, 1, |x, y| x + y);
    check(Function::Subtract, 1, |x, y| x - y);
    check(Function::AtLeast, 1, f64::max);
    check(Function::AtMost, 1, f64::min);
    check(Function::Multiply(0.5), 1, |x, y| 0.5 * x * y);
    check(Function::SigmoidGate, 1, |x, y| x * sigmoid(y));
    check(Function::SigmoidGate, 70, |x, y| x * sigmoid(y));
    check(Function::SoftCap(0.5), 1, |x, _| 0.5 * (x / 0.5).tanh());
    check(Function::SoftCap(0.001), 1, |x, _| 0.001 * (x / 0.001).tanh());
}

#[test]
fn a_grid_too_long_for_one_axis_is_folded() {
    let (mut gpu, count) = (gpu(), 64 * MAX_GRID_X + 100);
    let (mut values, factor) = (gpu.rows(&vec![2.0; count], count), gpu.vector(&[3.0]));
    gpu.map_all(Function::Multiply(1.0), &mut values, &factor);
    assert!(gpu.values(&values) == vec![6.0; count]);
}

#[test]
fn norms_agree_with_the_cpu() {
    let (mut gpu, mut rng, cpu) = (gpu(), Rng::with_seed(9), cpu());
    for (width, centered) in [(20, false), (300, false), (300, true)] {
        let [x, weight, bias] = [6 * width, width, width].map(|len| noise(&mut rng, len));
        let (mut input, mut output, mut expected) = (gpu.rows(&x, 2 * width), Activations::default(), x.clone());
        let (gpu_weight, gpu_bias) = (gpu.vector(&weight), gpu.vector(&bias));
        let norm =
            Norm { width, epsilon: 0.01, centered, weight: Some(&gpu_weight), bias: centered.then_some(&gpu_bias) };
        match centered {
            true => cpu.layer_norm(None, &weight, Some(&bias), 0.01, &mut expected),
            false => cpu.rms_norm(None, &weight, 0.01, &mut expected),
        }
        gpu.normalize(norm, NormInput::Apart(&mut input, None), &mut output);
        gpu.normalize(norm, NormInput::InPlace(None), &mut input);

        // Each way to add a residual, here of two halves.
        let half: Vec<f32> = x.iter().map(|value| 0.5 * value).collect();
        let [residual, mut first, mut second, mut in_place, mut apart, mut reused] =
            [(); 6].map(|()| gpu.rows(&half, 2 * width));
        gpu.normalize(norm, NormInput::InPlace(Some(&residual)), &mut in_place);
        gpu.normalize(norm, NormInput::Apart(&mut first, Some(&residual)), &mut apart);
        gpu.normalize(norm, NormInput::WithOutput(&mut second), &mut reused);
        assert!(gpu.values(&first) == x && gpu.values(&second) == x);
        for rows in [input, output, in_place, apart, reused] {
            gpu.assert_close(&rows, &doubles(&expected), 2e-6, (width, centered));
        }
    }
}

#[test]
fn rope_agrees_with_the_cpu() {
    let (mut gpu, mut rng, cpu) = (gpu(), Rng::with_seed(10), cpu());
    for pairing in [Pairing::Adjacent, Pairing::Halves] {
        let [mut x, cos, sin] = [5 * 3 * 32, 5 * 12, 5 * 12].map(|len| noise(&mut rng, len));
        let turns: Vec<f32> = cos.iter().zip(&sin).flat_map(|(&cos, &sin)| [cos, sin]).collect();
        let (mut values, angles) = (gpu.rows(&x, 3 * 32), gpu.rows(&turns, 24));
        gpu.rope(Rope { angles: &angles, adjacent: pairing == Pairing::Adjacent }, 32, &mut values);
        cpu.rope(&mut x, 3, 32, pairing, &cos, &sin);
        gpu.assert_close(&values, &doubles(&x), 1e-6, pairing);
    }
}

#[test]
fn columns_and_rows_are_picked() {
    let (mut gpu, x) = (gpu(), (0..160_u8).map(f32::from).collect::<Vec<_>>());
    let (mut input, mut output, mut indices) = (gpu.rows(&x, 32), Activations::default(), Buffer::default());
    gpu.pick_columns(&input, 3..5, 16, &mut output);
    assert!(gpu.values(&output).iter().eq(x.chunks(16).flat_map(|run| &run[3..5])));
    gpu.copy_rows(&input, 1..4, &mut output);
    assert_eq!(gpu.values(&output), x[32..128]);
    let mut repeated = Activations::default();
    gpu.repeat(&input, 2, &mut repeated);
    assert!(gpu.values(&repeated).iter().eq(x.chunks(32).flat_map(|row| row.iter().chain(row))));
    gpu.join([&input, &repeated], 2, &mut output);
    let joined = x.chunks(32).flat_map(|row| [&row[..16], row, &row[16..], row].concat());
    assert!(gpu.values(&output).into_iter().eq(joined));
    gpu.merge_rows(&input, 5, false, &mut output);
    assert_eq!((output.count(), gpu.values(&output)), (1, x.clone()));
    gpu.merge_rows(&input, 5, true, &mut output);
    assert!(gpu.values(&output).into_iter().eq((0..160).map(|at| x[at % 5 * 32 + at / 5])));
    gpu.write(&mut indices, &[1, 4]);
    gpu.keep_rows(&indices, 2, &mut input);
    assert_eq!(gpu.values(&input), [&x[32..64], &x[128..]].concat());
}
