//! Each variant of the products, and each fusion, against plain arithmetic.

use fastrand::Rng;
use packwise_gguf::TensorType::{self, *};

use super::matmul::{check_products, random_blocks};
use super::{dot, gpu, noise, open, sigmoid, unpack};
use crate::{Activations, Function, Fusion, Gpu, Projection, Settings, Stack, Tuning, Variant};

const COLUMNS: usize = 768;

/// Each variant by itself, and then as many as go together. lavapipe must have all that need no unified memory.
fn tunings(gpu: &Gpu, is_for_prefill: bool) -> Vec<Tuning> {
    let variants = Variant::ALL.into_iter().filter(|variant| variant.is_for_prefill() == is_for_prefill);
    let variants = variants.filter(|variant| ![Variant::Mapped, Variant::TiledAttention].contains(variant));
    let variants: Vec<Variant> =
        variants.filter(|&variant| gpu.adapter().is_software || gpu.can_run(variant)).collect();
    let all = variants.iter().fold(Tuning::default(), |tuning, &variant| tuning.with(variant));
    variants.iter().map(|&variant| Tuning::default().with(variant)).chain([all]).collect()
}

/// Of the largest output. Eight-bit activations are within 0.4% of their run's largest, and halves within 0.05%.
pub fn tolerance(tuning: Tuning) -> f64 {
    match tuning.exact() == tuning {
        true => 1e-5,
        false if tuning.has(Variant::Int8) => 8e-3,
        false => 1e-3,
    }
}

/// Multiplies one input by a matrix of each of these types, in one dispatch.
fn check_fusion(gpu: &mut Gpu, kinds: &[TensorType], tokens: usize, normed: bool, gated: bool) {
    let mut rng = Rng::with_seed(12);
    let widths: Vec<usize> = (0..kinds.len()).map(|index| if gated { 13 } else { 21 - 5 * index }).collect();
    let (x, norm_weight) = (noise(&mut rng, tokens * COLUMNS), noise(&mut rng, COLUMNS));
    let normalized = x.chunks(COLUMNS).flat_map(|row| {
        let factor = (dot(row, row) / COLUMNS as f64 + 0.01).sqrt().recip() as f32;
        row.iter().zip(&norm_weight).map(move |(x, weight)| if normed { x * factor * weight } else { *x })
    });
    let normalized: Vec<f32> = normalized.collect();

    let (mut matrices, mut expected) = (Vec::new(), Vec::<Vec<f64>>::new());
    for (&kind, &width) in kinds.iter().zip(&widths) {
        let (blocks, bias) = (random_blocks(&mut rng, kind, (width + 1) * COLUMNS, 0x10), noise(&mut rng, width + 1));
        matrices.push((gpu.matrix(kind, COLUMNS, &blocks), gpu.vector(&bias)));
        let weights = unpack(kind, &blocks);
        let rows = weights.chunks(COLUMNS).zip(&bias).skip(1);
        let products =
            normalized.chunks(COLUMNS).flat_map(|x| rows.clone().map(|(row, &bias)| dot(row, x) + f64::from(bias)));
        expected.push(products.collect());
    }
    if gated {
        expected = vec![expected[0].iter().zip(&expected[1]).map(|(&gate, up)| gate * sigmoid(gate) * up).collect()];
    }

    let projections = matrices.iter().zip(&widths);
    let projections: Vec<_> = projections
        .map(|((matrix, bias), &outputs)| Projection { matrix, bias: Some(bias), first_row: 1, outputs })
        .collect();
    let (input, norm_weight) = (gpu.rows(&x, COLUMNS), gpu.vector(&norm_weight));
    let fusion =
        Fusion { norm: normed.then_some((&norm_weight, 0.01)), gate: gated.then_some(Function::Silu), adds: false };
    let (mut outputs, before): (Vec<Activations>, _) =
        (expected.iter().map(|_| Default::default()).collect(), gpu.work());
    gpu.project_fused(&projections, &input, Stack::Single, fusion, &mut outputs.iter_mut().collect::<Vec<_>>());
    assert_eq!(gpu.work().dispatches - before.dispatches, 1);
    let (tuning, factors) = (gpu.tuning(), if gated { 2.0 } else { 1.0 });
    for (output, expected) in outputs.iter().zip(&expected) {
        gpu.assert_close(output, expected, factors * tolerance(tuning), (kinds, tokens, tuning.to_string()));
    }
}

#[test]
fn a_gemv_takes_a_norm_and_several_matrices_or_a_gate() {
    let mut gpu = gpu();
    check_fusion(&mut gpu, &[Q4_K, IQ2_S, Q6_K, F16], 1, true, false);
    check_fusion(&mut gpu, &[Q8_0, Q4_K], 2, false, false);
    check_fusion(&mut gpu, &[Q4_K, Q8_0], 7, true, true);
}

#[test]
fn every_variant_of_the_gemv_is_right() {
    let mut gpu = gpu();
    let tunings = tunings(&gpu, false);
    for &tuning in &tunings {
        gpu.tune(tuning);
        check_fusion(&mut gpu, &[Q4_K, F16], 1, true, false);
    }
    check_fusion(&mut gpu, &[Q4_K, Q4_K], 3, true, true);
}

#[test]
fn every_variant_of_the_gemm_is_right() {
    let mut gpu = gpu();
    for tuning in tunings(&gpu, true) {
        gpu.tune(tuning);
        // An odd number of runs, and tiles that are not full.
        check_products(&mut gpu, F16, 7 * 16, 70, &[75]);
    }
    check_products(&mut gpu, Q4_K, 512, 70, &[37]);
}

/// Gemma's activations pass 65,504.
#[test]
fn half_precision_tiles_take_activations_of_any_size() {
    let (mut gpu, mut rng) = (gpu(), Rng::with_seed(13));
    let blocks = random_blocks(&mut rng, F16, 16 * 112, 0);
    let (matrix, weights) = (gpu.matrix(F16, 112, &blocks), unpack(F16, &blocks));
    for tuning in tunings(&gpu, true) {
        gpu.tune(tuning);
        for size in [1e-9, 1e9] {
            let x: Vec<f32> = noise(&mut rng, 9 * 112).iter().map(|value| size * value).collect();
            let (input, mut output) = (gpu.rows(&x, 112), Activations::default());
            gpu.project(
                Projection { matrix: &matrix, bias: None, first_row: 0, outputs: 16 },
                &input,
                Stack::Single,
                &mut output,
            );
            let expected: Vec<f64> = x.chunks(112).flat_map(|x| weights.chunks(112).map(|row| dot(row, x))).collect();
            gpu.assert_close(&output, &expected, tolerance(tuning), (size, tuning.to_string()));
        }
    }
}

#[test]
fn eight_bit_activations_keep_zeros_and_nans() {
    let (mut gpu, mut rng) = (gpu(), Rng::with_seed(14));
    gpu.tune(Tuning::default().with(Variant::Int8));
    let matrix = gpu.matrix(Q8_0, 32, &random_blocks(&mut rng, Q8_0, 32, 0x20));
    let mut x = [0.0; 64];
    x[40] = f32::NAN;
    let (input, mut output) = (gpu.rows(&x, 32), Activations::default());
    gpu.project(
        Projection { matrix: &matrix, bias: None, first_row: 0, outputs: 1 },
        &input,
        Stack::Single,
        &mut output,
    );
    assert!(matches!(gpu.values(&output)[..], [0.0, other] if other.is_nan()));
}

#[test]
fn weights_are_read_once_for_up_to_eight_tokens() {
    let mut gpu = gpu();
    for tokens in 1..=8 {
        let before = gpu.work().weight_bytes;
        check_products(&mut gpu, Q4_K, 512, 70, &[tokens]);
        // The check multiplies twice.
        assert_eq!(gpu.work().weight_bytes - before, 2 * 70 * Q4_K.row_bytes(512).unwrap());
    }
}

#[test]
fn long_work_is_cut_into_several_submissions() {
    let mut gpu = open(Settings { submission_cost: Some(100_000), ..Settings::default() });
    for (tokens, least) in [(1, 16), (37, 8)] {
        let before = gpu.work().submissions;
        check_products(&mut gpu, Q4_K, 512, 200, &[tokens]);
        assert!(gpu.work().submissions - before >= least, "{tokens} tokens");
    }
}

#[test]
fn a_tuning_is_written_and_read_as_text() {
    let tuning: Tuning = "lanes32, INT8,lanes128,cooperative".parse().unwrap();
    assert_eq!([tuning, tuning.exact()].map(|tuning| tuning.to_string()), ["int8,lanes128,cooperative", "lanes128"]);
    assert_eq!("basic".parse::<Tuning>().unwrap().to_string(), "basic");
    assert!("fast".parse::<Tuning>().unwrap_err().to_string().contains("tile64"));
}
