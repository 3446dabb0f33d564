//! Error feedback and the codebook quantizers, judged by the dequantized values.

use fastrand::Rng;
use packwise_gguf::TensorType::{self, *};
use packwise_kernels::{Cpu, Feedback, Hessian, quantize_weights};

use crate::support::*;

const ROWS: usize = 5;

/// Rows that are mostly mixtures of four directions, with one column far larger than the rest and one always zero.
fn activations(rng: &mut Rng, rows: usize, columns: usize) -> Vec<f32> {
    let directions = noise(rng, 4 * columns);
    let mut values = Vec::new();
    for _ in 0..rows {
        let (shares, mut row) = (noise(rng, 4), noise(rng, columns));
        for (column, value) in row.iter_mut().enumerate() {
            *value = 0.1 * *value + (0..4).map(|k| shares[k] * directions[k * columns + column]).sum::<f32>();
        }
        (row[columns - 7], row[3]) = (5.0 * row[columns - 7], 0.0);
        values.extend(row);
    }
    values
}

fn feedback(cpu: &mut Cpu, x: &[f32], columns: usize) -> Feedback {
    let mut hessian = Hessian::new(columns);
    hessian.add(cpu, x);
    hessian.factor(cpu).unwrap()
}

fn output_error(kind: TensorType, bytes: &[u8], weights: &[f32], x: &[f32]) -> f64 {
    let columns = weights.len() / ROWS;
    let errors: Vec<f32> = unpack(kind, bytes).iter().zip(weights).map(|(a, b)| a - b).collect();
    let outputs = errors.chunks(columns).flat_map(|row| x.chunks(columns).map(move |x| dot(row, x)));
    outputs.map(|error| error * error).sum()
}

#[test]
fn feedback_lowers_the_output_error_of_every_type_on_other_activations() {
    let (mut rng, mut cpu) = (Rng::with_seed(1), cpus(2).pop().unwrap());
    for (block, columns) in [(32, 288), (256, 512)] {
        let (weights, x) = (noise(&mut rng, ROWS * columns), activations(&mut rng, 340, columns));
        let (calibration, held_out) = x.split_at(300 * columns);
        let feedback = feedback(&mut cpu, calibration, columns);
        for kind in kinds().filter(|&kind| Feedback::supports(kind) && kind.block_values() == block) {
            let mut plain = vec![0xAA; ROWS * kind.row_bytes(columns).unwrap()];
            let mut fed = plain.clone();
            quantize_weights(kind, &weights, Some(&vec![1.0; columns]), &mut plain).unwrap();
            feedback.quantize(&mut cpu, kind, &weights, &mut fed).unwrap();
            let ratio = output_error(kind, &fed, &weights, held_out) / output_error(kind, &plain, &weights, held_out);
            assert!(ratio < 0.5, "{kind} has {ratio} of the error");
        }
    }
}

#[test]
fn feedback_gives_the_same_bytes_everywhere() {
    let mut rng = Rng::with_seed(2);
    let (weights, x) = (noise(&mut rng, ROWS * 64), activations(&mut rng, 30, 64));
    let bytes = |mut cpu: Cpu| {
        let mut bytes = vec![0; ROWS * Q4_1.row_bytes(64).unwrap()];
        feedback(&mut cpu, &x, 64).quantize(&mut cpu, Q4_1, &weights, &mut bytes).unwrap();
        bytes
    };
    let all: Vec<Vec<u8>> = cpus(2).into_iter().filter(|cpu| cpu.isa() != "simd128").map(bytes).collect();
    assert!(all.iter().all(|bytes| *bytes == all[0]));
}

#[test]
fn activations_that_say_nothing_give_no_feedback() {
    let mut cpu = cpus(1).remove(0);
    for rows in [&[][..], &[0.0; 32], &[f32::NAN; 32], &[f32::MAX; 32]] {
        let mut hessian = Hessian::new(32);
        hessian.add(&mut cpu, rows);
        assert!(hessian.factor(&mut cpu).is_none());
    }
}

#[test]
fn codebook_types_hold_blocks_of_any_size_to_their_usual_error() {
    let mut rng = Rng::with_seed(3);
    let values: Vec<f32> = [0.0, 1e-12, 0.02, 6e4]
        .into_iter()
        .flat_map(|size| noise(&mut rng, 256).into_iter().map(move |x| x * size))
        .collect();
    for (kind, limit) in [(IQ2_XXS, 0.15), (IQ2_XS, 0.11), (IQ2_S, 0.08), (IQ3_XXS, 0.05), (IQ3_S, 0.03)] {
        let mut bytes = vec![0xAA; kind.row_bytes(values.len()).unwrap()];
        quantize_weights(kind, &values, None, &mut bytes).unwrap();
        let errors: Vec<f32> = unpack(kind, &bytes).iter().zip(&values).map(|(a, b)| a - b).collect();
        for (errors, values) in errors.chunks(256).zip(values.chunks(256)) {
            assert!(
                dot(errors, errors) <= limit * dot(values, values) + 1e-20,
                "{kind}: {}",
                dot(errors, errors) / dot(values, values)
            );
        }
    }
}
