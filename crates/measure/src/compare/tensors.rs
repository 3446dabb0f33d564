//! Each tensor's error against what its type should give, and a diagnosis where it is too large.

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
}

struct Pair<'a> {
    a: &'a Tensor,
    b: &'a Tensor,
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
        let (mut moments, step) = (Moments::default(), SLAB_VALUES.div_ceil(a.row_len()));
        for rows in (0..a.rows()).step_by(step).map(|start| start..a.rows().min(start + step)) {
            moments.add(&floats(&a.slice_rows(rows.clone()))?, &floats(&b.slice_rows(rows))?);
        }
        let (error, expected_error) = (moments.error(), expected_error(a, b.kind())?);
        let limit = (TOLERANCE * expected_error).clamp(MIN_ERROR_LIMIT, MAX_ERROR_LIMIT);
        let (kind, reference_type, fault) = (b.kind().name(), a.kind().name(), error.is_nan() || error > limit);
        if fault {
            faulty.push((errors.len(), Pair { a, b, limit }, moments));
        }
        errors.push(TensorError { name: name.to_owned(), kind, reference_type, error, expected_error, fault });
    }
    for (index, pair, moments) in &faulty {
        let TensorError { name, kind, error, expected_error, .. } = &errors[*index];
        let cause = diagnose(pair, moments, faulty.iter().map(|(_, other, _)| other.a))?;
        let detail = format!("{cause} (its error is {error:.3}, where {kind} should give {expected_error:.3})");
        differences.push(Difference::fault("tensor", name, detail));
    }
    Ok(errors)
}

/// The tensors that play the same part on both sides. A tied head is the embedding table.
fn pair_up<'a>(
    [(a_file, a), (b_file, b)]: [(&'a Gguf, &'a Description); 2],
    differences: &mut Vec<Difference>,
) -> Vec<(&'a str, &'a Tensor, &'a Tensor)> {
    let find = |file: &'a Gguf, side: &Description, wanted: &Link| {
        let twin = |link: &&Link| link.parameter == wanted.parameter && link.transform == wanted.transform;
        let tied = (wanted.tensor == "output.weight").then_some("token_embd.weight");
        let name = side.links().iter().find(twin).map(|link| link.tensor.as_str());
        file.tensor(&wanted.tensor).or_else(|| file.tensor(name.or(tied)?))
    };
    let only_here = b.links().iter().filter(|link| a.links().iter().all(|other| other.tensor != link.tensor));
    let mut pairs = Vec::new();
    for link in a.links().iter().chain(only_here) {
        let name = link.tensor.as_str();
        let both_have = [a, b].iter().all(|side| side.links().iter().any(|other| other.parameter == link.parameter));
        match (find(a_file, a, link), find(b_file, b, link)) {
            (Some(a), Some(b)) if (a.row_len(), a.rows()) == (b.row_len(), b.rows()) => pairs.push((name, a, b)),
            (Some(a), Some(b)) => {
                let detail = format!("its shape is {:?}, and the reference's is {:?}", b.dims(), a.dims());
                differences.push(Difference::fault("tensor", name, detail));
            }
            _ if both_have => differences.push(Difference::note("tensor", name, "fused on one side, so not compared")),
            (Some(_), _) => differences.push(Difference::fault("tensor", name, "it is missing")),
            (None, _) => differences.push(Difference::fault("tensor", name, "the reference has no such tensor")),
        }
    }
    pairs
}

/// Evenly spaced rows.
fn sample(tensor: &Tensor) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    for row in (0..tensor.rows()).step_by(tensor.rows().div_ceil(SAMPLE_ROWS).max(1)) {
        values.extend(floats(&tensor.slice_rows(row..row + 1))?);
    }
    Ok(values)
}

/// The error of our own quantizer on some of the reference's rows, together with the reference's own.
fn expected_error(reference: &Tensor, kind: TensorType) -> Result<f64> {
    // What a good quantizer leaves of normally distributed values, for types that we cannot write or try.
    let typical = |kind: TensorType| match kind.block_values() {
        1 if kind == TensorType::F8_E4M3 => 0.027,
        1 => 0.0,
        values => 1.7 * (-8.0 * kind.block_bytes() as f64 / values as f64).exp2(),
    };
    let values = sample(reference)?;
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

fn diagnose<'a>(pair: &Pair, moments: &Moments, others: impl Iterator<Item = &'a Tensor>) -> Result<String> {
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
    let ours = sample(b)?;
    for other in others.filter(|other| other.dims() == a.dims() && other.name() != a.name()) {
        if Moments::of(&sample(other)?, &ours).error() <= *limit {
            return Ok(format!("it holds the values of {}: the tensors are swapped", other.name()));
        }
    }
    if rows_are_reordered(pair)? {
        let is_q_or_k = ["attn_q.", "attn_k."].iter().any(|part| a.name().contains(part));
        let hint = if is_q_or_k { ": the Q/K RoPE permutation is missing, or was applied twice" } else { "" };
        return Ok(format!("its rows are permuted{hint}"));
    }
    Ok("its values differ from the reference's".into())
}

fn rows_are_reordered(&Pair { a, b, limit }: &Pair) -> Result<bool> {
    let first = |tensor: &Tensor, rows: usize| floats(&tensor.slice_rows(0..tensor.rows().min(rows)));
    let (theirs, ours) = (first(a, REORDER_REACH)?, first(b, 8)?);
    let find_row =
        |row: &[f32]| theirs.chunks_exact(a.row_len()).position(|other| Moments::of(other, row).error() <= limit);
    let positions: Option<Vec<usize>> = ours.chunks_exact(a.row_len()).map(find_row).collect();
    Ok(positions.is_some_and(|positions| !positions.iter().copied().eq(0..positions.len())))
}
