use fastrand::Rng;
use packwise_gguf::TensorType::{self, *};
use packwise_kernels::{Cpu, dequantize, quantize, supports};

pub fn cpus(threads: usize) -> Vec<Cpu> {
    Cpu::each_isa(if cfg!(target_family = "wasm") { 1 } else { threads }).unwrap()
}

pub fn kinds() -> impl Iterator<Item = TensorType> {
    TensorType::ALL.iter().copied().filter(|&kind| supports(kind))
}

pub fn noise(rng: &mut Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

pub fn pack(kind: TensorType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; kind.row_bytes(values.len()).unwrap()];
    quantize(kind, values, &mut bytes).unwrap();
    bytes
}

pub fn unpack(kind: TensorType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / kind.block_bytes() * kind.block_values()];
    dequantize(kind, bytes, &mut values).unwrap();
    values
}

/// Blocks of random bytes, or of the byte `fill`, whose block scales are finite and of similar size.
pub fn blocks(rng: &mut Rng, kind: TensorType, values: usize, fill: Option<u8>) -> Vec<u8> {
    if kind == F8_E4M3 {
        // Every code but the two of NaN.
        return (0..values).map(|_| rng.u8(..0x7F) | rng.u8(..2) << 7).collect();
    }
    if kind.block_values() == 1 {
        return pack(kind, &noise(rng, values));
    }
    let size = kind.block_bytes();
    let mut bytes: Vec<u8> = (0..kind.row_bytes(values).unwrap()).map(|_| fill.unwrap_or_else(|| rng.u8(..))).collect();
    let exponents: &[usize] = match kind {
        Q4_1 | Q5_1 | Q4_K | Q5_K => &[1, 3],
        Q2_K => &[size - 3, size - 1],
        Q3_K | Q6_K | TQ1_0 | TQ2_0 | IQ1_M => &[size - 1],
        MXFP4 | NVFP4 => &[],
        _ => &[1],
    };
    for block in bytes.chunks_exact_mut(size) {
        exponents.iter().for_each(|&at| block[at] = 0x20 | rng.u8(..) & 0x87);
        if kind == MXFP4 {
            block[0] = rng.u8(120..124);
        }
    }
    bytes
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f64], tolerance: f64, context: impl std::fmt::Debug) {
    assert_eq!(actual.len(), expected.len());
    for (at, (&actual, &expected)) in actual.iter().zip(expected).enumerate() {
        let error = (f64::from(actual) - expected).abs();
        assert!(error <= tolerance, "{context:?}: value {at} is {actual}, not {expected}");
    }
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}
