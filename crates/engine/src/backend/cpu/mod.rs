//! The CPU back end: the graph's CPU executor, with weights in the mapped file and a paged KV cache.

mod cache;
mod weights;

use std::ops::Range;

use packwise_arch::blueprint::TensorId;
use packwise_graph::cpu::{Executor, ExpertObserver, Weights, Workspace};
use packwise_graph::{BufferId, Graph, Op, RowIndex, Step};
use packwise_kernels::{AlignedBuffer, Cpu, ThreadPool};

use self::cache::CpuCache;
pub(crate) use self::weights::MappedWeights;
use super::{Backend, Program};
use crate::batch::Batch;
use crate::{Options, Result};

pub(super) struct CpuBackend {
    cpu: Cpu,
    weights: MappedWeights,
    workspace: Workspace,
    cache: CpuCache,
}

impl CpuBackend {
    pub fn new(program: &Program, options: &Options) -> Result<Self> {
        let weights = MappedWeights::new(program.file, program.description, program.steps())?;
        let mut cpu = Cpu::new(ThreadPool::shared(options.threads.unwrap_or_else(ThreadPool::default_threads))?)?;
        cpu.set_exact(options.exact);
        let mut workspace = Workspace::default();
        workspace.buffers.reserve(program.buffers());
        Ok(Self { cpu, weights, workspace, cache: CpuCache::new(program) })
    }

    fn get_rows(&mut self, batch: &Batch, table: TensorId, width: usize, index: RowIndex, output: BufferId) {
        let (table, storage) = (self.weights.matrix(table, width), self.weights.storage(table));
        let output = self.workspace.buffers[output].reshape(batch.tokens.len(), width);
        self.cpu.pool().for_rows(output, width, |token, output| {
            let row = match index {
                RowIndex::Token => batch.tokens[token] as usize,
                RowIndex::Position => batch.positions[token][0] as usize,
                RowIndex::TokenType => batch.token_types[token] as usize,
            };
            table.slice(row..row + 1).dequantize(output);
            storage.decode(output, 0);
        });
    }
}

impl Backend for CpuBackend {
    fn threads(&self) -> usize {
        self.cpu.pool().threads()
    }

    fn device(&self) -> String {
        "the CPU".to_owned()
    }

    fn cpu(&mut self) -> Option<&mut Cpu> {
        Some(&mut self.cpu)
    }

    fn is_async(&self) -> bool {
        false
    }

    fn prepare_page(&mut self, group: usize, page: usize, copy_of: Option<usize>) {
        self.cache.prepare_page(group, page, copy_of);
    }

    fn prepare_state(&mut self, state: usize, copy_of: Option<usize>) {
        self.cache.prepare_state(state, copy_of);
    }

    fn cache_bytes(&mut self, group: Option<usize>, id: usize) -> Option<&mut [u8]> {
        Some(bytemuck::cast_slice_mut(self.cache.item(group, id)))
    }

    fn release(&mut self, group: Option<usize>, id: usize) {
        *self.cache.item(group, id) = AlignedBuffer::new();
    }

    fn begin(&mut self, batch: &Batch) {
        self.cache.begin(batch, self.cpu.pool());
    }

    fn run(&mut self, graph: &Graph, step: &Step, batch: &Batch, observer: Option<ExpertObserver>) {
        if let Op::GetRows { table, width, index } = step.op {
            return self.get_rows(batch, table, width, index, step.outputs[0]);
        }
        let Self { cpu, weights, workspace, cache } = self;
        Executor { cpu, workspace, weights, sequences: &mut cache.of(batch) }.run(graph, step, observer);
    }

    fn copy_rows(&mut self, from: BufferId, rows: Range<usize>, to: BufferId) {
        let [from, to] = self.workspace.buffers.disjoint([from, to]);
        to.set(&from[rows.start * from.width()..rows.end * from.width()], from.width());
    }

    fn keep_output_rows(&mut self, batch: &Batch, buffer: BufferId) {
        self.workspace.buffers[buffer].keep_rows(&batch.output_rows);
    }

    fn write(&mut self, values: &[f32], width: usize, buffer: BufferId) {
        self.workspace.buffers[buffer].set(values, width);
    }

    fn read(&mut self, buffer: BufferId) -> &[f32] {
        &self.workspace.buffers[buffer]
    }

    fn width(&mut self, buffer: BufferId) -> usize {
        self.workspace.buffers[buffer].width()
    }
}
