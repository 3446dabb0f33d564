use fastrand::Rng;
use packwise_gguf::TensorType::{self, *};

use super::variants::tolerance;
use super::{LARGEST_BUFFER, dot, gpu, kinds, noise, pack, unpack};
use crate::{Activations, Buffer, Fusion, Gpu, Projection, Router, Routes, Scoring, Stack, Tuning, Variant};

/// Random bytes, but with finite block scales: `0x20` makes them about 0.01, and `0x00` subnormal.
pub fn random_blocks(rng: &mut Rng, kind: TensorType, values: usize, scale_bits: u8) -> Vec<u8> {
    let scale_offsets: &[usize] = match kind {
        F32 | F16 | BF16 => return pack(kind, &noise(rng, values)),
        // Every code but the two of NaN.
        F8_E4M3 => return (0..values).map(|_| rng.u8(..0x7F) | rng.u8(..2) << 7).collect(),
        MXFP4 | NVFP4 | IQ1_M => &[],
        TQ1_0 => &[52],
        TQ2_0 => &[64],
        Q2_K => &[80, 82],
        Q3_K => &[108],
        Q6_K => &[208],
        Q4_1 | Q5_1 | Q4_K | Q5_K => &[0, 2],
        _ => &[0],
    };
    let mut bytes = vec![0; kind.row_bytes(values).unwrap()];
    rng.fill(&mut bytes);
    for block in bytes.chunks_exact_mut(kind.block_bytes()) {
        scale_offsets.iter().for_each(|at| block[at + 1] = block[at + 1] & 0x83 | scale_bits);
        match kind {
            MXFP4 => block[0] = 90 + scale_bits + block[0] % 4,
            // The top nibble of `d`.
            IQ1_M => block[55] = block[55] & 0x8F | scale_bits,
            _ => {}
        }
    }
    bytes
}

/// An odd number of blocks, so that rows start at every alignment, and more runs than a group has lanes.
fn columns(kind: TensorType) -> usize {
    let unit = kind.block_values().max(16);
    (1100_usize.div_ceil(unit) | 1) * unit
}

#[test]
fn every_type_of_the_cpu_has_kernels() {
    assert!(kinds().eq(TensorType::ALL.iter().copied().filter(|&kind| packwise_kernels::supports(kind))));
}

#[test]
fn every_format_unpacks_to_the_scalar_reference_exactly() {
    let (mut gpu, mut rng) = (gpu(), Rng::with_seed(1));
    for (kind, scale_bits) in kinds().flat_map(|kind| [(kind, 0x20), (kind, 0)]) {
        let (columns, picked) = (columns(kind), [6, 0, 3, 3, 1, 2]);
        let blocks = random_blocks(&mut rng, kind, 7 * columns, scale_bits);
        let table = gpu.matrix(kind, columns, &blocks);
        let (mut indices, mut output, all) = (Buffer::default(), Activations::default(), unpack(kind, &blocks));
        gpu.write(&mut indices, &picked);
        gpu.get_rows(&table, &indices, picked.len(), &mut output);
        let expected = picked.iter().flat_map(|&row| &all[row as usize * columns..][..columns]);
        assert!(gpu.values(&output).iter().eq(expected), "{kind} with the scale bits {scale_bits}");
    }
}

/// Checks `outputs` rows from the third on, with a bias. The product is then added to itself.
pub fn check_products(gpu: &mut Gpu, kind: TensorType, columns: usize, outputs: usize, batches: &[usize]) {
    let mut rng = Rng::with_seed(2);
    let (blocks, bias) = (random_blocks(&mut rng, kind, (outputs + 3) * columns, 0x20), noise(&mut rng, outputs + 3));
    let (matrix, weights) = (gpu.matrix(kind, columns, &blocks), unpack(kind, &blocks));
    let gpu_bias = gpu.vector(&bias);
    for &tokens in batches {
        let x = noise(&mut rng, tokens * columns);
        let (input, mut output) = (gpu.rows(&x, columns), Activations::default());
        let projection = Projection { matrix: &matrix, bias: Some(&gpu_bias), first_row: 2, outputs };
        gpu.project(projection, &input, Stack::Single, &mut output);
        gpu.project_fused(
            &[projection],
            &input,
            Stack::Single,
            Fusion { adds: true, ..Fusion::default() },
            &mut [&mut output],
        );
        let rows = weights.chunks(columns).zip(&bias).skip(2).take(outputs);
        let expected = x.chunks(columns).flat_map(|x| rows.clone().map(|(row, &bias)| dot(row, x) + f64::from(bias)));
        let (twice, tuning): (Vec<f64>, _) = (expected.map(|value| 2.0 * value).collect(), gpu.tuning());
        gpu.assert_close(&output, &twice, tolerance(tuning), (kind, tokens, tuning.to_string()));
    }
}

#[test]
fn every_format_multiplies_one_token_and_many() {
    kinds().for_each(|kind| check_products(&mut gpu(), kind, columns(kind), 70, &[1, 37]));
}

#[test]
fn every_quantized_format_takes_integer_dot_products() {
    let mut gpu = gpu();
    gpu.tune(Tuning::default().with(Variant::Int8));
    for kind in kinds().filter(|kind| kind.block_values() > 1) {
        check_products(&mut gpu, kind, columns(kind), 70, &[2]);
    }
}

#[test]
fn each_head_is_multiplied_by_its_own_matrix_or_by_its_transpose() {
    let (mut gpu, mut rng, (heads, rows, columns)) = (gpu(), Rng::with_seed(16), (3, 20, 64));
    let blocks = random_blocks(&mut rng, Q8_0, heads * (rows + 2) * columns, 0x20);
    let (matrix, weights) = (gpu.matrix(Q8_0, columns, &blocks), unpack(Q8_0, &blocks));
    let projection = Projection { matrix: &matrix, bias: None, first_row: 2, outputs: rows };
    let row = |vector: usize, index: usize| &weights[(vector % heads * (rows + 2) + 2 + index) * columns..][..columns];
    for tokens in [1, 35] {
        let (x, mut output) = (noise(&mut rng, tokens * heads * columns), Activations::default());
        let input = gpu.rows(&x, heads * columns);
        gpu.project(projection, &input, Stack::Heads(heads), &mut output);
        let expected =
            x.chunks(columns).enumerate().flat_map(|(at, x)| (0..rows).map(move |index| dot(row(at, index), x)));
        gpu.assert_close(&output, &expected.collect::<Vec<_>>(), 1e-5, tokens);

        let x = &x[..tokens * heads * rows];
        let input = gpu.rows(x, heads * rows);
        gpu.project_transposed(projection, &input, heads, &mut output);
        let column = |at: usize, index: usize| (0..rows).map(|other| row(at, other)[index]).collect::<Vec<_>>();
        let expected =
            x.chunks(rows).enumerate().flat_map(|(at, x)| (0..columns).map(move |index| dot(&column(at, index), x)));
        gpu.assert_close(&output, &expected.collect::<Vec<_>>(), 1e-5, tokens);
    }
}

#[test]
fn rows_of_floats_may_have_any_length() {
    let (mut gpu, values) = (gpu(), noise(&mut Rng::with_seed(18), 3 * 21));
    check_products(&mut gpu, F16, 21, 70, &[1, 37]);
    let (table, mut indices, mut output) =
        (gpu.matrix(F32, 21, &pack(F32, &values)), Buffer::default(), Activations::default());
    gpu.write(&mut indices, &[2, 0]);
    gpu.get_rows(&table, &indices, 2, &mut output);
    assert_eq!(gpu.values(&output), [&values[42..], &values[..21]].concat());
}

#[test]
fn a_matrix_larger_than_a_buffer_is_split() {
    let (mut gpu, columns) = (gpu(), 4112);
    let rows = LARGEST_BUFFER / (4 * columns) + 90;
    check_products(&mut gpu, F32, columns, rows, &[1, 9]);

    let values: Vec<f32> = (0..rows * columns).map(|at| (at / columns) as f32).collect();
    let table = gpu.matrix(F32, columns, &pack(F32, &values));
    let (mut indices, mut output) = (Buffer::default(), Activations::default());
    let picked = [rows - 1, 0, rows - 90, rows - 91].map(|row| row as u32);
    gpu.write(&mut indices, &picked);
    gpu.get_rows(&table, &indices, picked.len(), &mut output);
    assert!(gpu.values(&output).chunks(columns).zip(picked).all(|(row, index)| row == vec![index as f32; columns]));
}

const SOFTMAX: Router = Router {
    used: 2,
    scoring: Scoring::Logits,
    by_token: None,
    bias: None,
    groups: None,
    renormalize: true,
    scale: 1.0,
    scales: None,
};

/// Each route's expert and weight.
fn reference_routes(scores: &[f32], router: Router, scales: &[f32]) -> Vec<(usize, f64)> {
    let mut order: Vec<usize> = (0..scores.len()).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let weight = |expert: &usize| f64::from(scores[*expert]).exp();
    let total: f64 = order[..if router.renormalize { router.used } else { scores.len() }].iter().map(weight).sum();
    order[..router.used].iter().map(|expert| (*expert, weight(expert) / total * f64::from(scales[*expert]))).collect()
}

#[test]
fn experts_are_routed_multiplied_and_combined() {
    let (mut gpu, mut rng, used) = (gpu(), Rng::with_seed(3), 3);
    // The last stack needs two buffers. The number of tokens decides between GEMV and GEMM.
    for (kind, experts, size, tokens, renormalize) in
        [(Q4_K, 70, 256, 2, true), (Q4_K, 5, 256, 75, false), (F32, 4, 912, 1, false), (F32, 4, 912, 7, true)]
    {
        let stride = size + 1;
        let (blocks, bias) =
            (random_blocks(&mut rng, kind, experts * stride * size, 0x10), noise(&mut rng, experts * stride));
        // Rounding makes ties.
        let scores: Vec<f32> = noise(&mut rng, tokens * experts).iter().map(|x| (4.0 * x).round() + 0.5).collect();
        let (x, scales, weights) = (noise(&mut rng, tokens * size), noise(&mut rng, experts), unpack(kind, &blocks));
        let (matrix, gpu_bias, gpu_scales) = (gpu.matrix(kind, size, &blocks), gpu.vector(&bias), gpu.vector(&scales));
        let (input, gpu_scores) = (gpu.rows(&x, size), gpu.rows(&scores, experts));

        let router = Router { used, renormalize, scales: Some(&gpu_scales), ..SOFTMAX };
        let projection = Projection { matrix: &matrix, bias: Some(&gpu_bias), first_row: 1, outputs: size };
        let (mut routes, [mut once, mut twice, mut output]) = (Routes::default(), <[Activations; 3]>::default());
        gpu.route(router, &gpu_scores, &mut routes);
        gpu.project(projection, &input, Stack::Experts(&routes), &mut once);
        gpu.project(projection, &once, Stack::Experts(&routes), &mut twice);
        gpu.combine_experts(&routes, &twice, &mut output);

        let apply = |expert: usize, x: &[f32]| -> Vec<f32> {
            let rows = expert * stride + 1..(expert + 1) * stride;
            rows.map(|row| dot(&weights[row * size..][..size], x) as f32 + bias[row]).collect()
        };
        let (mut chosen, mut expected) = (Vec::new(), vec![0.0; tokens * size]);
        for ((x, scores), sums) in x.chunks(size).zip(scores.chunks(experts)).zip(expected.chunks_mut(size)) {
            for (expert, weight) in reference_routes(scores, router, &scales) {
                chosen.push(expert as u32);
                sums.iter_mut()
                    .zip(apply(expert, &apply(expert, x)))
                    .for_each(|(sum, y)| *sum += weight * f64::from(y));
            }
        }
        assert_eq!(gpu.read_routes(&routes).unwrap(), chosen);
        gpu.assert_close(&output, &expected, 2e-5, (kind, tokens));
    }
}

#[test]
fn scores_that_are_not_numbers_still_give_real_experts() {
    let (mut gpu, mut routes) = (gpu(), Routes::default());
    let scores = gpu.rows(&[f32::NAN; 4], 4);
    gpu.route(SOFTMAX, &scores, &mut routes);
    assert_eq!(gpu.read_routes(&routes).unwrap(), [0, 1]);
}
