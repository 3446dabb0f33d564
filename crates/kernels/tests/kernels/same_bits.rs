//! Every instruction set, kernel and prefetch pattern gives the bits that the portable code gives.

use fastrand::Rng;
use packwise_gguf::TensorType;
use packwise_kernels::{Activation, Cpu, DeltaNet, Matrix, Pairing, Queries, StateSpace};

use crate::support::*;
use crate::{attention, matmul};

/// Requires `compute` to give one result on all instruction sets but WebAssembly's, which rounds differently.
fn assert_same_everywhere(what: impl std::fmt::Debug, compute: impl Fn(&mut Cpu) -> Vec<f32>) {
    let mut cpus = cpus(2);
    let expected = bits(&compute(&mut cpus[0]));
    for cpu in cpus[1..].iter_mut().filter(|cpu| cpu.isa() != "simd128") {
        assert!(bits(&compute(cpu)) == expected, "{} differs from portable in {what:?}", cpu.isa());
    }
}

/// Inputs of very different sizes, so that any change in the order of a sum shows.
fn uneven(rng: &mut Rng, len: usize) -> Vec<f32> {
    noise(rng, len).into_iter().map(|value| 8.0 * value * value * value).collect()
}

/// The product by the first config, once every other config of the processor's instruction set has agreed with it.
fn by_every_config(cpu: &mut Cpu, kind: TensorType, matrix: Matrix, x: &[f32], inputs: usize) -> Vec<f32> {
    cpu.pin("off").unwrap();
    let (first, mut configs) = (matmul::multiply(cpu, matrix, x), 0);
    let class = format!("{kind}{}/{inputs}", if matrix.columns() < 1024 { "-narrow" } else { "" });
    for config in
        ["gemv:bands:64", "gemv:streams:2", "small-batch:bands:64", "small-batch:streams:16", "gemm:streams:1"]
    {
        let entry = format!("{class}={}:{config}", cpu.isa());
        if cpu.pin(&entry).is_ok() {
            assert!(bits(&matmul::multiply(cpu, matrix, x)) == bits(&first), "{entry} differs from the first config");
            configs += 1;
        }
    }
    assert!(configs > 0, "no config of {class} was accepted");
    first
}

#[test]
fn products() {
    let mut rng = Rng::with_seed(1);
    for kind in kinds() {
        let (unit, is_packed) = (kind.block_values(), kind.block_values() > 1);
        for (tokens, exact, most_rows) in [(1, false, 90), (3, false, 40), (9, false, 20), (1, true, 20), (7, true, 3)]
        {
            let most_columns = if is_packed { 600 } else { 2200 };
            let (rows, columns) = (rng.usize(most_rows / 2..most_rows), unit * rng.usize(1..=most_columns / unit));
            let (bytes, x) = (blocks(&mut rng, kind, rows * columns, None), uneven(&mut rng, tokens * columns));
            let matrix = Matrix::new(kind, rows, columns, &bytes).unwrap();
            let inputs = if exact && is_packed { 3 * tokens } else { tokens };
            let compute = |cpu: &mut Cpu| {
                cpu.set_exact(exact);
                by_every_config(cpu, kind, matrix, &x, inputs)
            };
            assert_same_everywhere((kind, rows, columns, tokens, exact), compute);
            if cfg!(target_family = "wasm") {
                compute(&mut cpus(1)[1]);
            }
        }
    }
}

#[test]
fn attention() {
    let mut rng = Rng::with_seed(2);
    for shape in attention::shapes() {
        for (tokens, length) in [(11, 40), (1, 600)] {
            let cache = attention::cache(&mut rng, &shape, length);
            let queries = noise(&mut rng, tokens * shape.heads * shape.head_dim);
            let sequence = [Queries { tokens, length }];
            assert_same_everywhere(shape, |cpu| attention::attend(cpu, &shape, &cache, &queries, &sequence));
        }
    }
}

#[test]
fn operations_on_rows() {
    const WIDTH: usize = 150;
    let mut rng = Rng::with_seed(3);
    let [x, up, weight, angles] = [3 * WIDTH, 3 * WIDTH, WIDTH, 3 * 21].map(|len| uneven(&mut rng, len));
    let on_copy = |what: &str, change: &dyn Fn(&Cpu, &mut [f32])| {
        assert_same_everywhere(what, |cpu| {
            let mut values = x.clone();
            change(cpu, &mut values);
            values
        });
    };
    let clamped = Activation::ClampedSilu { alpha: 1.702, limit: 7.0 };
    for activation in
        [Activation::Silu, Activation::Sigmoid, Activation::Gelu, Activation::GeluTanh, Activation::Softplus, clamped]
    {
        on_copy("gate", &|cpu, values| cpu.gate(activation, values, &up));
    }
    on_copy("soft_cap", &|cpu, values| cpu.soft_cap(3.0, values));
    on_copy("rms_norm", &|cpu, values| cpu.rms_norm(None, &weight, 1e-6, values));
    on_copy("layer_norm", &|cpu, values| cpu.layer_norm(None, &weight, Some(&weight), 1e-6, values));
    for pairing in [Pairing::Adjacent, Pairing::Halves] {
        on_copy("rope", &|cpu, values| cpu.rope(values, 3, 50, pairing, &angles, &up[..angles.len()]));
    }
    on_copy("causal_conv", &|cpu, values| {
        let sequences = &mut [(3, &mut vec![0.5; 2 * WIDTH][..])];
        cpu.causal_conv(&x, &up, WIDTH, Some(Activation::Silu), sequences, values);
    });
    on_copy("state_space", &|cpu, values| {
        let (shape, mut state) =
            (StateSpace { heads: 2, head_dim: 38, groups: 1, state_size: 37 }, vec![0.25; 76 * 37]);
        cpu.state_space(
            &shape,
            &x,
            &[0.3; 6],
            [&[-0.7, -2.0], &up[..2]],
            &mut [(3, &mut state)],
            &mut values[..3 * 76],
        );
    });
    on_copy("delta_net", &|cpu, values| {
        let shape = DeltaNet { key_heads: 1, value_heads: 2, key_dim: 38, value_dim: 37, tiled: true };
        let (mut out, mut state) = (vec![0.0; 3 * 74], vec![0.25; 2 * 38 * 37]);
        cpu.delta_net(&shape, values, &[-0.3; 6], &[0.7; 6], &mut [(3, &mut state)], &mut out);
        values[..out.len()].copy_from_slice(&out);
    });
}
