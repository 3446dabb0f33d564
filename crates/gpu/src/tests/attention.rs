use fastrand::Rng;
use packwise_gguf::TensorType::{self, *};

use super::{dot, gpu, noise, pack, unpack};
use crate::{Activations, Attention, PAGE_TOKENS, PageTable, Pages, SequencePages};

const HEADS: usize = 6;
const KV_HEADS: usize = 2;

/// One head of one token, over `[position][kv_head][dim]` keys and values.
fn reference(how: Attention, sink: Option<f32>, query: &[f32], seen: &[(&[f32], &[f32])]) -> Vec<f64> {
    let weight = |key: &[f32]| {
        let score = dot(query, key) * f64::from(how.scale);
        how.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()).exp()
    };
    let weights: Vec<f64> = seen.iter().map(|(key, _)| weight(key)).collect();
    let total = weights.iter().sum::<f64>() + sink.map_or(0.0, |sink| f64::from(sink).exp());
    let sum = |at: usize| seen.iter().zip(&weights).map(|((_, value), w)| w * f64::from(value[at])).sum::<f64>();
    (0..query.len()).map(|at| sum(at) / total).collect()
}

/// Fills a long and a short sequence's scattered pages, moves one page, and attends from the last few tokens of each.
fn check(kind: TensorType, dim: usize, how: Attention, with_sinks: bool) {
    let (mut gpu, mut rng, width) = (gpu(), Rng::with_seed(4), KV_HEADS * dim);
    let (lengths, queried) = ([300, 7], [2, 7]);
    let mut numbers: Vec<usize> = (0..11).collect();
    rng.shuffle(&mut numbers);
    let (mut pages, mut table) = (Pages::new(kind, KV_HEADS, dim).unwrap(), PageTable::default());
    let mut lists = [numbers[..10].to_vec(), numbers[10..].to_vec()];
    numbers.iter().for_each(|&page| gpu.prepare_page(&mut pages, page, None));

    let [keys, values] = [(); 2].map(|()| noise(&mut rng, 307 * width));
    let whole = [0, 1].map(|at| SequencePages { positions: 0..lengths[at], passed: 0, pages: &lists[at] });
    gpu.write_page_table(&whole, &mut table);
    let (gpu_keys, gpu_values) = (gpu.rows(&keys, width), gpu.rows(&values, width));
    gpu.write_kv(&table, &gpu_keys, &gpu_values, &mut pages);
    gpu.prepare_page(&mut pages, 30, Some(lists[0][9]));
    lists[0][9] = 30;

    let first_seen = |position: usize| how.window.map_or(0, |window| (position + 1).saturating_sub(window));
    let last = [0, 1].map(|at| {
        let positions = lengths[at] - queried[at]..lengths[at];
        let passed = first_seen(positions.start) / PAGE_TOKENS;
        SequencePages { positions, passed, pages: &lists[at][passed..] }
    });
    gpu.write_page_table(&last, &mut table);
    let (queries, sinks) = (noise(&mut rng, 9 * HEADS * dim), noise(&mut rng, HEADS));
    let (input, gpu_sinks, mut output) = (gpu.rows(&queries, HEADS * dim), gpu.vector(&sinks), Activations::default());
    gpu.attention(Attention { sinks: with_sinks.then_some(&gpu_sinks), ..how }, &table, &pages, &input, &mut output);

    let [keys, values] = [keys, values].map(|floats| unpack(kind, &pack(kind, &floats)));
    let (mut expected, mut queries) = (Vec::new(), queries.chunks(dim));
    for (SequencePages { positions, .. }, first_row) in last.iter().zip([0, 300]) {
        for (position, head) in positions.clone().flat_map(|position| (0..HEADS).map(move |head| (position, head))) {
            let reach = if how.causal { 1 } else { how.window.unwrap_or(positions.end) };
            let seen = first_seen(position)..positions.end.min(position + reach);
            let starts = seen.map(|other| (first_row + other) * width + head / (HEADS / KV_HEADS) * dim);
            let seen: Vec<_> = starts.map(|start| (&keys[start..][..dim], &values[start..][..dim])).collect();
            expected.extend(reference(how, with_sinks.then(|| sinks[head]), queries.next().unwrap(), &seen));
        }
    }
    // A device's division may be a unit off in the last place, and so now and then round to the next code.
    let tolerance = if kind.block_values() == 1 { 1e-5 } else { 1e-3 };
    gpu.assert_close(&output, &expected, tolerance, (kind, dim, how.window, how.causal));
}

const PLAIN: Attention = Attention { scale: 0.7, causal: true, window: None, soft_cap: None, sinks: None };

#[test]
fn every_cache_type_gives_what_the_scalar_quantizer_would() {
    for (kind, dim) in [(F32, 16), (F16, 80), (Q8_0, 96), (Q4_0, 32), (F16, 512)] {
        check(kind, dim, PLAIN, false);
    }
}

#[test]
fn windows_caps_sinks_and_encoders() {
    check(F32, 32, Attention { window: Some(70), ..PLAIN }, false);
    check(F32, 32, Attention { window: Some(260), soft_cap: Some(1.5), ..PLAIN }, true);
    check(F32, 32, Attention { causal: false, ..PLAIN }, false);
    check(F32, 32, Attention { causal: false, window: Some(3), ..PLAIN }, false);
}

#[test]
fn heads_bound_for_a_quantized_cache_get_the_hadamard_transform() {
    let (mut gpu, mut rng) = (gpu(), Rng::with_seed(11));
    for (dim, length) in [(96, 32), (256, 256)] {
        let x = noise(&mut rng, 4 * dim);
        let mut heads = gpu.rows(&x, 2 * dim);
        gpu.hadamard(&Pages::new(Q4_0, 2, dim).unwrap(), &mut heads);
        let entry = |i: usize, j: usize| (1.0 - 2.0 * ((i & j).count_ones() % 2) as f32) / (length as f32).sqrt();
        let matrix: Vec<Vec<f32>> = (0..length).map(|i| (0..length).map(|j| entry(i, j)).collect()).collect();
        let expected = x.chunks(length).flat_map(|run| matrix.iter().map(|row| dot(row, run)));
        gpu.assert_close(&heads, &expected.collect::<Vec<_>>(), 1e-5, dim);
    }
}
