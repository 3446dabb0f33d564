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

pub(super) struct ImatrixCollector {
    /// The experts and the columns of each tensor.
    model_shapes: HashMap<String, (usize, usize)>,
    seen: HashMap<String, ActivationStats>,
}

impl Observer for ImatrixCollector {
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

impl ImatrixCollector {
    pub fn new(model: &Model) -> Self {
        let shapes = model.description().links().iter().filter_map(|link| {
            let experts = link.shape.iter().rev().skip(2).product();
            Some((link.tensor.clone(), (experts, *link.shape.last()?)))
        });
        Self { model_shapes: shapes.collect(), seen: HashMap::new() }
    }

    /// `corpus` is the text that it has seen.
    pub fn finish(self, corpus: &Corpus) -> Result<Imatrix> {
        let mut imatrix = Imatrix::new(&corpus.name, corpus.chunks.len(), corpus.chunks[0].len());
        for (name, ActivationStats { sums, counts }) in self.seen {
            let sums: Vec<f32> = sums.into_iter().map(|sum| sum as f32).collect();
            if !sums.iter().all(|sum| sum.is_finite()) {
                return Err(Error::NotFinite);
            }
            imatrix.insert(&name, sums, counts);
        }
        Ok(imatrix)
    }
}

/// Runs the corpus, and records the mean square of the activations for each column of each matrix, the LM head
/// included.
pub fn calibrate(model: &mut Model, corpus: &Corpus, progress: Progress) -> Result<Imatrix> {
    let mut collector = ImatrixCollector::new(model);
    for (done, chunk) in corpus.chunks.iter().enumerate() {
        progress(done, corpus.chunks.len());
        let mut sequence = model.sequence();
        model.forward_each(&mut [Feed::new(&mut sequence, chunk, Want::All)], Some(&mut collector), |_, _, _| {})?;
    }
    collector.finish(corpus)
}
