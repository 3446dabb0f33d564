//! Partial offloading, for a model too large for the GPU: the CPU runs the embedding and the first layers.

use std::ops::Range;

use packwise_graph::cpu::ExpertObserver;
use packwise_graph::{BufferId, Graph, Step};
use packwise_kernels::Cpu;

use super::GpuBackend;
use crate::Result;
use crate::backend::{Backend, CpuBackend};
use crate::batch::Batch;

pub(super) struct SplitBackend {
    cpu: CpuBackend,
    gpu: GpuBackend,
    first_gpu_layer: usize,
    layers: usize,
    /// Whether the current batch has reached the GPU's layers.
    is_on_gpu: bool,
}

impl SplitBackend {
    pub fn new(cpu: CpuBackend, gpu: GpuBackend, first_gpu_layer: usize, layers: usize) -> Self {
        Self { cpu, gpu, first_gpu_layer, layers, is_on_gpu: false }
    }

    fn current(&mut self) -> &mut dyn Backend {
        if self.is_on_gpu { &mut self.gpu } else { &mut self.cpu }
    }
}

impl Backend for SplitBackend {
    fn threads(&self) -> usize {
        self.cpu.threads()
    }

    fn device(&self) -> String {
        let (first, layers) = (self.first_gpu_layer, self.layers);
        format!("{}, with the embedding and {first} of {layers} layers left on the CPU", self.gpu.device())
    }

    fn cpu(&mut self) -> Option<&mut Cpu> {
        self.cpu.cpu()
    }

    fn gpu(&mut self) -> Option<&mut packwise_gpu::Gpu> {
        self.gpu.gpu()
    }

    fn is_async(&self) -> bool {
        true
    }

    fn prepare_page(&mut self, group: usize, page: usize, copy_of: Option<usize>) {
        self.cpu.prepare_page(group, page, copy_of);
        self.gpu.prepare_page(group, page, copy_of);
    }

    fn prepare_state(&mut self, state: usize, copy_of: Option<usize>) {
        self.cpu.prepare_state(state, copy_of);
        self.gpu.prepare_state(state, copy_of);
    }

    fn release(&mut self, group: Option<usize>, id: usize) {
        self.cpu.release(group, id);
    }

    fn begin(&mut self, batch: &Batch) {
        self.is_on_gpu = false;
        self.cpu.begin(batch);
        self.gpu.begin(batch);
    }

    fn begin_layer(&mut self, layer: usize, live: &[BufferId]) {
        if layer >= self.first_gpu_layer && !self.is_on_gpu {
            self.is_on_gpu = true;
            for &buffer in live {
                let width = self.cpu.width(buffer);
                self.gpu.write(self.cpu.read(buffer), width, buffer);
            }
        }
    }

    fn run(&mut self, graph: &Graph, step: &Step, batch: &Batch, observer: Option<ExpertObserver>) {
        self.current().run(graph, step, batch, observer);
    }

    fn run_fused(&mut self, graph: &Graph, steps: &[Step]) -> Option<usize> {
        self.current().run_fused(graph, steps)
    }

    fn submit(&mut self) {
        self.gpu.submit();
    }

    fn end(&mut self) -> Result<()> {
        self.gpu.end()
    }

    fn copy_rows(&mut self, from: BufferId, rows: Range<usize>, to: BufferId) {
        self.current().copy_rows(from, rows, to);
    }

    fn keep_output_rows(&mut self, batch: &Batch, buffer: BufferId) {
        self.current().keep_output_rows(batch, buffer);
    }

    fn keep_largest(&mut self, buffer: BufferId, count: usize) {
        self.current().keep_largest(buffer, count);
    }

    fn write(&mut self, values: &[f32], width: usize, buffer: BufferId) {
        self.current().write(values, width, buffer);
    }

    fn read(&mut self, buffer: BufferId) -> &[f32] {
        self.current().read(buffer)
    }

    fn width(&mut self, buffer: BufferId) -> usize {
        self.current().width(buffer)
    }
}
