//! Runs a model one stage at a time, so that calibration can take all its texts through a layer before the next.
//!
//! The stages are the embedding, each layer, and the head with the final norm. Nothing is kept in the model between
//! calls, so a text may go on in another model of the same shape.

use std::ops::Range;

use packwise_graph::{Boundary, HostOp, Op, Step};

use super::forward::LOGIT_ROWS;
use super::{Feed, Model, Want};
use crate::runner::GraphRunner;
use crate::{Error, Observer, Result};

/// What a text's earlier stages leave for the later ones: the residual stream first, then any other live buffers, and
/// the keys and values that later layers share. Each has a row for each token. It is empty before the first stage.
pub type StageValues = Vec<Vec<f32>>;

#[doc(hidden)]
impl Model {
    pub fn stages(&self) -> usize {
        self.description.blueprint().layers.len() + 2
    }

    /// The names of the tensors that a stage reads.
    pub fn stage_tensors(&self, stage: usize) -> Vec<String> {
        let head = self.head.iter().filter(|_| stage + 1 == self.stages()).flat_map(|head| &head.steps);
        let ids = self.graph.steps[self.stage_steps(stage)].iter().chain(head).flat_map(|step| step.op.tensors());
        let mut names: Vec<String> =
            ids.filter_map(|id| Some(self.description.links().get(id.0)?.tensor.clone())).collect();
        names.sort();
        names.dedup();
        names
    }

    /// Lets the system take a stage's weights out of memory.
    pub fn release_stage(&self, stage: usize) {
        self.stage_tensors(stage).iter().filter_map(|name| self.file.tensor(name)).for_each(|tensor| tensor.release());
    }

    /// Takes a whole text through one stage. The last passes each token's logits to `receive`, and returns nothing.
    pub fn run_stage(
        &mut self,
        stage: usize,
        (tokens, before): (&[u32], &StageValues),
        observer: Option<&mut (dyn Observer + '_)>,
        receive: &mut dyn FnMut(&[f32]),
    ) -> Result<StageValues> {
        if tokens.is_empty() {
            return Err(Error::NoTokens);
        }
        self.check(0, tokens, Want::All)?;
        let mut sequence = self.sequence();
        self.batch.clear();
        self.output_tokens.clear();
        self.add_to_batch(0, &mut Feed::new(&mut sequence, tokens, Want::All), 0..tokens.len());

        let (range, shared_writes) = (self.stage_steps(stage), self.shared_kv_writes());
        let (is_last, vocabulary) = (stage + 1 == self.stages(), self.vocabulary());
        let (graph, steps) = (&self.graph, &self.graph.steps);
        let backend = self.backend.as_mut();
        backend.begin(&self.batch);
        let mut runner = GraphRunner {
            backend,
            description: &self.description,
            graph,
            batch: &self.batch,
            observer,
            hidden_states: None,
        };

        let live = range.start.checked_sub(1).map_or(&[][..], |boundary| &steps[boundary].inputs);
        let (live_values, shared_values) = before.split_at(live.len());
        let mut shared = shared_values.iter();
        for step in shared_writes.iter().filter(|&&index| index < range.start).map(|&index| &steps[index]) {
            for (&buffer, values) in step.inputs.iter().zip(&mut shared) {
                runner.backend.write(values, values.len() / tokens.len(), buffer);
            }
            runner.run_any_step(step);
        }
        for (&buffer, values) in live.iter().zip(live_values) {
            runner.backend.write(values, values.len() / tokens.len(), buffer);
        }

        let mut shared = shared_values.to_vec();
        for index in range.clone() {
            if shared_writes.contains(&index) {
                shared.extend(read_inputs(&mut runner, &steps[index]));
            }
            runner.run_any_step(&steps[index]);
        }
        let mut after = Vec::new();
        if !is_last {
            after = read_inputs(&mut runner, &steps[range.end - 1]);
            after.extend(shared);
        } else if let Some(head) = &self.head {
            for first in (0..tokens.len()).step_by(LOGIT_ROWS) {
                runner.run_head(head, first..tokens.len().min(first + LOGIT_ROWS));
                runner.backend.read(head.output).chunks_exact(vocabulary).for_each(&mut *receive);
            }
        }
        self.end_batch().map(|()| after)
    }

    /// Each stage but the last ends with a boundary, which lists the live buffers.
    fn stage_steps(&self, stage: usize) -> Range<usize> {
        let end_of = |stage: usize| {
            let is_end =
                |step: &Step| matches!(step.op, Op::Host(HostOp::Boundary(at)) if at == Boundary::AfterLayers(stage));
            self.graph.steps.iter().position(is_end).map_or(self.graph.steps.len(), |index| index + 1)
        };
        stage.checked_sub(1).map_or(0, end_of)..end_of(stage)
    }

    /// The steps that write a KV cache which more than one attention step reads.
    fn shared_kv_writes(&self) -> Vec<usize> {
        let steps = &self.graph.steps;
        let readers =
            |cache| steps.iter().filter(|step| matches!(step.op, Op::Attention(op) if op.cache == cache)).count();
        (0..steps.len()).filter(|&index| matches!(steps[index].op, Op::WriteKv(cache) if readers(cache) > 1)).collect()
    }
}

fn read_inputs(runner: &mut GraphRunner, step: &Step) -> StageValues {
    step.inputs.iter().map(|&buffer| runner.backend.read(buffer).to_vec()).collect()
}
