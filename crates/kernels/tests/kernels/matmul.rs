use fastrand::Rng;
use packwise_gguf::TensorType;
use packwise_kernels::{Activation, Cpu, Experts, Matrix, Projection, Route};

use crate::support::*;

pub fn multiply(cpu: &mut Cpu, matrix: Matrix, x: &[f32]) -> Vec<f32> {
    let mut out = vec![f32::NAN; x.len() / matrix.columns() * matrix.rows()];
    cpu.matmul(x, &mut [(matrix, &mut out)]);
    out
}

/// Inputs that quantization leaves as they are: in each span, a power of two times integers that reach 127.
fn representable(rng: &mut Rng, kind: TensorType, len: usize) -> Vec<f32> {
    let span = if kind.block_values() == 256 { 256 } else { 32 };
    let mut x = Vec::new();
    while x.len() < len {
        let (scale, peak) = (0.5f32.powi(rng.i32(6..9)), rng.usize(..span));
        x.extend((0..span).map(|at| scale * f32::from(if at == peak { -127 } else { rng.i8(-127..) })));
    }
    x.truncate(len);
    x
}

fn check(cpu: &mut Cpu, kind: TensorType, bytes: &[u8], columns: usize, x: &[f32], tolerance: f64) {
    let weights = unpack(kind, bytes);
    let matrix = Matrix::new(kind, weights.len() / columns, columns, bytes).unwrap();
    let expected: Vec<f64> = x.chunks(columns).flat_map(|x| weights.chunks(columns).map(|row| dot(row, x))).collect();
    let size = |values: &[f32]| f64::from(values.iter().fold(0.0, |size, value| value.abs().max(size)));
    let tolerance = tolerance * size(&weights) * size(x) * (columns as f64).sqrt();
    let context = (cpu.isa(), kind, matrix.rows(), columns, x.len() / columns);
    assert_close(&multiply(cpu, matrix, x), &expected, tolerance, context);
}

#[test]
fn the_fastest_instruction_set_is_detected_and_passes_its_self_check() {
    let names: Vec<&str> = cpus(1).iter().map(Cpu::isa).collect();
    let expected: &[&str] = match std::env::consts::ARCH {
        "x86_64" if cfg!(feature = "emulated-isa") => &["avx-vnni", "avx512-vnni", "avx512-vbmi"],
        "x86_64" => &["avx2"],
        "aarch64" if cfg!(target_os = "linux") => &["neon", "neon-i8mm"],
        "aarch64" => &["neon"],
        _ => &["simd128"],
    };
    assert!(expected.iter().all(|name| names.contains(name)), "these tests would cover only {names:?}");
    assert_eq!(Cpu::new(packwise_kernels::ThreadPool::new(1).unwrap()).unwrap().isa(), names[names.len() - 1]);
}

#[test]
fn every_format_matches_its_reference_at_ragged_sizes() {
    let mut rng = Rng::with_seed(1);
    for cpu in &mut cpus(2) {
        for kind in kinds() {
            for tokens in [1, 2, 3, 5, 6, 19] {
                let (rows, columns) =
                    (rng.usize(1..40), kind.block_values() * rng.usize(1..=800 / kind.block_values()));
                let (bytes, x) =
                    (blocks(&mut rng, kind, rows * columns, None), representable(&mut rng, kind, tokens * columns));
                check(cpu, kind, &bytes, columns, &x, 2e-6);
            }
        }
    }
}

#[test]
fn extreme_codes_and_inputs_do_not_overflow() {
    let mut rng = Rng::with_seed(2);
    for cpu in &mut cpus(1) {
        for kind in kinds() {
            for fill in [0x00, 0x77, 0x7F, 0x80, 0x88, 0xFF] {
                let bytes = blocks(&mut rng, kind, 512, Some(fill));
                for tokens in [1, 2, 7] {
                    let x: Vec<f32> =
                        (0..tokens * 256).map(|at| if (at / 256 + tokens) % 2 == 0 { 127.0 } else { -127.0 }).collect();
                    check(cpu, kind, &bytes, 256, &x, 2e-4);
                }
            }
        }
    }
}

#[test]
fn every_mxfp4_exponent_gives_its_scale() {
    for cpu in &mut cpus(1) {
        let bytes: Vec<u8> = (0..=255).flat_map(|exponent| [&[exponent, 1][..], &[0; 15]].concat()).collect();
        let x: Vec<f32> = (0..32).map(|at| [1.0, 127.0].get(at).copied().unwrap_or(0.0)).collect();
        let scales: Vec<f32> = (0..=255).map(|exponent| 2f64.powi(exponent - 128) as f32).collect();
        assert_eq!(multiply(cpu, Matrix::new(TensorType::MXFP4, 256, 32, &bytes).unwrap(), &x), scales);
    }
}

#[test]
fn every_f8_code_gives_its_value_in_every_place_and_kernel() {
    let value = |code: u8| {
        let (exponent, mantissa) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
        let size = if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2f32.powi(exponent - 7) };
        (code & 0x7F != 0x7F).then_some(if code < 0x80 { size } else { -size })
    };
    let numbers = |values: &[f32]| values.iter().map(|&x| (!x.is_nan()).then_some(x)).collect::<Vec<_>>();
    let codes: Vec<u8> = (0..=255).collect();
    let expected: Vec<_> = codes.iter().map(|&code| value(code)).collect();
    assert_eq!(numbers(&unpack(TensorType::F8_E4M3, &codes)), expected);
    for cpu in &mut cpus(1) {
        for (column, tokens) in (0..4).flat_map(|column| [(column, 1), (column, 17)]) {
            let row = |code: u8| (0..5).map(move |at| if at == column { code } else { 0 });
            let bytes: Vec<u8> = codes.iter().copied().flat_map(row).collect();
            let out = multiply(cpu, Matrix::new(TensorType::F8_E4M3, 256, 5, &bytes).unwrap(), &vec![1.0; 5 * tokens]);
            assert_eq!(numbers(&out), expected.repeat(tokens), "{} with {tokens} tokens", cpu.isa());
        }
    }
}

#[test]
fn ordinary_inputs_are_rounded_to_eight_bits_and_exact_mode_keeps_their_precision() {
    let mut rng = Rng::with_seed(3);
    for cpu in &mut cpus(2) {
        for kind in kinds() {
            let (bytes, x) = (blocks(&mut rng, kind, 5 * 512, None), noise(&mut rng, 4 * 512));
            for (exact, tolerance) in [(false, 8e-3), (true, 2e-6)] {
                cpu.set_exact(exact);
                check(cpu, kind, &bytes, 512, &x, tolerance);
            }
        }
    }
}

#[test]
fn a_row_does_not_depend_on_its_batch_or_the_threads() {
    let mut rng = Rng::with_seed(4);
    for (alone, together) in cpus(1).iter_mut().zip(&mut cpus(3)) {
        for kind in kinds() {
            let (rows, columns, tokens) = match kind {
                TensorType::Q4_K => (300, 256, 263),
                TensorType::Q6_K => (21, 1024, 16),
                _ => (21, 512, 9),
            };
            let (bytes, x) = (blocks(&mut rng, kind, rows * columns, None), noise(&mut rng, tokens * columns));
            let matrix = Matrix::new(kind, rows, columns, &bytes).unwrap();
            let whole = bits(&multiply(together, matrix, &x));
            for batch in [1, 2, 7] {
                let parts: Vec<f32> = x.chunks(batch * columns).flat_map(|x| multiply(alone, matrix, x)).collect();
                assert!(bits(&parts) == whole, "{} {kind} in batches of {batch}", alone.isa());
            }
        }
    }
}

#[test]
#[cfg(not(any(target_family = "wasm", target_arch = "aarch64", feature = "emulated-isa")))] // Too slow in emulation.
fn trials_on_a_sample_of_the_rows_change_no_result() {
    let (mut rng, rows, columns) = (Rng::with_seed(7), 2100, 1024);
    let mut cpu = Cpu::new(packwise_kernels::ThreadPool::new(2).unwrap()).unwrap();
    for kind in [TensorType::Q6_K, TensorType::F16] {
        let (bytes, x) = (blocks(&mut rng, kind, rows * columns, None), noise(&mut rng, 300 * columns));
        let matrix = Matrix::new(kind, rows, columns, &bytes).unwrap();
        let expected: Vec<f32> = x.chunks(columns).flat_map(|x| multiply(&mut cpu, matrix, x)).collect();
        for _ in 0..12 {
            assert!(bits(&multiply(&mut cpu, matrix, &x)) == bits(&expected), "{kind}");
        }
    }
}

#[test]
fn sums_on_either_side_of_sixteen_bits_are_right() {
    let mut rng = Rng::with_seed(8);
    for cpu in &mut cpus(1) {
        for kind in kinds().filter(|kind| kind.block_values() == 256) {
            // With extreme codes, a group's sum grows with its inputs until it no longer fits.
            for (fill, tokens) in [(0x00, 2), (0xFF, 2), (0x00, 18), (0xFF, 18)] {
                let bytes = blocks(&mut rng, kind, 256, Some(fill));
                for size in [33.0, 34.0, 47.0, 48.0, 63.0, 64.0, 65.0, 68.0, 69.0] {
                    let token = |sign: f32| {
                        (0..256).map(move |at| {
                            if at == 0 {
                                127.0
                            } else if at < 32 {
                                0.0
                            } else {
                                sign * size
                            }
                        })
                    };
                    let x: Vec<f32> = [1.0, -1.0].into_iter().cycle().take(tokens).flat_map(token).collect();
                    check(cpu, kind, &bytes, 256, &x, 2e-4);
                }
            }
        }
    }
}

#[test]
fn an_input_that_is_not_finite_spoils_its_own_row_only() {
    let mut rng = Rng::with_seed(5);
    for cpu in &mut cpus(1) {
        for (kind, bad) in kinds().flat_map(|kind| [(kind, f32::NAN), (kind, f32::INFINITY)]) {
            let (bytes, mut x) = (blocks(&mut rng, kind, 256, None), noise(&mut rng, 3 * 256));
            x[300] = bad;
            x[512..].fill(0.0);
            let out = multiply(cpu, Matrix::new(kind, 1, 256, &bytes).unwrap(), &x);
            assert!(out[0].is_finite() && !out[1].is_finite() && out[2] == 0.0, "{kind}: {out:?}");
        }
    }
}

#[test]
fn wrong_sizes_and_types_are_errors() {
    let message = |kind, rows, columns| Matrix::new(kind, rows, columns, &[0; 144]).err().unwrap().to_string();
    assert!(message(TensorType::Q4_K, 1, 250).contains("blocks of 256"));
    assert!(message(TensorType::Q4_K, 2, 256).contains("144 bytes"));
    assert!(message(TensorType::Q4_K, usize::MAX, 256).contains("144 bytes"));
    assert!(message(TensorType::I32, 1, 36).contains("I32"));
}

#[test]
fn experts_equal_their_matrices_applied_token_by_token() {
    let (mut rng, count, hidden, inner, tokens) = (Rng::with_seed(6), 5, 256, 96, 11);
    let shapes =
        [(TensorType::Q4_K, inner, hidden), (TensorType::Q5_0, inner, hidden), (TensorType::Q8_0, hidden, inner)];
    let bytes = shapes.map(|(kind, rows, columns)| blocks(&mut rng, kind, count * rows * columns, None));
    let biases = shapes.map(|(_, rows, _)| noise(&mut rng, count * rows));
    let [gate, up, down] = [0, 1, 2].map(|i| {
        let (kind, rows, columns) = shapes[i];
        Projection {
            matrix: Matrix::new(kind, count * rows, columns, &bytes[i]).unwrap(),
            first_row: 0,
            bias: Some(&biases[i][..]),
        }
    });
    let x = noise(&mut rng, tokens * hidden);
    let routes: Vec<Route> =
        (0..2 * tokens).map(|_| Route { expert: rng.usize(1..count), weight: rng.f32() }).collect();
    for cpu in &mut cpus(2) {
        let (mut out, mut expected) = (vec![f32::NAN; x.len()], vec![0.0; x.len()]);
        cpu.experts(&Experts { count, gate, up, down, activation: Activation::Silu }, &x, &routes, &mut out);
        for (index, route) in routes.iter().enumerate() {
            let apply = |cpu: &mut Cpu, part: Projection, x: &[f32]| {
                let height = part.matrix.rows() / count;
                let rows = route.expert * height..(route.expert + 1) * height;
                let mut out = multiply(cpu, part.matrix.slice(rows.clone()), x);
                cpu.add(&mut out, &part.bias.unwrap()[rows]);
                out
            };
            let x = &x[index / 2 * hidden..][..hidden];
            let (mut gated, ups) = (apply(cpu, gate, x), apply(cpu, up, x));
            cpu.gate(Activation::Silu, &mut gated, &ups);
            for (sum, value) in expected[index / 2 * hidden..].iter_mut().zip(apply(cpu, down, &gated)) {
                *sum += route.weight * value;
            }
        }
        assert_eq!(out, expected);
    }
}

#[test]
fn each_head_is_multiplied_by_its_own_matrix_or_by_its_transpose() {
    let mut rng = Rng::with_seed(9);
    for (kind, rows, columns, tokens) in [(TensorType::Q8_0, 21, 64, 1), (TensorType::F16, 6, 45, 11)] {
        let bytes = blocks(&mut rng, kind, 3 * rows * columns, None);
        let (stack, values) = (Matrix::new(kind, 3 * rows, columns, &bytes).unwrap(), unpack(kind, &bytes));
        let matrices = [0, 1, 2].map(|head| stack.slice(head * rows..(head + 1) * rows));
        let (x, y) = (noise(&mut rng, tokens * 3 * columns), noise(&mut rng, tokens * 3 * rows));
        let column = |head: usize, at: usize| {
            values[head * rows * columns + at..].iter().step_by(columns).copied().collect::<Vec<_>>()
        };
        let transposed: Vec<f64> = (0..x.len())
            .map(|at| dot(&y[at / columns * rows..][..rows], &column(at / columns % 3, at % columns)))
            .collect();
        for cpu in &mut cpus(2) {
            let apart: Vec<f32> = x
                .chunks(columns)
                .zip(matrices.iter().cycle())
                .flat_map(|(x, &matrix)| multiply(cpu, matrix, x))
                .collect();
            let (mut out, mut back) = (vec![f32::NAN; y.len()], vec![f32::NAN; x.len()]);
            cpu.matmul_heads(&x, &matrices, &mut out);
            assert!(bits(&out) == bits(&apart), "{} {kind}", cpu.isa());
            cpu.matmul_heads_transposed(&y, &matrices, &mut back);
            assert_close(&back, &transposed, 1e-5, (cpu.isa(), kind));
        }
    }
}
