//! Measures the directions in which the activations of some matrices are largest.

use std::collections::HashMap;
use std::num::NonZeroUsize;

use packwise_convert::{Directions, DirectionsByMatrix};
use packwise_engine::{Model, Observer, Options, StageValues};
use packwise_gguf::Gguf;

use crate::{Calibration, Corpus, Error, Result, Text};

struct DirectionCollector<'a> {
    /// The length of a row of each tensor that is wanted.
    columns: HashMap<&'a str, usize>,
    seen: DirectionsByMatrix,
}

impl Observer for DirectionCollector<'_> {
    fn matmul_input(&mut self, tensor: &str, expert: Option<usize>, rows: &[f32]) {
        if let Some(&columns) = self.columns.get(tensor) {
            let matrix = (tensor.to_owned(), expert.unwrap_or(0));
            self.seen.entry(matrix).or_insert_with(|| Directions::new(columns)).add(rows);
        }
    }
}

/// Runs the built-in text, and gives the directions for each matrix of these tensors that it reaches. It needs no logits.
///
/// `should_stop` is asked before each layer, and ends the work with what has been seen so far.
pub fn directions(
    file: &Gguf,
    tensors: &[&str],
    threads: NonZeroUsize,
    should_stop: &mut dyn FnMut() -> bool,
) -> Result<DirectionsByMatrix> {
    let mut options = Options::default();
    options.threads = Some(threads.get());
    let mut model = Model::load(file, &options)?;
    let corpus = Corpus::all(file, &Text::built_in(), Calibration::CHUNK_TOKENS.min(model.context()))?;
    let columns = tensors.iter().filter_map(|&name| Some((name, file.tensor(name)?.row_len()))).collect();
    let mut collector = DirectionCollector { columns, seen: HashMap::new() };

    let is_wanted = |&stage: &usize| model.stage_tensors(stage).iter().any(|name| tensors.contains(&name.as_str()));
    let stages = (0..model.stages()).rfind(is_wanted).map_or(0, |last| last + 1);
    let mut texts = vec![StageValues::new(); corpus.chunks.len()];
    for stage in (0..stages).take_while(|_| !should_stop()) {
        for (tokens, values) in corpus.chunks.iter().zip(&mut texts) {
            *values = model.run_stage(stage, (tokens, values), Some(&mut collector), &mut |_| {})?;
        }
        model.release_stage(stage);
    }
    if collector.seen.values().all(Directions::is_finite) { Ok(collector.seen) } else { Err(Error::NotFinite) }
}
