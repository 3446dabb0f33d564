//! Runs a model's graphs over one batch, on any back end.

use std::ops::Range;

use packwise_arch::{Description, Link};
use packwise_graph::{Boundary, BufferId, Graph, HostOp, Input, Op, Step};

use crate::Observer;
use crate::backend::Backend;
use crate::batch::{Batch, RowValues};

/// The last hidden states that pass from a model to its MTP block. Both have a row for each token of a call.
#[derive(Default)]
pub(crate) struct HiddenStates {
    /// For an MTP block, the main model's state before each token.
    pub inputs: Vec<f32>,
    pub outputs: Vec<f32>,
}

pub(crate) struct GraphRunner<'a, 'o> {
    pub backend: &'a mut dyn Backend,
    pub description: &'a Description,
    pub graph: &'a Graph,
    pub batch: &'a Batch,
    pub observer: Option<&'a mut (dyn Observer + 'o)>,
    pub hidden_states: Option<&'a mut HiddenStates>,
}

impl GraphRunner<'_, '_> {
    /// Runs the model up to its final norm. The graph's output is left with the batch's output rows only.
    ///
    /// If `should_pause` says so after a step, this returns the step to go on from. Until then the back end must run
    /// nothing else.
    pub fn run_model(&mut self, first_step: usize, should_pause: &dyn Fn() -> bool) -> Option<usize> {
        let (graph, batch) = (self.graph, self.batch);
        let needs_all_rows = self.observer.is_some() || self.hidden_states.is_some();
        if first_step == 0 {
            self.backend.begin(batch);
        }
        let mut next = first_step;
        while let Some(step) = graph.steps.get(next) {
            // An observer is shown the values between the steps.
            let fused = self.observer.is_none().then(|| self.backend.run_fused(graph, &graph.steps[next..])).flatten();
            match step.op {
                _ if fused.is_some() => {}
                Op::Host(HostOp::Boundary(Boundary::RowsIndependent)) if needs_all_rows => {}
                Op::Host(HostOp::Boundary(Boundary::RowsIndependent)) if batch.output_rows.is_empty() => return None,
                _ => self.run_any_step(step),
            }
            next += fused.unwrap_or(1);
            if should_pause() {
                return Some(next);
            }
        }
        if let Some(states) = &mut self.hidden_states {
            states.outputs.extend_from_slice(self.backend.read(graph.output));
        }
        if needs_all_rows {
            self.backend.keep_output_rows(batch, graph.output);
        }
        None
    }

    /// Runs one of the model's steps.
    pub fn run_any_step(&mut self, step: &Step) {
        match step.op {
            Op::Host(op) => self.run_host_step(op, step),
            _ => self.run_step(self.graph, step),
        }
    }

    /// Runs the head on some of the rows that [`Self::run_model`] left.
    pub fn run_head(&mut self, head: &Graph, rows: Range<usize>) {
        for step in &head.steps {
            match step.op {
                Op::Host(HostOp::Input(_)) => self.backend.copy_rows(self.graph.output, rows.clone(), step.outputs[0]),
                _ => self.run_step(head, step),
            }
        }
    }

    fn run_step(&mut self, graph: &Graph, step: &Step) {
        let links = self.description.links();
        let Some(observer) = self.observer.as_deref_mut() else {
            return self.backend.run(graph, step, self.batch, None);
        };
        if let Op::Matmul(linears) = &step.op {
            let rows = self.backend.read(step.inputs[0]);
            for linear in linears {
                // LoRA's matrices have no link.
                let Some(link) = links.get(linear.weight.0) else { continue };
                // The parts of a fused tensor all see the same rows, which count once.
                if linear.first_row + link.storage.first_row.unwrap_or(0) == 0 {
                    show_input(observer, link, None, rows);
                }
            }
        }
        self.backend.run(
            graph,
            step,
            self.batch,
            Some(&mut |stack, expert, rows| show_input(observer, &links[stack.0], Some(expert), rows)),
        );
    }

    fn run_host_step(&mut self, op: HostOp, step: &Step) {
        let width = self.description.blueprint().hidden;
        match op {
            HostOp::Boundary(Boundary::AfterLayers(layers)) => {
                if let Some(added) = layers.checked_sub(1).and_then(|layer| self.batch.deepstack.get(layer)) {
                    self.change_rows(step.inputs[0], added, |hidden, value| *hidden += value);
                }
                if let Some(observer) = &mut self.observer {
                    observer.stream(layers, self.backend.read(step.inputs[0]));
                }
                self.backend.begin_layer(layers, &step.inputs);
            }
            HostOp::Boundary(Boundary::RowsIndependent) => {
                step.inputs.iter().for_each(|&buffer| self.backend.keep_output_rows(self.batch, buffer));
            }
            HostOp::Input(Input::PreviousHidden) => {
                let states = self.hidden_states.as_ref().expect("an MTP block is given hidden states");
                let rows = &states.inputs[states.outputs.len()..][..self.batch.tokens.len() * width];
                self.backend.write(rows, width, step.outputs[0]);
            }
            HostOp::InsertEmbeddings => {
                self.change_rows(step.outputs[0], &self.batch.embeddings, |row, value| *row = value)
            }
            HostOp::Concat => self.concat(step.inputs[0], step.inputs[1], step.outputs[0]),
            HostOp::Input(Input::Hidden | Input::PerLayer | Input::PatchPositions) | HostOp::MaskPadding => {
                unreachable!("{op:?} occurs only in the graph of a part of a model")
            }
        }
    }

    fn change_rows(&mut self, buffer: BufferId, given: &RowValues, change: impl Fn(&mut f32, f32)) {
        if given.rows.is_empty() {
            return;
        }
        let width = self.description.blueprint().hidden;
        let mut hidden = self.backend.read(buffer).to_vec();
        // After a GPU's failure there are no rows, and the end of the batch reports it.
        hidden.resize(self.batch.tokens.len() * width, 0.0);
        for (&row, values) in given.rows.iter().zip(given.values.chunks_exact(width)) {
            hidden[row * width..].iter_mut().zip(values).for_each(|(hidden, &value)| change(hidden, value));
        }
        self.backend.write(&hidden, width, buffer);
    }

    fn concat(&mut self, left: BufferId, right: BufferId, output: BufferId) {
        let width = self.backend.width(left);
        let left = self.backend.read(left).to_vec();
        let mut joined = Vec::with_capacity(2 * left.len());
        for (left, right) in left.chunks_exact(width).zip(self.backend.read(right).chunks_exact(width)) {
            joined.extend_from_slice(left);
            joined.extend_from_slice(right);
        }
        self.backend.write(&joined, 2 * width, output);
    }
}

/// Shows the rows that the stored matrix multiplies.
fn show_input(observer: &mut dyn Observer, link: &Link, expert: Option<usize>, rows: &[f32]) {
    match &link.storage.fold {
        Some(fold) => observer.matmul_input(&link.tensor, expert, &fold.inputs(rows)),
        None => observer.matmul_input(&link.tensor, expert, rows),
    }
}
