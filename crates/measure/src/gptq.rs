//! Quantizes a model with error feedback (GPTQ), one layer at a time.
//!
//! The whole corpus passes through a layer of the unquantized model, which gives the Hessian of each of its matrices.
//! Those are then quantized and written to the journal. So memory holds one layer's work, and the corpus's hidden states.

use std::collections::{HashMap, HashSet};

use packwise_convert::{ConversionPlan, Source, Weight};
use packwise_engine::{Model, Observer, Options, StageValues};
use packwise_gguf::{Gguf, Metadata, Tensor, TensorType};
use packwise_kernels::{Cpu, Feedback, Hessian, ThreadPool};

use crate::{Corpus, Error, Journal, Progress, Result};

const TEXTS: &str = "gptq-hidden-states";

/// A tensor, and the index of one of its matrices.
type MatrixId = (String, usize);

/// The activations that one or more matrices multiply, as the Q, K and V projections do.
struct Input {
    hessian: Hessian,
    matrices: Vec<MatrixId>,
}

struct InputCollector<'a> {
    cpu: &'a mut Cpu,
    /// The length of a row of each tensor that is wanted.
    columns: HashMap<&'a str, usize>,
    inputs: Vec<Input>,
    input_of: HashMap<MatrixId, usize>,
    /// The rows that were added last, and to which input.
    latest: (Vec<f32>, usize),
}

impl Observer for InputCollector<'_> {
    fn matmul_input(&mut self, tensor: &str, expert: Option<usize>, rows: &[f32]) {
        let Some(&columns) = self.columns.get(tensor) else { return };
        let matrix = (tensor.to_owned(), expert.unwrap_or(0));
        let index = *self.input_of.entry(matrix.clone()).or_insert_with(|| {
            let (latest_rows, latest) = &self.latest;
            // Two experts may get the same tokens from one text, and not from the next.
            if latest_rows == rows && self.inputs[*latest].matrices[0].1 == matrix.1 {
                self.inputs[*latest].matrices.push(matrix.clone());
                return *latest;
            }
            self.inputs.push(Input { hessian: Hessian::new(columns), matrices: vec![matrix.clone()] });
            self.inputs.len() - 1
        });
        let input = &mut self.inputs[index];
        if input.matrices[0] == matrix {
            input.hessian.add(self.cpu, rows);
            rows.clone_into(&mut self.latest.0);
            self.latest.1 = index;
        }
    }
}

/// Gives `plan` its matrices quantized with error feedback. `file` is the source as a file that can be run.
///
/// What the text never reaches is left to the plan: tables, experts without tokens, and an MTP block.
pub fn gptq<'a>(
    (file, source): (&Gguf, &Source),
    plan: ConversionPlan<'a>,
    corpus: &Corpus,
    journal: &Journal,
    progress: Progress,
) -> Result<ConversionPlan<'a>> {
    let journal = journal.depending_on_corpus(corpus).depending_on(plan.tensors());
    let mut options = Options::default();
    options.threads = Some(plan.encoder().threads().get());
    let model = Model::load(file, &options)?;
    let mut cpu = Cpu::new(ThreadPool::shared(model.threads())?)?;
    let entry_name = |stage: usize| format!("gptq-{stage}");
    let resumed = journal.get_texts(TEXTS).and_then(|(stage, texts, _)| {
        Some(((0..stage).map(|stage| journal.get(&entry_name(stage))).collect::<Option<Vec<_>>>()?, texts))
    });
    let (mut entries, mut texts) =
        resumed.unwrap_or_else(|| (Vec::new(), vec![StageValues::new(); corpus.chunks.len()]));

    // Quantizing a stage takes about as long as running it on half of the text.
    let steps = corpus.chunks.len() * 3 / 2 + 1;
    for stage in entries.len()..model.stages() {
        let done: HashSet<&str> =
            entries.iter().flat_map(|entry| entry.tensors()).map(|tensor| tensor.name()).collect();
        let planned = source.weights().iter().zip(plan.tensors());
        let wanted = planned.filter(|(weight, info)| {
            Feedback::supports(info.kind()) && info.kind() != weight.info().kind() && !done.contains(info.name())
        });
        let columns = wanted.map(|(_, info)| (info.name(), info.row_len())).collect();
        let mut collector = InputCollector {
            cpu: &mut cpu,
            columns,
            inputs: Vec::new(),
            input_of: HashMap::new(),
            latest: Default::default(),
        };
        let mut stage_model =
            Model::load(&file.with_tensors(at_eight_bits(source, &plan, &model.stage_tensors(stage))?), &options)?;
        for (index, (tokens, values)) in corpus.chunks.iter().zip(&mut texts).enumerate() {
            progress(stage * steps + index, model.stages() * steps);
            *values = stage_model.run_stage(stage, (tokens, values), Some(&mut collector), &mut |_| {})?;
            if !values.iter().take(1).flatten().all(|value| value.is_finite()) {
                return Err(Error::NotFinite);
            }
        }
        drop(stage_model);
        let inputs = collector.inputs;
        let tensors = quantize_matrices(&mut cpu, source, &plan, inputs)?;
        entries.push(journal.put(&entry_name(stage), Metadata::new(), &tensors)?);
        journal.put_texts(TEXTS, stage + 1, &texts, Metadata::new())?;
        model.release_stage(stage);
    }
    Ok(plan.with_tensors(entries.iter().flat_map(|entry| entry.tensors()).cloned()))
}

/// The float matrices among `names` as Q8_0, which runs three times as fast and gives nearly the same activations.
fn at_eight_bits(source: &Source, plan: &ConversionPlan, names: &[String]) -> Result<Vec<Tensor>> {
    let is_wanted = |weight: &&Weight| {
        let info = weight.info();
        let is_float_matrix = weight.fixed_kind().is_none() && info.kind().block_values() == 1;
        let is_in_a_layer = info.name().starts_with("blk.") && names.iter().any(|name| name == info.name());
        is_float_matrix && is_in_a_layer && TensorType::Q8_0.row_bytes(info.row_len()).is_some()
    };
    source
        .weights()
        .iter()
        .filter(is_wanted)
        .map(|weight| Ok(plan.encoder().tensor(weight, TensorType::Q8_0)?))
        .collect()
}

/// The tensors that these inputs belong to, in their planned types.
fn quantize_matrices(cpu: &mut Cpu, source: &Source, plan: &ConversionPlan, inputs: Vec<Input>) -> Result<Vec<Tensor>> {
    let index_of: HashMap<&str, usize> = plan.tensors().iter().map(|info| info.name()).zip(0..).collect();
    let mut blocks: HashMap<MatrixId, Vec<u8>> = HashMap::new();
    let mut reached = Vec::new();
    for Input { hessian, matrices } in inputs {
        let Some(feedback) = hessian.factor(cpu) else { continue };
        for (name, matrix) in matrices {
            let index = index_of[name.as_str()];
            let kind = plan.tensors()[index].kind();
            let bytes = source.weights()[index].quantize_with_feedback(matrix, kind, cpu, &feedback)?;
            blocks.insert((name, matrix), bytes);
            reached.push(index);
        }
    }
    reached.sort_unstable();
    reached.dedup();
    let assemble = |index: usize| {
        let (weight, info) = (&source.weights()[index], &plan.tensors()[index]);
        Ok(plan
            .encoder()
            .tensor_from(weight, info.kind(), |matrix| blocks.remove(&(info.name().to_owned(), matrix)))?)
    };
    reached.into_iter().map(assemble).collect()
}
