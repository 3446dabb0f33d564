//! Every kernel against the scalar references of `packwise-kernels`, or against plain arithmetic in `f64`.
//!
//! These need an adapter. `scripts/test` provides Mesa's lavapipe.

mod activations;
mod attention;
mod device;
mod matmul;
mod recurrent;
mod top_k;
mod translation;
mod variants;

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use fastrand::Rng;
use packwise_gguf::{Tensor, TensorInfo, TensorType};

use crate::{Activations, Buffer, Gpu, Matrix, Settings, Tuning, Variant};

/// Small enough that a test's matrix can need several buffers.
const LARGEST_BUFFER: usize = 12 << 20;

fn open(settings: Settings) -> Gpu {
    let settings =
        Settings { adapter: Settings::from_env().unwrap().adapter, largest_buffer: Some(LARGEST_BUFFER), ..settings };
    let gpu = Gpu::open(&settings).expect("these tests need a GPU, or lavapipe as scripts/test sets it up");
    // Again, with the features of every variant.
    let with_features = [Variant::Subgroups, Variant::F16, Variant::Cooperative].into_iter();
    let tuning = with_features.filter(|&variant| gpu.can_run(variant)).fold(Tuning::default(), Tuning::with);
    let mut gpu = Gpu::open(&Settings { tuning: Some(tuning), ..settings }).unwrap();
    gpu.tune(Tuning::default());
    gpu
}

/// One device for all, so that each pipeline is compiled once. It starts with the basic kernels.
fn gpu() -> MutexGuard<'static, Gpu> {
    static GPU: LazyLock<Mutex<Gpu>> = LazyLock::new(|| Mutex::new(open(Settings::default())));
    let mut gpu = GPU.lock().unwrap_or_else(PoisonError::into_inner);
    gpu.tune(Tuning::default());
    gpu
}

fn kinds() -> impl Iterator<Item = TensorType> {
    TensorType::ALL.iter().copied().filter(|&kind| crate::source::unpacker(kind).is_some())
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
    #[track_caller]
    fn tune(&mut self, tuning: Tuning) {
        assert!(self.switch_to(tuning), "{} cannot run {tuning}", self.adapter().name);
    }

    fn rows(&mut self, values: &[f32], width: usize) -> Activations {
        let mut rows = Activations::default();
        self.write_rows(values, width, &mut rows);
        rows
    }

    fn matrix(&mut self, kind: TensorType, columns: usize, blocks: &[u8]) -> Matrix {
        let info = TensorInfo::new("matrix", kind, &[columns, blocks.len() / kind.row_bytes(columns).unwrap()]);
        let tensor = Tensor::from_bytes(info.unwrap(), blocks.to_vec()).unwrap();
        let matrix = self.allocate_matrix(&tensor).unwrap();
        self.fill_matrix(&matrix, &tensor).unwrap();
        matrix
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
