//! Runs a transformers module, with all its submodules, as one call of the model's own graph.
//!
//! Once a layer's weights have streamed through the processor's caches, every line of Python runs cold. So a module's
//! graph is bound to its parameters once, and each call then passes only activations and state. The binding points at
//! the parameters' own memory, so changes made in place take effect at once.

mod sites;
mod state;
mod weights;

use std::cell::RefCell;

use packwise_graph::cpu::{Activations, CHUNK_ROWS, Executor, Workspace};
use packwise_graph::{Graph, HostOp, Input, Op, lower};
use packwise_kernels::Cpu;
use pyo3::prelude::*;

use self::sites::Mixer;
pub use self::sites::{FusionSite, fusion_sites};
use self::state::{CallInputs, TorchState};
use self::weights::TorchWeights;
use crate::experts::NamedActivation;
use crate::tensor::{KEPT_VALUES, Tensor};
use crate::worker;

/// A module's graphs, bound to its parameters.
#[pyclass(frozen)]
pub struct FusedModule {
    /// Each one's output is the next one's input.
    graphs: Vec<Graph>,
    weights: TorchWeights,
    /// The width of a row. An activation function takes any.
    width: Option<usize>,
    mixer: Option<Mixer>,
    per_layer_width: Option<usize>,
    exact: bool,
}

#[pymethods]
impl FusedModule {
    #[staticmethod]
    fn activation(activation: NamedActivation) -> Self {
        let (graphs, weights) = (vec![lower::activation(activation.0)], TorchWeights::default());
        Self { graphs, weights, width: None, mixer: None, per_layer_width: None, exact: false }
    }
}

#[derive(Default)]
struct Scratch {
    workspace: Workspace,
    /// What passes from one graph to the next.
    hidden: Activations,
    chunk: Activations,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

/// Passes `x` through one module after another. It is `[batch, tokens, width]` if any of them mixes tokens.
#[pyfunction]
pub fn run_fused(
    py: Python,
    x: Tensor,
    mut calls: Vec<(Py<FusedModule>, CallInputs)>,
    mut out: Tensor,
) -> PyResult<()> {
    ensure!(out.shape == x.shape, "the output must have the input's shape");
    if x.len() == 0 {
        return Ok(());
    }
    let (width, batches) = (x.width(), if x.shape.len() > 1 { x.shape[0] } else { 1 });
    let tokens = x.len() / width / batches;
    for (module, _) in &calls {
        let expected = module.get().width.unwrap_or(width);
        ensure!(width == expected, "the input is {:?}, but the module takes rows of {expected}", x.shape);
    }
    worker::run(py, false, |cpu| {
        SCRATCH.with_borrow_mut(|scratch| {
            scratch.hidden.set(&x.floats()?, width);
            for (module, inputs) in &mut calls {
                let module = module.get();
                let mut state = TorchState::new(module, inputs, [batches, tokens])?;
                cpu.set_exact(module.exact);
                module.graphs.iter().for_each(|graph| module.run(cpu, graph, &mut state, scratch));
                state.finish();
            }
            out.set_floats(&scratch.hidden)?;
            let buffers = scratch.workspace.buffers.iter_mut().chain([&mut scratch.hidden]);
            buffers.for_each(|buffer| buffer.free_if_larger(KEPT_VALUES));
            Ok(())
        })
    })
}

impl FusedModule {
    /// Replaces `scratch.hidden` with the graph's result.
    fn run(&self, cpu: &mut Cpu, graph: &Graph, state: &mut TorchState, scratch: &mut Scratch) {
        let Scratch { workspace, hidden, chunk } = scratch;
        if graph.mixes_tokens() || hidden.rows() <= CHUNK_ROWS {
            return self.run_rows(cpu, graph, state, workspace, hidden, 0);
        }
        let width = hidden.width();
        for (index, rows) in hidden.chunks_mut(CHUNK_ROWS * width).enumerate() {
            chunk.set(rows, width);
            self.run_rows(cpu, graph, state, workspace, chunk, index * CHUNK_ROWS);
            rows.copy_from_slice(chunk);
        }
    }

    /// `x` holds the call's rows from `first_row` on. It trades memory with the graph's input, and then with its output.
    fn run_rows(
        &self,
        cpu: &mut Cpu,
        graph: &Graph,
        state: &mut TorchState,
        workspace: &mut Workspace,
        x: &mut Activations,
        first_row: usize,
    ) {
        let rows = first_row..first_row + x.rows();
        workspace.buffers.reserve(graph.buffers);
        for step in &graph.steps {
            let Op::Host(op) = step.op else {
                Executor { cpu, workspace, weights: &self.weights, sequences: state }.run(graph, step, None);
                continue;
            };
            let output = &mut workspace.buffers[step.outputs[0]];
            match op {
                HostOp::Input(Input::Hidden) => std::mem::swap(output, x),
                HostOp::Input(Input::PerLayer) => state.per_layer_input(rows.clone(), output),
                HostOp::MaskPadding => state.mask_padding(output),
                _ => unreachable!("{op:?} occurs only in the graph of a whole model"),
            }
        }
        std::mem::swap(&mut workspace.buffers[graph.output], x);
    }
}
