//! Writes a changed tensor in the type that it had before, without losing the change.
//!
//! Training moves a weight by much less than a quantized type's step, so rounding takes it back to where it was. Here a
//! block either keeps its old bytes, or takes its change magnified to the size of the type's rounding error, which
//! survives. The chance of the second is such that the expected result is the change itself. The noise that this adds
//! is about that of one quantization for a large change, and less for a small one. Where the activations are known, the
//! blocks' scales are then [refitted](crate::refit) to make that noise harmless.

use std::num::NonZeroUsize;
use std::sync::Arc;

use packwise_gguf::{Tensor, TensorInfo, TensorType};
use packwise_kernels::{dequantize, quantize_weights};

use crate::encode::check_values;
use crate::refit::refit_scales;
use crate::{DirectionsByMatrix, Error, Result, Weight, floats, pipeline};

const SLAB_VALUES: usize = 1 << 17;
/// The fewest values that are kept or changed together.
const MIN_UNIT: usize = 32;
/// A small change is magnified to this many times the type's rounding error. The noise for what survives is least at 1,
/// but the old levels would pull some of that back.
const AMPLITUDE: f32 = 1.7;
/// A block that holds less than its change leaves the rest, up to this much again, for later blocks to make up.
const MAX_CHANCE: f32 = 2.0;
const TRIAL_VALUES: usize = 1 << 12;

struct Amender {
    name: String,
    kind: TensorType,
    /// The type's root mean square error, relative to that of the values.
    relative_error: f32,
}

impl Weight {
    /// The same weight in the type of `old`, whose rows it has changed. It may have gained or lost rows at its end.
    pub(crate) fn amending(
        self,
        old: Tensor,
        directions: Arc<DirectionsByMatrix>,
        threads: NonZeroUsize,
    ) -> Result<Self> {
        let (name, kind) = (self.info.name().to_owned(), old.kind());
        let info = TensorInfo::new(&name, kind, self.info.dims())?;
        if matches!(kind, TensorType::F32 | TensorType::I32) {
            return Ok(Self { info, ..self });
        }
        let unwritable = |_| {
            Error::tensor(
                &name,
                format!("has changed, and packwise cannot write its type, {kind}; name a mix such as Q4_K_M"),
            )
        };
        let amender = Arc::new(Amender { relative_error: relative_error(kind).map_err(unwritable)?, name, kind });
        let read_new = self.read;
        let read = move |index| {
            let new: Tensor = read_new(index)?;
            if new.kind() == kind {
                return Ok(new);
            }
            let old_bytes = old.data().get(index * amender.bytes(new.values())..).unwrap_or_default();
            let directions = directions.get(&(old.name().to_owned(), index));
            let directions = directions.filter(|directions| directions.columns() == new.row_len());
            let step = SLAB_VALUES.div_ceil(new.row_len());
            let slab = |first: usize| {
                let values = floats(&new.slice_rows(first..new.rows().min(first + step)))?;
                let old_bytes = old_bytes.get(amender.bytes(first * new.row_len())..).unwrap_or_default();
                let mut blocks = amender.amend(&values, old_bytes, (index * new.rows() + first) as u64)?;
                if let Some(directions) = directions {
                    refit_scales(kind, directions, &values, &mut blocks)?;
                }
                Ok(blocks)
            };
            let mut bytes = Vec::with_capacity(amender.bytes(new.values()));
            pipeline::in_order(threads, (0..new.rows()).step_by(step), slab, |blocks| {
                bytes.extend(blocks);
                Ok(())
            })?;
            Ok(Tensor::from_bytes(TensorInfo::new(&amender.name, kind, new.dims())?, bytes)?)
        };
        Ok(Self { info, read: Box::new(read), ..self })
    }
}

impl Amender {
    fn bytes(&self, values: usize) -> usize {
        values / self.kind.block_values() * self.kind.block_bytes()
    }

    /// The blocks for `new`. Values past the end of `old_bytes` are simply rounded.
    fn amend(&self, new: &[f32], old_bytes: &[u8], seed: u64) -> Result<Vec<u8>> {
        check_values(&self.name, new, self.kind)?;
        let old_bytes = &old_bytes[..old_bytes.len().min(self.bytes(new.len()))];
        let mut old = vec![0.0; old_bytes.len() / self.kind.block_bytes() * self.kind.block_values()];
        dequantize(self.kind, old_bytes, &mut old)?;
        let change: Vec<f32> = new.iter().zip(&old).map(|(new, old)| new - old).collect();
        let unit = self.kind.block_values().max(MIN_UNIT);

        let mut magnified = new.to_vec();
        let mut is_magnified = Vec::new();
        for ((values, old), change) in magnified.chunks_mut(unit).zip(old.chunks(unit)).zip(change.chunks(unit)) {
            let factor = AMPLITUDE * self.relative_error * (dot(old, old) / dot(change, change)).sqrt();
            let is_small = factor.is_finite() && factor > 1.0;
            is_magnified.push(is_small);
            if is_small {
                values.iter_mut().zip(change).for_each(|(value, change)| *value += (factor - 1.0) * change);
            }
        }
        let (mut bytes, rounded) = round_trip(self.kind, &magnified)?;

        // Systematic sampling: the chances are added up, and a block is taken each time that the sum passes one.
        let mut sum = fastrand::Rng::with_seed(seed).f32();
        for (index, (old, change)) in old.chunks(unit).zip(change.chunks(unit)).enumerate() {
            let moved: Vec<f32> = rounded[index * unit..].iter().zip(old).map(|(rounded, old)| rounded - old).collect();
            let (wanted, achieved) = (dot(change, change), dot(&moved, change));
            let chance = match is_magnified[index] {
                true if achieved > 0.0 => (wanted / achieved).min(MAX_CHANCE),
                false if wanted > 0.0 => 1.0,
                _ => 0.0,
            };
            sum += chance;
            if chance > 0.0 && sum >= 1.0 {
                sum -= 1.0;
            } else {
                let range = self.bytes(index * unit)..self.bytes(index * unit + old.len());
                bytes[range.clone()].copy_from_slice(&old_bytes[range]);
            }
        }
        Ok(bytes)
    }
}

/// The blocks for these values after a full search, and the values that they hold.
fn round_trip(kind: TensorType, values: &[f32]) -> Result<(Vec<u8>, Vec<f32>)> {
    let mut bytes = vec![0; values.len() / kind.block_values() * kind.block_bytes()];
    let mut rounded = vec![0.0; values.len()];
    quantize_weights(kind, values, Some(&vec![1.0; kind.block_values()]), &mut bytes)?;
    dequantize(kind, &bytes, &mut rounded)?;
    Ok((bytes, rounded))
}

/// Measured on values that are about normally distributed.
fn relative_error(kind: TensorType) -> Result<f32> {
    let mut random = fastrand::Rng::with_seed(0);
    let values: Vec<f32> = (0..TRIAL_VALUES).map(|_| (0..12).map(|_| random.f32() - 0.5).sum()).collect();
    let errors: Vec<f32> = round_trip(kind, &values)?.1.iter().zip(&values).map(|(a, b)| a - b).collect();
    Ok((dot(&errors, &errors) / dot(&values, &values)).sqrt())
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
