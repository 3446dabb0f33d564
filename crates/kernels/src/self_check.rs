//! Finds the instruction sets that give correct results on this processor.
//!
//! Not every vector path has run on every processor that claims its instructions. So before its first use each one
//! multiplies every format, with every kernel, and runs attention and an activation. That takes milliseconds.

use std::slice::from_ref;
use std::sync::OnceLock;

use packwise_gguf::TensorType;
use packwise_simd::formats::is_packed;
use packwise_simd::matmul::Kernel;

use crate::isa_level::IsaLevel;
use crate::tuning::{JobClass, KernelConfig};
use crate::{Activation, Attention, Cpu, Error, KV_TILE, KvCache, KvTile, Matrix, Queries, ThreadPool, supports};

const VARIABLE: &str = "PACKWISE_ISA";

/// The instruction sets to choose from, oldest first: all the vector ones, or the one that `PACKWISE_ISA` names. The
/// last has passed the check, and the others are checked when they are first wanted.
pub(crate) fn usable_levels() -> Result<&'static [IsaLevel], Error> {
    static USABLE: OnceLock<Result<&[IsaLevel], String>> = OnceLock::new();
    let levels = IsaLevel::available();
    let usable = USABLE.get_or_init(|| match std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
        None => Ok(up_to_newest_verified(levels, passes_self_check)),
        Some(name) => {
            let found = levels.iter().position(|level| name.eq_ignore_ascii_case(level.name));
            let verified =
                up_to_newest_verified(&levels[..=found.ok_or_else(|| name.display().to_string())?], passes_self_check);
            Ok(&verified[verified.len() - 1..])
        }
    });
    usable.clone().map_err(|name| Error::Isa {
        name,
        available: levels.iter().map(|level| level.name).collect::<Vec<_>>().join(", "),
    })
}

/// The newest usable level, for functions that have no way to report a misspelt name.
pub(crate) fn level() -> &'static IsaLevel {
    usable_levels().ok().and_then(<[_]>::last).unwrap_or_else(IsaLevel::portable)
}

/// The vector levels up to the newest that passes the self-check, or else the portable one, which is the first of
/// `levels`.
fn up_to_newest_verified(
    levels: &'static [IsaLevel],
    passes_self_check: impl Fn(&'static IsaLevel) -> bool,
) -> &'static [IsaLevel] {
    match levels[1..].iter().rposition(passes_self_check) {
        Some(newest) => &levels[1..=newest + 1],
        None => &levels[..1],
    }
}

/// The portable level is the reference, and is not checked.
pub(crate) fn passes_self_check(level: &'static IsaLevel) -> bool {
    *level.passes_self_check.get_or_init(|| {
        if level == IsaLevel::portable() { return true; }
let Some(fault) = find_fault(level) else { return true };
        let name = level.name;
        eprintln!(
            "warning: packwise's {name} code gets {fault} wrong on this processor, so it is not used. Please report this."
        );
        false
    })
}

/// A fixed stream of arbitrary bytes.
fn noise(len: usize) -> impl Iterator<Item = u8> {
    (1..=len as u64).map(|at| (at.wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_pow(3) >> 56) as u8)
}

/// What `level` gets wrong, if anything.
fn find_fault(level: &'static IsaLevel) -> Option<String> {
    let cpu = |level| Cpu::with_levels(ThreadPool::single_threaded(), from_ref(level));
    let mut tested = cpu(level);
    if let Some(kind) = TensorType::ALL.iter().find(|&&kind| supports(kind) && !matmul_is_correct(&mut tested, kind)) {
        return Some(format!("products with {kind} weights"));
    }
    let agrees =
        attend(&mut tested).iter().zip(attend(&mut cpu(IsaLevel::portable()))).all(|(a, b)| (a - b).abs() < 1e-4);
    (!agrees).then(|| "attention".into())
}

fn matmul_is_correct(cpu: &mut Cpu, kind: TensorType) -> bool {
    const COLUMNS: usize = 256;
    // Enough for two full vectors of rows, and for a tile of every width.
    let (rows, tokens) = (2 * cpu.floats.lanes(), 9);
    let row_bytes = COLUMNS / kind.block_values() * kind.block_bytes();
    // A float whose top exponent bit is clear is finite. This clears that bit of the block scales, wherever they are.
    let bytes: Vec<u8> = noise(rows * row_bytes).map(|byte| byte & 0xBF).collect();
    // Integers with a maximum of 127 in every 32 are unchanged by int8 quantization.
    let x: Vec<f32> = noise(tokens * COLUMNS)
        .zip(0..)
        .map(|(byte, at)| if at % 32 == 0 { 127.0 } else { f32::from(byte / 2) - 64.0 })
        .collect();
    let mut weights = vec![0.0; rows * COLUMNS];
    IsaLevel::portable().blocks.dequantize(kind, &bytes, &mut weights);
    let matrix = Matrix::new(kind, rows, COLUMNS, &bytes).expect("the bytes were made to fit");
    let small_batch = if is_packed(kind) { Kernel::SmallBatch } else { Kernel::Gemv };
    [(Kernel::Gemv, 1), (small_batch, 2), (Kernel::Gemm, tokens)].into_iter().all(|(kernel, tokens)| {
        cpu.tuner.pin_one(JobClass::matmul(kind, COLUMNS, tokens), KernelConfig::new(cpu.level, kernel));
        let mut out = vec![0.0; tokens * rows];
        cpu.matmul(&x[..tokens * COLUMNS], &mut [(matrix, &mut out)]);
        // Each row is checked for one token, and each token for some row.
        weights.chunks(COLUMNS).enumerate().all(|(row, weights)| {
            let terms = weights.iter().zip(&x[row % tokens * COLUMNS..]).map(|(weight, x)| weight * x);
            let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term: f32| (sum + term, size + term.abs()));
            (out[row % tokens * rows + row] - sum).abs() <= 1e-4 * size
        })
    })
}

/// One tile whose keys are also its values.
struct OneTile(Vec<u8>);

impl KvCache for OneTile {
    fn tile(&self, _: usize, _: usize, _: usize) -> KvTile<'_> {
        KvTile { keys: &self.0, values: &self.0, stride: self.0.len() / KV_TILE }
    }
}

fn attend(cpu: &mut Cpu) -> Vec<f32> {
    const DIM: usize = 32;
    let values: Vec<f32> = noise(KV_TILE * DIM).map(|byte| f32::from(byte) / 100.0 - 1.28).collect();
    let (mut cache, mut out) = (OneTile(vec![0; 2 * values.len()]), vec![0.0; 6 * DIM]);
    cpu.level.blocks.quantize(TensorType::F16, &values, &mut cache.0);
    let (shape, queries) = (Attention::new(3, 1, DIM, TensorType::F16), [Queries { tokens: 2, length: KV_TILE }]);
    cpu.attention(&shape, &values[..6 * DIM], &queries, &cache, &mut out);
    cpu.activate(Activation::Gelu, &mut out);
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_faulty_level_gives_way_to_the_next() {
        let levels = IsaLevel::available();
        let [.., lower, top] = levels else { panic!("no vector instruction set was detected") };
        let newest = |passes_self_check: &dyn Fn(&IsaLevel) -> bool| {
            up_to_newest_verified(levels, passes_self_check).last().unwrap().name
        };
        assert_eq!(newest(&|_| true), top.name);
        assert_eq!(newest(&|level| level != top), lower.name);
        assert_eq!(newest(&|_| false), "portable");
    }
}
