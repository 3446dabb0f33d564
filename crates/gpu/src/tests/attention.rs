use fastrand::Rng;
use packwise_gguf::TensorType::{self, *};

use super::{dot, gpu, noise, open, pack, unpack};
use crate::{
    Activations, Attention, Gpu, Keys, KvShape, PAGE_TOKENS, PageTable, Pages, Rope, SequencePages, Settings, Tuning,
    Variant, Visible,
};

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
    (0..seen[0].1.len()).map(|at| sum(at) / total).collect()
}

#[derive(Clone, Copy)]
struct Case {
    kind: TensorType,
    key_dim: usize,
    value_dim: usize,
    how: Attention<'static>,
    with_sinks: bool,
    sees_ahead: bool,
}

const PLAIN: Attention =
    Attention { scale: 0.7, causal: true, window: None, soft_cap: None, sinks: None, latent: false };
const CASE: Case = Case { kind: F32, key_dim: 32, value_dim: 32, how: PLAIN, with_sinks: false, sees_ahead: false };

/// Fills a long and a short sequence's scattered pages, moves one page, and attends from the last few tokens of each, and
/// then of the short one alone, whose positions are not split. It does so with and without tiles.
fn check(gpu: &mut Gpu, case: Case) {
    let (Case { kind, key_dim, value_dim, how, with_sinks, sees_ahead }, mut rng) = (case, Rng::with_seed(4));
    let (lengths, queried) = ([300, 7], [13, 7]);
    let mut numbers: Vec<usize> = (0..11).collect();
    rng.shuffle(&mut numbers);
    let shape = KvShape { heads: KV_HEADS, key_dim, value_dim, ratio: 1 };
    let (mut pages, mut table) = (Pages::new(kind, shape).unwrap(), PageTable::default());
    let mut lists = [numbers[..10].to_vec(), numbers[10..].to_vec()];
    numbers.iter().for_each(|&page| gpu.prepare_page(&mut pages, page, None));

    let [keys, values] = [key_dim, value_dim].map(|dim| noise(&mut rng, 307 * KV_HEADS * dim));
    let whole = [0, 1].map(|at| SequencePages { positions: 0..lengths[at], passed: 0, pages: &lists[at], sees_ahead });
    gpu.write_page_table(&whole, &mut table);
    let rows = [gpu.rows(&keys, KV_HEADS * key_dim), gpu.rows(&values, KV_HEADS * value_dim)];
    gpu.write_kv(&table, rows.each_ref(), None, &mut pages);
    gpu.prepare_page(&mut pages, 30, Some(lists[0][9]));
    lists[0][9] = 30;

    let first_seen = |position: usize| how.window.map_or(0, |window| (position + 1).saturating_sub(window));
    let last = [0, 1].map(|at| {
        let positions = lengths[at] - queried[at]..lengths[at];
        let passed = first_seen(positions.start) / PAGE_TOKENS;
        SequencePages { positions, passed, pages: &lists[at][passed..], sees_ahead }
    });
    let query_dim = if how.latent { key_dim + value_dim } else { key_dim };
    let (queries, sinks) = (noise(&mut rng, 20 * HEADS * query_dim), noise(&mut rng, HEADS));

    let [keys, values] = [keys, values].map(|floats| unpack(kind, &pack(kind, &floats)));
    let cached = |row: usize| {
        let (key, value) = (&keys[row * key_dim..][..key_dim], &values[row * value_dim..][..value_dim]);
        if how.latent || value_dim == 0 { ([key, value].concat(), key) } else { (key.to_vec(), value) }
    };
    let cached: Vec<_> = (0..307 * KV_HEADS).map(cached).collect();
    let (mut expected, mut heads) = (Vec::new(), queries.chunks(query_dim));
    for (SequencePages { positions, .. }, first_row) in last.iter().zip([0, 300]) {
        for (position, head) in positions.clone().flat_map(|position| (0..HEADS).map(move |head| (position, head))) {
            let reach = if how.causal { 1 } else { how.window.unwrap_or(positions.end) };
            let seen =
                first_seen(position)..if sees_ahead { positions.end } else { positions.end.min(position + reach) };
            let rows = seen.map(|other| &cached[(first_row + other) * KV_HEADS + head / (HEADS / KV_HEADS)]);
            let seen: Vec<_> = rows.map(|(key, value)| (&key[..], *value)).collect();
            expected.extend(reference(how, with_sinks.then(|| sinks[head]), heads.next().unwrap(), &seen));
        }
    }

    // A device's division may be a unit off in the last place, and so now and then round to the next code.
    let tolerance = if kind.block_values() == 1 { 1e-5 } else { 1e-3 };
    let (gpu_sinks, mut output) = (gpu.vector(&sinks), Activations::default());
    for (tuning, first) in [Tuning::default(), Tuning::default().with(Variant::TiledAttention)]
        .into_iter()
        .flat_map(|tuning| [(tuning, 0), (tuning, 1)])
    {
        let skipped = first * queried[0];
        gpu.tune(tuning);
        gpu.write_page_table(&last[first..], &mut table);
        let input = gpu.rows(&queries[skipped * HEADS * query_dim..], HEADS * query_dim);
        let keys = Keys { table: &table, pages: &pages, visible: Visible::Window };
        gpu.attention(Attention { sinks: with_sinks.then_some(&gpu_sinks), ..how }, &[keys], &input, &mut output);
        let context = (kind, key_dim, value_dim, how.window, how.causal, tuning.to_string(), first);
        gpu.assert_close(&output, &expected[expected.len() / 20 * skipped..], tolerance, context);
    }
}

#[test]
fn every_cache_type_gives_what_the_scalar_quantizer_would() {
    for (kind, dim) in [(F32, 16), (F16, 80), (Q8_0, 96), (Q4_0, 32), (F16, 512)] {
        check(&mut gpu(), Case { kind, key_dim: dim, value_dim: dim, ..CASE });
    }
}

#[test]
fn windows_caps_sinks_encoders_and_images() {
    let with = |how| Case { how, ..CASE };
    for case in [
        with(Attention { window: Some(70), ..PLAIN }),
        Case { with_sinks: true, ..with(Attention { window: Some(260), soft_cap: Some(1.5), ..PLAIN }) },
        with(Attention { causal: false, ..PLAIN }),
        with(Attention { causal: false, window: Some(3), ..PLAIN }),
        Case { sees_ahead: true, ..with(Attention { window: Some(3), ..PLAIN }) },
    ] {
        check(&mut gpu(), case);
    }
}

#[test]
fn heads_may_have_any_size_and_keys_may_be_the_values() {
    check(&mut gpu(), Case { key_dim: 96, value_dim: 48, ..CASE });
    check(&mut gpu(), Case { kind: F16, key_dim: 72, value_dim: 9, ..CASE });
    check(&mut gpu(), Case { value_dim: 0, ..CASE });
    check(&mut gpu(), Case { key_dim: 64, value_dim: 12, how: Attention { latent: true, ..PLAIN }, ..CASE });
}

#[test]
fn long_attention_is_cut_into_several_submissions() {
    let mut gpu = open(Settings { submission_cost: Some(200_000), ..Settings::default() });
    check(&mut gpu, CASE);
    assert!(gpu.work().submissions > 50);
}

#[test]
fn rope_on_the_way_to_the_cache_is_rope_before_it() {
    let (mut gpu, mut rng, mut table) = (gpu(), Rng::with_seed(17), PageTable::default());
    gpu.write_page_table(&[SequencePages { positions: 0..5, passed: 0, pages: &[0], sees_ahead: false }], &mut table);
    let [keys, values, queries, angles] =
        [KV_HEADS * 32, KV_HEADS * 32, HEADS * 32, 24].map(|width| (noise(&mut rng, 5 * width), width));
    for adjacent in [false, true] {
        let [apart, fused] = [false, true].map(|is_fused| {
            let [mut keys, values, mut queries, angles] =
                [&keys, &values, &queries, &angles].map(|(x, width)| gpu.rows(x, *width));
            let mut pages = Pages::new(F32, KvShape { heads: KV_HEADS, key_dim: 32, value_dim: 32, ratio: 1 }).unwrap();
            let (rope, mut output) = (Rope { angles: &angles, adjacent }, Activations::default());
            gpu.prepare_page(&mut pages, 0, None);
            if !is_fused {
                gpu.rope(rope, 32, &mut keys);
                gpu.rope(rope, 32, &mut queries);
            }
            gpu.write_kv(&table, [&keys, &values], is_fused.then_some((rope, Some(&mut queries))), &mut pages);
            gpu.attention(
                PLAIN,
                &[Keys { table: &table, pages: &pages, visible: Visible::Window }],
                &queries,
                &mut output,
            );
            output
        });
        let expected: Vec<f64> = gpu.values(&apart).into_iter().map(f64::from).collect();
        gpu.assert_close(&fused, &expected, 1e-5, adjacent);
    }
}

#[test]
fn each_run_gets_the_hadamard_transform() {
    let (mut gpu, mut rng) = (gpu(), Rng::with_seed(11));
    for (dim, length) in [(96, 32), (256, 256)] {
        let x = noise(&mut rng, 4 * dim);
        let mut heads = gpu.rows(&x, 2 * dim);
        gpu.hadamard(length, &mut heads);
        let entry = |i: usize, j: usize| (1.0 - 2.0 * ((i & j).count_ones() % 2) as f32) / (length as f32).sqrt();
        let matrix: Vec<Vec<f32>> = (0..length).map(|i| (0..length).map(|j| entry(i, j)).collect()).collect();
        let expected = x.chunks(length).flat_map(|run| matrix.iter().map(|row| dot(row, run)));
        gpu.assert_close(&heads, &expected.collect::<Vec<_>>(), 1e-5, dim);
    }
}
