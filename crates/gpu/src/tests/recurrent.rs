use fastrand::Rng;

use super::{dot, gpu, noise, sigmoid};
use crate::{Activations, Conv, DeltaNet, Gpu, Slots, Span, Spans};

/// Each step's sequences, as their numbers of tokens and their states. State 4 is forked from 0 before the last.
const STEPS: [[(usize, usize); 2]; 3] = [[(5, 2), (1, 0)], [(1, 0), (2, 2)], [(3, 4), (1, 0)]];

/// Calls `step` with the spans, the device's states, the reference's states, and each token's state.
fn in_steps(size: usize, mut step: impl FnMut(&mut Gpu, &Spans, &mut Slots, &mut [Vec<f64>], Vec<usize>)) {
    let (mut gpu, mut spans, mut slots) = (gpu(), Spans::default(), Slots::new(size));
    let mut states = vec![vec![0.0; size]; 5];
    [0, 2].into_iter().for_each(|state| gpu.prepare_slot(&mut slots, state, None));
    for [(first, first_state), (second, second_state)] in STEPS {
        if first_state == 4 {
            gpu.prepare_slot(&mut slots, 4, Some(0));
            states[4] = states[0].clone();
        }
        let sequences = [(0..first, first_state), (first..first + second, second_state)];
        gpu.write_spans(sequences.into_iter().map(|(rows, state)| Span { rows, state, first_slot: 0 }), &mut spans);
        step(
            &mut gpu,
            &spans,
            &mut slots,
            &mut states,
            [vec![first_state; first], vec![second_state; second]].concat(),
        );
    }
}

#[test]
fn a_convolution_carries_its_history() {
    let (mut rng, channels, taps) = (Rng::with_seed(5), 70, 4);
    let (filters, bias) = (noise(&mut rng, channels * taps), noise(&mut rng, channels));
    for (silu, dilation, is_biased) in [(false, 1, false), (true, 2, true)] {
        in_steps((taps - 1) * dilation * channels, |gpu, spans, slots, states, owners| {
            let x = noise(&mut rng, owners.len() * channels);
            let (input, gpu_filters, mut output) =
                (gpu.rows(&x, channels), gpu.vector(&filters), Activations::default());
            let gpu_bias = gpu.vector(&bias);
            let conv = Conv { filters: &gpu_filters, bias: is_biased.then_some(&gpu_bias), taps, dilation, silu };
            gpu.causal_conv(conv, spans, &input, slots, &mut output);
            let mut expected = Vec::new();
            for (x, owner) in x.chunks(channels).zip(owners) {
                let history = &mut states[owner];
                history.extend(x.iter().copied().map(f64::from));
                for (channel, filter) in filters.chunks(taps).enumerate() {
                    let terms =
                        (0..taps).map(|tap| f64::from(filter[tap]) * history[tap * dilation * channels + channel]);
                    let sum = terms.sum::<f64>() + if is_biased { f64::from(bias[channel]) } else { 0.0 };
                    expected.push(if silu { sum * sigmoid(sum) } else { sum });
                }
                history.drain(..channels);
            }
            gpu.assert_close(&output, &expected, 1e-5, silu);
        });
    }
}

fn with_length(vector: &[f32], length: f64) -> Vec<f64> {
    vector.iter().map(|&value| f64::from(value) * length / (dot(vector, vector) + 1e-6).sqrt()).collect()
}

#[test]
fn the_delta_net_follows_its_recurrence() {
    let (mut rng, key_heads, heads, key_dim, value_dim) = (Rng::with_seed(6), 2, 6, 32, 48);
    let (keys, width) = (key_heads * key_dim, 2 * key_heads * key_dim + heads * value_dim);
    let rates: Vec<f32> = noise(&mut rng, heads).iter().map(|rate| -rate.exp()).collect();
    let biases: Vec<f32> = noise(&mut rng, heads).iter().map(|bias| 6.0 * bias - 3.0).collect();
    in_steps(heads * key_dim * value_dim, |gpu, spans, slots, states, owners| {
        let [qkv, decays, betas] = [width, heads, heads].map(|width| noise(&mut rng, owners.len() * width));
        let inputs = [(&qkv, width), (&decays, heads), (&betas, heads)].map(|(x, width)| gpu.rows(x, width));
        let (decay_rate, decay_bias, mut output) = (&gpu.vector(&rates), &gpu.vector(&biases), Activations::default());
        let net = DeltaNet { key_heads, value_heads: heads, key_dim, value_dim, tiled: true, decay_rate, decay_bias };
        gpu.delta_net(net, spans, inputs.each_ref(), slots, &mut output);

        let mut expected = Vec::new();
        for (token, (row, owner)) in qkv.chunks(width).zip(owners).enumerate() {
            for (head, state) in states[owner].chunks_mut(key_dim * value_dim).enumerate() {
                let (at, gate) = (head % key_heads * key_dim, token * heads + head);
                let query = with_length(&row[at..][..key_dim], (key_dim as f64).sqrt().recip());
                let key = with_length(&row[keys + at..][..key_dim], 1.0);
                let decay = (f64::from(rates[head]) * f64::from(decays[gate] + biases[head]).exp().ln_1p()).exp();
                state.iter_mut().for_each(|cell| *cell *= decay);
                for (column, &value) in row[2 * keys + head * value_dim..][..value_dim].iter().enumerate() {
                    let read = |state: &[f64], by: &[f64]| {
                        (0..key_dim).map(|i| by[i] * state[i * value_dim + column]).sum::<f64>()
                    };
                    let change = sigmoid(f64::from(betas[gate])) * (f64::from(value) - read(state, &key));
                    (0..key_dim).for_each(|i| state[i * value_dim + column] += key[i] * change);
                    expected.push(read(state, &query));
                }
            }
        }
        gpu.assert_close(&output, &expected, 1e-5, "delta net");
    });
}
