//! Measures an importance matrix (imatrix).

use std::collections::HashMap;

use packwise_convert::Imatrix;
use packwise_engine::{Feed, Model, Observer, Want};

use crate::{Corpus, Error, Progress, Result};

/// For one weight: the sum of squared activations for each column, and the number of rows that each expert saw.
struct ActivationStats {
    sums: Vec<f64>,
    counts: Vec<f32>,
}

struct ImatrixCollector<'a> {
    model_shapes: HashMap<&'a str, (usize, usize)>,
    seen: HashMap<String, ActivationStats>,
}

impl Observer for ImatrixCollector<'_> {
    fn matmul_input(&mut self, tensor: &str, expert: Option<usize>, rows: &[f32]) {
        let ((experts, columns), expert) = (self.model_shapes[tensor], expert.unwrap_or(0));
        let empty = || ActivationStats { sums: vec![0.0; experts * columns], counts: vec![0.0; experts] };
        let stats = self.seen.entry(tensor.to_owned()).or_insert_with(empty);
        for row in rows.chunks_exact(columns) {
            for (sum, value) in stats.sums[expert * columns..].iter_mut().zip(row) {
                *sum += f64::from(value * value);
            }
        }
        stats.counts[expert] += (rows.len() / columns) as f32;
    }
}

/// Runs the corpus, and records the mean square of the activations for each column of each matrix, the LM head
/// included.
pub fn calibrate(model: &mut Model, corpus: &Corpus, progress: Progress) -> Result<Imatrix> {
    let links = model.description().links().to_vec();
    let shapes = links.iter().filter_map(|link| {
        let experts = link.shape.iter().rev().skip(2).product();
        Some((link.tensor.as_str(), (experts, *link.shape.last()?)))
    });
    let mut collector = ImatrixCollector { model_shapes: shapes.collect(), seen: HashMap::new() };
    for (done, chunk) in corpus.chunks.iter().enumerate() {
        progress(done, corpus.chunks.len());
        let mut sequence = model.sequence();
        model.forward_each(&mut [Feed::new(&mut sequence, chunk, Want::All)], Some(&mut collector), |_, _, _| {})?;
    }
    let mut imatrix = Imatrix::new(&corpus.name, corpus.chunks.len(), corpus.chunks[0].len());
    for (name, ActivationStats { sums, counts }) in collector.seen {
        let sums: Vec<f32> = sums.into_iter().map(|sum| sum as f32).collect();
        if !sums.iter().all(|sum| sum.is_finite()) {
            return Err(Error::NotFinite);
        }
        imatrix.insert(&name, sums, counts);
    }
    Ok(imatrix)
}
