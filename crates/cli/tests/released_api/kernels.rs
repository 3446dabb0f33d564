//! The public items of `packwise-kernels` 0.1.0.

use std::fmt::Debug;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};

use packwise_gguf::TensorType;
use packwise_kernels::{
    Activation, Attention, Cpu, DeltaNet, Error, Experts, KV_TILE, KvCache, KvTile, Launcher, Matrix, Pairing, Pool,
    Projection, Queries, Route, dequantize, quantize, quantize_weights, supports,
};

implements!(Cpu, Error, Pool => Send + Sync + Unpin);
implements!(Activation, Attention<'static>, DeltaNet, Experts<'static>, KvTile<'static>, Matrix<'static>, Pairing,
    Projection<'static>, Queries, Route => Copy + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
implements!(Activation, Attention<'static>, DeltaNet, Pairing, Queries, Route => Debug);
implements!(Activation => PartialEq);
implements!(Pairing => Eq);
implements!(Route => Default);
implements!(Error => std::error::Error);

signatures! {
    KV_TILE => usize;
    supports => fn(TensorType) -> bool;
    dequantize => fn(TensorType, &[u8], &mut [f32]) -> Result<(), Error>;
    quantize => fn(TensorType, &[f32], &mut [u8]) -> Result<(), Error>;
    quantize_weights => fn(TensorType, &[f32], Option<&[f32]>, &mut [u8]) -> Result<(), Error>;

    Attention::new => fn(usize, usize, usize, TensorType) -> Attention<'static>;

    Cpu::new => fn(Pool) -> Result<Cpu, Error>;
    Cpu::each_isa => fn(usize) -> Result<Vec<Cpu>, Error>;
    Cpu::set_exact => fn(&mut Cpu, bool);
    Cpu::pool => fn(&Cpu) -> &Pool;
    Cpu::isa => fn(&Cpu) -> &'static str;
    Cpu::activate => fn(&Cpu, Activation, &mut [f32]);
    Cpu::gate => fn(&Cpu, Activation, &mut [f32], &[f32]);
    Cpu::soft_cap => fn(&Cpu, f32, &mut [f32]);
    Cpu::add => fn(&Cpu, &mut [f32], &[f32]);
    Cpu::attention => fn(&mut Cpu, &Attention, &[f32], &[Queries], &dyn KvCache, &mut [f32]);
    Cpu::read_bandwidth => fn(&Cpu, &[&[u8]]) -> f64;
    Cpu::causal_conv => fn(&Cpu, &[f32], &[f32], usize, Option<Activation>, &mut [(usize, &mut [f32])], &mut [f32]);
    Cpu::delta_net => fn(&Cpu, &DeltaNet, &mut [f32], &[f32], &[f32], &mut [(usize, &mut [f32])], &mut [f32]);
    Cpu::experts => fn(&mut Cpu, &Experts, &[f32], &[Route], &mut [f32]);
    Cpu::matmul => fn(&mut Cpu, &[f32], &mut [(Matrix, &mut [f32])]);
    Cpu::rms_norm => fn(&Cpu, Option<&[f32]>, &[f32], f32, &mut [f32]);
    Cpu::layer_norm => fn(&Cpu, Option<&[f32]>, &[f32], Option<&[f32]>, f32, &mut [f32]);
    Cpu::rope => fn(&Cpu, &mut [f32], usize, usize, Pairing, &[f32], &[f32]);

    Matrix::new => fn(TensorType, usize, usize, &'static [u8]) -> Result<Matrix<'static>, Error>;
    Matrix::rows => fn(&Matrix<'static>) -> usize;
    Matrix::columns => fn(&Matrix<'static>) -> usize;
    Matrix::slice => fn(&Matrix<'static>, Range<usize>) -> Matrix<'static>;
    Matrix::dequantize => fn(&Matrix<'static>, &mut [f32]);

    None::<Launcher> => Option<Box<dyn Fn(usize, &(dyn Fn(usize) + Sync)) + Send + Sync>>;
    Pool::MAX_THREADS => usize;
    Pool::default_threads => fn() -> usize;
    Pool::new => fn(usize) -> Result<Pool, Error>;
    Pool::hosted => fn(usize, Launcher) -> Result<Pool, Error>;
    Pool::threads => fn(&Pool) -> usize;
    Pool::for_each => fn(&Pool, usize, fn(usize));
    Pool::for_chunks::<u8> => fn(&Pool, &mut [u8], usize, fn(usize, &mut [u8]));
}

fields!(Attention<'static> {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    kv_type: TensorType,
    scale: f32,
    window: Option<usize>,
    soft_cap: Option<f32>,
    sinks: Option<&'static [f32]>,
    causal: bool,
});

struct OneTile(Vec<u8>);

impl KvCache for OneTile {
    fn tile(&self, _sequence: usize, _kv_head: usize, _tile: usize) -> KvTile<'_> {
        KvTile { keys: &self.0[..], values: &self.0[..], stride: 0_usize }
    }
}

/// These structs can be written as literals, and `Pairing` matched exhaustively, so they may not grow either.
fn literals(size: usize, matrix: Matrix, bias: Option<&[f32]>, activation: Activation, pairing: Pairing) {
    let projection = Projection { matrix, first_row: size, bias };
    let _ = Experts { count: size, gate: projection, up: projection, down: projection, activation };
    let _ = Route { expert: size, weight: 0_f32 };
    let _ = Queries { tokens: size, length: size };
    let _ = DeltaNet { key_heads: size, value_heads: size, key_dim: size, value_dim: size, tiled: true };
    match pairing {
        Pairing::Adjacent | Pairing::Halves => {}
    }
}

fn variants(kind: TensorType, size: usize, string: fn() -> String, cause: std::io::Error) {
    let clamped = Activation::ClampedSilu { alpha: 0_f32, limit: 0_f32 };
    let _ = [Activation::Silu, Activation::Sigmoid, Activation::Gelu, Activation::GeluTanh, clamped];
    let _ = [
        Error::UnsupportedType(kind),
        Error::NoQuantizer(kind),
        Error::RaggedRow { kind, columns: size },
        Error::Size { kind, rows: size, columns: size, bytes: size },
        Error::Isa { name: string(), available: string() },
        Error::ThreadCount(size),
        Error::Spawn(cause),
    ];
}

#[test]
fn a_quantized_matrix_is_multiplied() {
    let mut blocks = [0; 2 * 34];
    quantize(TensorType::Q8_0, &[[127.0; 32], [-127.0; 32]].concat(), &mut blocks).unwrap();
    let matrix = Matrix::new(TensorType::Q8_0, 2, 32, &blocks).unwrap();
    let (mut cpu, mut out) = (Cpu::new(Pool::new(2).unwrap()).unwrap(), [0.0; 2]);
    cpu.matmul(&[127.0; 32], &mut [(matrix, &mut out)]);
    assert_eq!(out, [32.0 * 127.0 * 127.0, -32.0 * 127.0 * 127.0]);
}
