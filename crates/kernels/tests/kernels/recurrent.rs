use fastrand::Rng;
use packwise_kernels::{DeltaNet, StateSpace};

use crate::support::*;

const TOKENS: usize = 7;

fn delta_reference(shape: &DeltaNet, qkv: &[f32], log_decay: &[f32], beta: &[f32]) -> Vec<f64> {
    let &DeltaNet { key_heads, value_heads, key_dim, value_dim, tiled } = shape;
    let unit =
        |head: &[f32]| -> Vec<f64> { head.iter().map(|&x| f64::from(x) / (dot(head, head) + 1e-6).sqrt()).collect() };
    let (mut columns, mut out) = (vec![vec![0.0; key_dim]; value_heads * value_dim], Vec::new());
    for (token, row) in qkv.chunks(qkv.len() / TOKENS).enumerate() {
        for (index, column) in columns.iter_mut().enumerate() {
            let (head, at) = (index / value_dim, token * value_heads + index / value_dim);
            let key_head = if tiled { head % key_heads } else { head * key_heads / value_heads };
            let [query, key] = [key_head, key_heads + key_head].map(|head| unit(&row[head * key_dim..][..key_dim]));
            let read = |column: &[f64], by: &[f64]| column.iter().zip(by).map(|(a, b)| a * b).sum::<f64>();
            column.iter_mut().for_each(|value| *value *= f64::from(log_decay[at]).exp());
            let change = f64::from(beta[at]) * (f64::from(row[2 * key_heads * key_dim + index]) - read(column, &key));
            column.iter_mut().zip(&key).for_each(|(value, key)| *value += key * change);
            out.push(read(column, &query) / (key_dim as f64).sqrt());
        }
    }
    out
}

#[test]
fn the_delta_net_matches_its_recurrence_however_it_is_chunked() {
    let mut rng = Rng::with_seed(1);
    for (key_dim, value_dim, tiled) in [(16, 64, true), (9, 37, false)] {
        let shape = DeltaNet { key_heads: 2, value_heads: 6, key_dim, value_dim, tiled };
        let (width, out_width) = (4 * key_dim + 6 * value_dim, 6 * value_dim);
        let qkv = noise(&mut rng, TOKENS * width);
        let [log_decay, beta] = [-1.0, 1.0].map(|sign| (0..TOKENS * 6).map(|_| sign * rng.f32()).collect::<Vec<_>>());
        for cpu in cpus(2) {
            let run = |step: usize| {
                let (mut qkv, mut state, mut out) =
                    (qkv.clone(), vec![0.0; key_dim * out_width], vec![0.0; TOKENS * out_width]);
                for (part, (qkv, out)) in qkv.chunks_mut(step * width).zip(out.chunks_mut(step * out_width)).enumerate()
                {
                    let tokens = qkv.len() / width;
                    let gates = part * step * 6..(part * step + tokens) * 6;
                    cpu.delta_net(
                        &shape,
                        qkv,
                        &log_decay[gates.clone()],
                        &beta[gates],
                        &mut [(tokens, &mut state)],
                        out,
                    );
                }
                out
            };
            assert_close(&run(TOKENS), &delta_reference(&shape, &qkv, &log_decay, &beta), 1e-6, (cpu.isa(), shape));
            assert!([1, 3].iter().all(|&step| bits(&run(step)) == bits(&run(TOKENS))));
        }
    }
}

#[test]
fn the_selective_scan_matches_its_recurrence_however_it_is_chunked() {
    let mut rng = Rng::with_seed(3);
    for (head_dim, groups, state_size) in [(8, 1, 64), (5, 3, 37), (1, 6, 3)] {
        let shape = StateSpace { heads: 6, head_dim, groups, state_size };
        let (width, inner) = (shape.row_len(), 6 * head_dim);
        let (inputs, skip) = (noise(&mut rng, TOKENS * width), noise(&mut rng, 6));
        let [steps, rates] =
            [(TOKENS * 6, 1.0), (6, -2.0)].map(|(len, top)| (0..len).map(|_| top * rng.f32()).collect::<Vec<_>>());
        let (mut states, mut expected) = (vec![vec![0.0; state_size]; inner], Vec::new());
        for (row, steps) in inputs.chunks(width).zip(steps.chunks(6)) {
            for (index, state) in states.iter_mut().enumerate() {
                let (head, x) = (index / head_dim, f64::from(row[index]));
                let [b, c] = [0, groups].map(|first| &row[inner + (first + head * groups / 6) * state_size..]);
                let (step, mut result) = (f64::from(steps[head]), f64::from(skip[head]) * x);
                for (value, (&b, &c)) in state.iter_mut().zip(b.iter().zip(c)) {
                    *value = *value * (step * f64::from(rates[head])).exp() + step * x * f64::from(b);
                    result += *value * f64::from(c);
                }
                expected.push(result);
            }
        }
        for cpu in cpus(2) {
            let run = |step: usize| {
                let (mut state, mut out) = (vec![0.0; inner * state_size], vec![0.0; TOKENS * inner]);
                for ((inputs, steps), out) in
                    inputs.chunks(step * width).zip(steps.chunks(step * 6)).zip(out.chunks_mut(step * inner))
                {
                    cpu.state_space(&shape, inputs, steps, [&rates, &skip], &mut [(steps.len() / 6, &mut state)], out);
                }
                out
            };
            assert_close(&run(TOKENS), &expected, 3e-6, (cpu.isa(), shape));
            assert!([1, 3].iter().all(|&step| bits(&run(step)) == bits(&run(TOKENS))));
        }
    }
}

#[test]
fn the_convolution_carries_each_sequence_across_calls() {
    let (mut rng, channels, width) = (Rng::with_seed(2), 21, 4);
    let (x, taps) = (noise(&mut rng, TOKENS * channels), noise(&mut rng, width * channels));
    let term = |at: usize, back: usize| {
        f64::from(x[at - back * channels]) * f64::from(taps[(width - 1 - back) * channels + at % channels])
    };
    let expected: Vec<f64> =
        (0..x.len()).map(|at| (0..width.min(at / channels + 1)).map(|back| term(at, back)).sum()).collect();
    for (cpu, step) in cpus(2).iter().flat_map(|cpu| [1, 2, 5].map(|step| (cpu, step))) {
        let ([mut first, mut second], mut results) = ([(); 2].map(|()| vec![0.0; (width - 1) * channels]), Vec::new());
        for x in x.chunks(step * channels) {
            let (tokens, mut out) = (x.len() / channels, vec![0.0; 2 * x.len()]);
            let both = [&noise(&mut rng, x.len()), x].concat();
            cpu.causal_conv(&both, &taps, channels, None, &mut [(tokens, &mut first), (tokens, &mut second)], &mut out);
            results.extend_from_slice(&out[x.len()..]);
        }
        assert_close(&results, &expected, 1e-6, (cpu.isa(), step));
    }
}
