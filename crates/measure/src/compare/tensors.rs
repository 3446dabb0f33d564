//! Each tensor's error against what its type should give, and a diagnosis where it is too large.

use std::ops::Range;

use packwise_arch::{Description, Link};
use packwise_convert::floats;
use packwise_gguf::{Gguf, Tensor, TensorType};
use packwise_kernels::{dequantize, quantize_weights};
use serde::Serialize;

use super::Difference;
use crate::Result;

const SLAB_VALUES: usize = 1 << 18;
const SAMPLE_ROWS: usize = 64;
/// Other quantizers are a little worse than ours, and an imatrix deliberately trades away unweighted error.
const TOLERANCE: f64 = 3.0;
/// A tensor may have passed through BF16 on its way.
const MIN_ERROR_LIMIT: f64 = 0.005;
/// Zeros would be an error of 1.
const MAX_ERROR_LIMIT: f64 = 0.9;
/// How far apart two rows may lie for a reordering to be recognised. It covers the largest attention head.
const REORDER_REACH: usize = 512;

/// Errors are root mean squares, relative to the reference tensor's.
#[derive(Debug, Serialize)]
pub(crate) struct TensorError {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub reference_type: &'static str,
    pub error: f64,
    pub expected_error: f64,
    pub fault: bool,
    /// The tensor's name in both files, if they store it in the same way, so that one's can stand in for the other's.
    #[serde(skip)]
    pub interchangeable: Option<String>,
}

/// A link's tensor, or its part of a fused one.
struct Stored<'a> {
    link: &'a Link,
    tensor: Tensor,
}

impl Stored<'_> {
    /// The weights that these rows stand for.
    fn weights(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let mut values = floats(&self.tensor.slice_rows(rows.clone()))?;
        if self.link.storage.is_encoded() {
            let expert_rows = self.link.shape[self.link.shape.len() - 2];
            for (row, values) in rows.zip(values.chunks_exact_mut(self.tensor.row_len())) {
                self.link.storage.decode(values, row / expert_rows);
            }
        }
        Ok(values)
    }

    /// The weights of evenly spaced rows.
    fn sample(&self) -> Result<Vec<f32>> {
        let (mut values, rows) = (Vec::new(), self.tensor.rows());
        for row in (0..rows).step_by(rows.div_ceil(SAMPLE_ROWS).max(1)) {
            values.extend(self.weights(row..row + 1)?);
        }
        Ok(values)
    }
}

struct Pair<'a> {
    a: Stored<'a>,
    b: Stored<'a>,
    /// The largest error that is not a fault.
    limit: f64,
}

/// Sums over the values `a` of the reference and `b` of the candidate, with `d = b - a`.
#[derive(Default)]
struct Moments {
    count: f64,
    aa: f64,
    d: f64,
    dd: f64,
    ad: f64,
}

impl Moments {
    fn add(&mut self, a: &[f32], b: &[f32]) {
        self.count += a.len() as f64;
        for (&a, &b) in a.iter().zip(b) {
            let (a, d) = (f64::from(a), f64::from(b) - f64::from(a));
            (self.aa, self.d, self.dd, self.ad) = (self.aa + a * a, self.d + d, self.dd + d * d, self.ad + a * d);
        }
    }

    fn of(a: &[f32], b: &[f32]) -> Self {
        let mut moments = Self::default();
        moments.add(a, b);
        moments
    }

    fn error(&self) -> f64 {
        self.relative(self.dd)
    }

    fn relative(&self, squares: f64) -> f64 {
        (squares.abs() / (self.aa + 1e-30)).sqrt()
    }
}

pub(super) fn compare(
    sides: [(&Gguf, &Description); 2],
    differences: &mut Vec<Difference>,
) -> Result<Vec<TensorError>> {
    let (mut errors, mut faulty) = (Vec::new(), Vec::new());
    for (name, a, b) in pair_up(sides, differences) {
        let (rows, step) = (a.tensor.rows(), SLAB_VALUES.div_ceil(a.tensor.row_len()));
        let mut moments = Moments::default();
        for rows in (0..rows).step_by(step).map(|start| start..rows.min(start + step)) {
            moments.add(&a.weights(rows.clone())?, &b.weights(rows)?);
        }
        let (error, expected_error) = (moments.error(), expected_error(&a, b.tensor.kind())?);
        let limit = (TOLERANCE * expected_error).clamp(MIN_ERROR_LIMIT, MAX_ERROR_LIMIT);
        let (kind, reference_type) = (b.tensor.kind().name(), a.tensor.kind().name());
        let fault = error.is_nan() || error > limit;
        let interchangeable = (a.link.storage == b.link.storage).then(|| a.link.tensor.clone());
        if fault {
            faulty.push((errors.len(), Pair { a, b, limit }, moments));
        }
        let name = name.to_owned();
        errors.push(TensorError { name, kind, reference_type, error, expected_error, fault, interchangeable });
    }
    for (index, pair, moments) in &faulty {
        let TensorError { name, kind, error, expected_error, .. } = &errors[*index];
        let cause = diagnose(pair, moments, faulty.iter().map(|(_, other, _)| &other.a))?;
        let detail = format!("{cause} (its error is {error:.3}, where {kind} should give {expected_error:.3})");
        differences.push(Difference::fault("tensor", name, detail));
    }
    Ok(errors)
}

/// The tensors that play the same part on both sides. A tied head is the embedding table.
fn pair_up<'a>(
    [(a_file, a), (b_file, b)]: [(&'a Gguf, &'a Description); 2],
    differences: &mut Vec<Difference>,
) -> Vec<(&'a str, Stored<'a>, Stored<'a>)> {
    let find = |file: &Gguf, side: &'a Description, wanted: &Link| {
        let named = |name: &str| side.links().iter().find(|link| link.usual_name() == name);
        let tied = || named("token_embd.weight").filter(|_| wanted.tensor == "output.weight");
        named(wanted.usual_name()).or_else(tied).map(|link| Stored { link, tensor: link.stored(file) })
    };
    let only_here =
        b.links().iter().filter(|link| a.links().iter().all(|other| other.usual_name() != link.usual_name()));
    let (mut pairs, is_tower) = (Vec::new(), a.tower().is_some());
    for link in a.links().iter().chain(only_here) {
        let name = link.usual_name();
        let both_have = [a, b].iter().all(|side| side.links().iter().any(|other| other.parameter == link.parameter));
        let size = |stored: &Stored| (stored.tensor.row_len(), stored.tensor.rows());
        match (find(a_file, a, link), find(b_file, b, link)) {
            // Ollama arranges a few of a tower's tensors in another way than llama.cpp does.
            (Some(a), Some(b)) if is_tower && a.link.transform != b.link.transform => {
                differences.push(Difference::note("tensor", name, "arranged in another way, so not compared"));
            }
            (Some(a), Some(b)) if size(&a) == size(&b) => pairs.push((name, a, b)),
            (Some(a), Some(b)) => {
                let detail =
                    format!("its shape is {:?}, and the reference's is {:?}", b.tensor.dims(), a.tensor.dims());
                differences.push(Difference::fault("tensor", name, detail));
            }
            _ if both_have => differences.push(Difference::note("tensor", name, "fused on one side, so not compared")),
            (Some(_), _) => differences.push(Difference::fault("tensor", name, "it is missing")),
            (None, _) => differences.push(Difference::fault("tensor", name, "the reference has no such tensor")),
        }
    }
    pairs
}

/// The error of our own quantizer on some of the reference's rows, together with the reference's own.
fn expected_error(reference: &Stored, kind: TensorType) -> Result<f64> {
    // What a good quantizer leaves of normally distributed values, for types that we cannot write or try.
    let typical = |kind: TensorType| match kind.block_values() {
        1 if kind == TensorType::F8_E4M3 => 0.027,
        1 => 0.0,
        values => 1.7 * (-8.0 * kind.block_bytes() as f64 / values as f64).exp2(),
    };
    let (values, reference) = (reference.sample()?, &reference.tensor);
    let mut packed = vec![0; values.len() / kind.block_values() * kind.block_bytes()];
    let mut restored = vec![0.0; values.len()];
    let tried =
        quantize_weights(kind, &values, None, &mut packed).and_then(|()| dequantize(kind, &packed, &mut restored));
    let own = match tried {
        Ok(()) if reference.kind().block_values() == 1 => Moments::of(&values, &restored).error(),
        _ => typical(kind),
    };
    Ok(own.hypot(typical(reference.kind())))
}

fn diagnose<'a>(pair: &Pair, moments: &Moments, others: impl Iterator<Item = &'a Stored<'a>>) -> Result<String> {
    let (Pair { a, b, limit }, Moments { count, aa, d, dd, ad }) = (pair, moments);
    if !dd.is_finite() {
        return Ok("it holds NaN or infinity".into());
    }
    if dd - d * d / count < 0.01 * dd {
        let hint = if ((d / count).abs() - 1.0).abs() < 0.02 { ": a norm that is off by one" } else { "" };
        return Ok(format!("every value is off by {:+.3}{hint}", d / count));
    }
    let factor = 1.0 + ad / aa;
    if moments.relative(dd - ad * ad / aa) <= limit * factor.abs() {
        return Ok(format!("it is scaled by {factor:.3}"));
    }
    let (ours, name) = (b.sample()?, a.link.usual_name());
    for other in others.filter(|other| other.link.shape == a.link.shape && other.link.usual_name() != name) {
        if Moments::of(&other.sample()?, &ours).error() <= *limit {
            return Ok(format!("it holds the values of {}: the tensors are swapped", other.link.usual_name()));
        }
    }
    if rows_are_reordered(pair)? {
        let is_q_or_k = ["attn_q.", "attn_k."].iter().any(|part| name.contains(part));
        let hint = if is_q_or_k { ": the Q/K RoPE permutation is missing, or was applied twice" } else { "" };
        return Ok(format!("its rows are permuted{hint}"));
    }
    Ok("its values differ from the reference's".into())
}

fn rows_are_reordered(Pair { a, b, limit }: &Pair) -> Result<bool> {
    let (width, limit) = (a.tensor.row_len(), *limit);
    let first = |stored: &Stored, rows: usize| stored.weights(0..stored.tensor.rows().min(rows));
    let (theirs, ours) = (first(a, REORDER_REACH)?, first(b, 8)?);
    let find_row = |row: &[f32]| theirs.chunks_exact(width).position(|other| Moments::of(other, row).error() <= limit);
    let positions: Option<Vec<usize>> = ours.chunks_exact(width).map(find_row).collect();
    Ok(positions.is_some_and(|positions| !positions.iter().copied().eq(0..positions.len())))
}
