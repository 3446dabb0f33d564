//! A model too large for the device: the CPU runs the embedding and the first layers, and the device the rest.

use std::ops::Range;

use packwise_arch::Blueprint;
use packwise_arch::blueprint::{Activation, Attention, Conv, DeltaNet, Experts, Linear, Norm, TensorId};

use super::GpuBackend;
use crate::backend::{Backend, Buffer, Combine, CpuBackend, Index, Plan, Rescale};
use crate::cache::{PagePlace, StatePlace};
use crate::{Observer, Result};

pub(super) struct SplitBackend {
    cpu: CpuBackend,
    gpu: GpuBackend,
    first_on_gpu: usize,
    layers: usize,
    /// The buffers that outlive a layer, with their widths.
    carried: Vec<(Buffer, usize)>,
    crossed: bool,
}

impl SplitBackend {
    pub fn new(cpu: CpuBackend, gpu: GpuBackend, first_on_gpu: usize, blueprint: &Blueprint) -> Self {
        let per_layer =
            blueprint.embedding.per_layer.as_ref().map(|per_layer| (Buffer::Side, per_layer.projection.outputs));
        let carried = [(Buffer::Stream, blueprint.hidden)].into_iter().chain(per_layer).collect();
        Self { cpu, gpu, first_on_gpu, layers: blueprint.layers.len(), carried, crossed: false }
    }

    fn current(&mut self) -> &mut dyn Backend {
        if self.crossed { &mut self.gpu } else { &mut self.cpu }
    }
}

/// Passes operations on to the back end that has the present layer.
macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),+) $(-> $result:ty)?;)+) => {
        $(fn $name(&mut self, $($argument: $type),+) $(-> $result)? {
            self.current().$name($($argument),+)
        })+
    };
}

impl Backend for SplitBackend {
    fn threads(&self) -> usize {
        self.cpu.threads()
    }

    fn device(&self) -> String {
        let (first, layers) = (self.first_on_gpu, self.layers);
        format!("{}, with the embedding and {first} of {layers} layers left on the CPU", self.gpu.device())
    }

    fn queues(&self) -> bool {
        true
    }

    fn submit(&mut self) {
        self.gpu.submit();
    }

    fn prepare_page(&mut self, pool: usize, page: usize, copy_of: Option<usize>) {
        self.cpu.prepare_page(pool, page, copy_of);
        self.gpu.prepare_page(pool, page, copy_of);
    }

    fn prepare_state(&mut self, state: usize, copy_of: Option<usize>) {
        self.cpu.prepare_state(state, copy_of);
        self.gpu.prepare_state(state, copy_of);
    }

    fn begin(&mut self, plan: &Plan) {
        self.crossed = false;
        self.cpu.begin(plan);
        self.gpu.begin(plan);
    }

    fn begin_layer(&mut self, layer: usize) {
        if layer == self.first_on_gpu {
            self.crossed = true;
            for &(buffer, width) in &self.carried {
                self.gpu.write(self.cpu.read(buffer), width, buffer);
            }
        }
    }

    fn end(&mut self) -> Result<()> {
        self.gpu.end()
    }

    forward! {
        fn look_up(plan: &Plan, table: TensorId, width: usize, index: Index, output: Buffer);
        fn project(input: Buffer, outputs: &[(&Linear, Buffer)]);
        fn normalize(norm: &Norm, input: Buffer, output: Buffer);
        fn activate(activation: Activation, gate: Buffer, up: Option<Buffer>);
        fn combine(how: Combine, target: Buffer, other: Buffer);
        fn rescale(how: Rescale, target: Buffer);
        fn pick_columns(input: Buffer, columns: Range<usize>, period: usize, output: Buffer);
        fn copy_rows(input: Buffer, rows: Range<usize>, output: Buffer);
        fn keep_wanted(plan: &Plan, target: Buffer);
        fn rotate(rope: usize, head_dim: usize, target: Buffer);
        fn remember(plan: &Plan, attention: &Attention, place: PagePlace, keys: Buffer, values: Buffer);
        fn attend(plan: &Plan, attention: &Attention, place: PagePlace, queries: Buffer, output: Buffer);
        fn convolve(plan: &Plan, conv: Conv, place: &StatePlace, silu: bool, input: Buffer, output: Buffer);
        fn delta_net(plan: &Plan, net: &DeltaNet, place: &StatePlace, inputs: [Buffer; 3], output: Buffer);
        fn experts(experts: &Experts, buffers: [Buffer; 3], observer: Option<&mut (dyn Observer + '_)>);
        fn write(values: &[f32], width: usize, buffer: Buffer);
        fn read(buffer: Buffer) -> &[f32];
    }
}
