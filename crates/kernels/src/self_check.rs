//! Picks the instruction set: the fastest that gives right answers here.
//!
//! Not every vector path has run on every processor that claims its instructions. So before its first use each one
//! multiplies every format, on every matmul path, and runs attention and an activation. That takes milliseconds.

use std::sync::OnceLock;

use packwise_gguf::TensorType;

use crate::isa::Level;
use crate::{Activation, Attention, Cpu, Error, KV_TILE, KvCache, KvTile, Matrix, Pool, Queries, formats, quantize};

const VARIABLE: &str = "PACKWISE_ISA";

/// The fastest sound instruction set that is no faster than the one `PACKWISE_ISA` names.
pub(crate) fn chosen_level() -> Result<Level, Error> {
    static CHOSEN: OnceLock<Result<Level, String>> = OnceLock::new();
    let chosen = CHOSEN.get_or_init(|| {
        let mut levels = Level::available();
        if let Some(name) = std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
            let found = levels.iter().position(|level| name.eq_ignore_ascii_case(level.name()));
            levels.truncate(found.ok_or_else(|| name.to_string_lossy().into_owned())? + 1);
        }
        Ok(fastest_sound(&levels, fault))
    });
    chosen.clone().map_err(|name| Error::Isa {
        name,
        available: Level::available().iter().map(|level| level.name()).collect::<Vec<_>>().join(", "),
    })
}

/// [`chosen_level`] for functions that have no way to report a misspelt name.
pub(crate) fn level() -> Level {
    chosen_level().unwrap_or(Level::PORTABLE)
}

/// The first of `levels` is the portable one, which is the reference's equal and is not checked.
fn fastest_sound(levels: &[Level], fault: impl Fn(Level) -> Option<String>) -> Level {
    for pair in levels.windows(2).rev() {
        let Some(fault) = fault(pair[1]) else { return pair[1] };
        let [lower, name] = [pair[0].name(), pair[1].name()];
        eprintln!(
            "warning: packwise's {name} code gets {fault} wrong on this processor, so it steps down to {lower}. Please report this."
        );
    }
    Level::PORTABLE
}

/// A fixed stream of arbitrary bytes.
fn noise(len: usize) -> impl Iterator<Item = u8> {
    (1..=len as u64).map(|at| (at.wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_pow(3) >> 56) as u8)
}

/// What `level` gets wrong, if anything.
fn fault(level: Level) -> Option<String> {
    let cpu = |level| Cpu::with_level(Pool::alone(), level);
    let mut tested = cpu(level);
    if let Some(kind) = TensorType::ALL.iter().find(|&&kind| formats::supports(kind) && !multiplies(&mut tested, kind))
    {
        return Some(format!("products with {kind} weights"));
    }
    let agrees = attend(&mut tested).iter().zip(attend(&mut cpu(Level::PORTABLE))).all(|(a, b)| (a - b).abs() < 1e-4);
    (!agrees).then(|| "attention".into())
}

fn multiplies(cpu: &mut Cpu, kind: TensorType) -> bool {
    const COLUMNS: usize = 256;
    // Enough for two full vectors of rows, and for a tile of every width.
    let (rows, tokens) = (2 * cpu.level.lanes(), 7);
    let row_bytes = COLUMNS / kind.block_values() * kind.block_bytes();
    // A float whose top exponent bit is clear is finite. Wherever the steps lie, this clears theirs.
    let bytes: Vec<u8> = noise(rows * row_bytes).map(|byte| byte & 0xBF).collect();
    // Whole numbers that reach 127 in every span are their own quantization.
    let x: Vec<f32> = noise(tokens * COLUMNS)
        .zip(0..)
        .map(|(byte, at)| if at % 32 == 0 { 127.0 } else { f32::from(byte / 2) - 64.0 })
        .collect();
    let mut weights = vec![0.0; rows * COLUMNS];
    formats::expand(Level::PORTABLE, kind, &bytes, &mut weights);
    let matrix = Matrix { kind, rows, columns: COLUMNS, row_bytes, data: &bytes };
    [1, 2, tokens].into_iter().all(|tokens| {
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
    quantize::narrow(cpu.level, &values, &mut cache.0);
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
        let levels = Level::available();
        let [.., lower, top] = levels[..] else { panic!("no vector instruction set was detected") };
        let pick = |faulty: &dyn Fn(Level) -> bool| {
            fastest_sound(&levels, |level| faulty(level).then(|| "sums".into())).name()
        };
        assert_eq!(pick(&|_| false), top.name());
        assert_eq!(pick(&|level| level.name() == top.name()), lower.name());
        assert_eq!(pick(&|_| true), "portable");
    }
}
