//! Every kernel against the scalar references of `packwise-kernels`, or against plain arithmetic in `f64`.
//!
//! These need an adapter. `scripts/test` provides Mesa's lavapipe.

mod activations;
mod attention;
mod device;
mod matmul;
mod recurrent;

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use fastrand::Rng;
use packwise_gguf::TensorType;

use crate::{Activations, Buffer, Gpu, Settings};

/// Small enough that a test's matrix can need several buffers.
const LARGEST_BUFFER: usize = 12 << 20;

fn open(memory: Option<usize>) -> Gpu {
    let settings = Settings { memory, largest_buffer: Some(LARGEST_BUFFER), ..Settings::from_env().unwrap() };
    Gpu::open(&settings).expect("these tests need a GPU, or lavapipe as scripts/test sets it up")
}

/// One device for all, so that each pipeline is compiled once.
fn gpu() -> MutexGuard<'static, Gpu> {
    static GPU: LazyLock<Mutex<Gpu>> = LazyLock::new(|| Mutex::new(open(None)));
    GPU.lock().unwrap_or_else(PoisonError::into_inner)
}

fn kinds() -> impl Iterator<Item = TensorType> {
    TensorType::ALL.iter().copied().filter(|&kind| crate::kernel::unpacker(kind).is_some())
}

fn noise(rng: &mut Rng, len: usize) -> Vec<f32> {
    std::iter::repeat_with(|| 2.0 * rng.f32() - 1.0).take(len).collect()
}

fn pack(kind: TensorType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; kind.row_bytes(values.len()).unwrap()];
    packwise_kernels::quantize(kind, values, &mut bytes).unwrap();
    bytes
}

fn unpack(kind: TensorType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / kind.block_bytes() * kind.block_values()];
    packwise_kernels::dequantize(kind, bytes, &mut values).unwrap();
    values
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

impl Gpu {
    fn rows(&mut self, values: &[f32], width: usize) -> Activations {
        let mut rows = Activations::default();
        self.write_rows(values, width, &mut rows);
        rows
    }

    fn vector(&mut self, values: &[f32]) -> Buffer {
        self.upload(bytemuck::cast_slice(values)).unwrap()
    }

    fn values(&mut self, rows: &Activations) -> Vec<f32> {
        let mut values = Vec::new();
        self.read(rows, &mut values).unwrap_or_else(|error| panic!("{error}"));
        values
    }

    /// The tolerance is a share of the largest expected value.
    #[track_caller]
    fn assert_close(&mut self, rows: &Activations, expected: &[f64], tolerance: f64, context: impl std::fmt::Debug) {
        let (actual, size) = (self.values(rows), expected.iter().fold(0.0, |size: f64, value| size.max(value.abs())));
        assert_eq!(actual.len(), expected.len(), "{context:?}");
        for (at, (&actual, &expected)) in actual.iter().zip(expected).enumerate() {
            let close = (f64::from(actual) - expected).abs() <= tolerance * size;
            assert!(close, "{context:?}: value {at} is {actual}, not {expected}");
        }
    }
}
