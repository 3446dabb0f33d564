//! The GPU back end. The device holds one copy of the weights, still packed.
//!
//! Steps only record dispatches. They are submitted at the end of the batch, at the first read, or when they have become
//! too much for one submission. Only a read waits for the device.

mod cache;
mod fusion;
mod moe;
mod ngrams;
mod split;
mod steps;
mod weights;

use std::ops::Range;

use packwise_arch::blueprint::Temperature;
use packwise_gpu::{self as gpu, Activations, Gpu, Settings};
use packwise_graph::cpu::ExpertObserver;
use packwise_graph::{BufferId, Graph, Op, Step};
use packwise_kernels::{Cpu, Pairing};

use self::cache::GpuCache;
use self::moe::MoeBuffers;
use self::ngrams::NgramLookups;
use self::split::SplitBackend;
use self::weights::GpuWeights;
use super::rope::RopeTable;
use super::{Backend, CpuBackend, Program};
use crate::batch::Batch;
use crate::{Options, Result};

/// For more of a row's largest values than this, the whole row is read.
const MAX_TOP_K: usize = 256;

struct GpuBackend {
    gpu: Gpu,
    weights: GpuWeights,
    cache: GpuCache,
    buffers: Buffers,
    moe: MoeBuffers,
    ngrams: NgramLookups,
    ropes: Ropes,
    /// What the model scales its queries by, and the factor of each of the batch's tokens.
    temperature: Option<(Temperature, Activations)>,
    indices: BatchIndices,
    /// The largest values of a buffer's rows, and that buffer until it is read.
    largest: Activations,
    largest_of: Option<BufferId>,
    /// What was last read.
    host: Vec<f32>,
}

/// One index for each of the batch's tokens, or of its output rows.
#[derive(Default)]
struct BatchIndices {
    tokens: gpu::Buffer,
    positions: gpu::Buffer,
    token_types: gpu::Buffer,
    output_rows: gpu::Buffer,
}

/// Each RoPE's angles, on the host and on the device.
struct Ropes(Vec<(RopeTable, Activations)>);

impl Ropes {
    fn get(&self, index: usize) -> gpu::Rope<'_> {
        let (table, angles) = &self.0[index];
        gpu::Rope { angles, adjacent: table.pairing == Pairing::Adjacent }
    }
}

struct Buffers(Vec<Activations>);

impl Buffers {
    fn disjoint<const N: usize>(&mut self, ids: [BufferId; N]) -> [&mut Activations; N] {
        self.0.get_disjoint_mut(ids.map(|id| id.0)).expect("an operation's buffers are distinct")
    }

    fn get(&mut self, id: BufferId) -> &mut Activations {
        &mut self.0[id.0]
    }

    /// Lets `work` write to some buffers while it reads any of the others.
    fn writing(&mut self, ids: &[BufferId], work: impl FnOnce(&Self, &mut [&mut Activations])) {
        let mut taken: Vec<Activations> = ids.iter().map(|&id| std::mem::take(self.get(id))).collect();
        work(self, &mut taken.iter_mut().collect::<Vec<_>>());
        ids.iter().zip(taken).for_each(|(&id, rows)| *self.get(id) = rows);
    }
}

impl std::ops::Index<BufferId> for Buffers {
    type Output = Activations;

    fn index(&self, id: BufferId) -> &Activations {
        &self.0[id.0]
    }
}

/// Refuses a model that the kernels cannot run. No driver is loaded.
pub(crate) fn check(program: &Program) -> Result<()> {
    program.steps().try_for_each(|step| match &step.op {
        Op::Moe(moe) => {
            gpu::Router::check(moe.experts.used, moe.experts.routing.groups.map_or(1, |groups| groups.count))
        }
        Op::DeltaRule(rule) => gpu::DeltaNet::check(rule.shape.key_dim, rule.shape.value_dim),
        Op::Attention(op) if op.latent => gpu::Attention::check_latent(program.graph.kv_caches[op.cache.0].key_dim),
        Op::Scan(scan) => gpu::Scan::check(scan.shape.state_size, scan.shape.heads * scan.shape.head_dim),
        _ => Ok(()),
    })?;
    weights::check(program)?;
    GpuCache::new(program, 0).map(drop)
}

/// Puts the model on the best GPU, or as many of its last layers as fit.
pub(super) fn open(program: &Program, options: &Options) -> Result<Box<dyn Backend>> {
    check(program)?;
    let mut settings = Settings::from_env()?;
    let tuning = options.gpu_tuning.or(settings.tuning).unwrap_or_default();
    settings.tuning = Some(if options.exact { tuning.exact() } else { tuning });
    let mut gpu = Gpu::open(&settings)?;
    let weights = GpuWeights::upload(&mut gpu, program)?;
    let (blueprint, first_layer) = (program.description.blueprint(), weights.first_layer);
    let ropes = blueprint.ropes.iter().map(|rope| (RopeTable::new(rope, program.context), Default::default()));
    let backend = GpuBackend {
        gpu,
        weights,
        cache: GpuCache::new(program, first_layer.unwrap_or(0))?,
        buffers: Buffers((0..program.buffers()).map(|_| Activations::default()).collect()),
        moe: MoeBuffers::default(),
        ngrams: NgramLookups::new(program)?,
        ropes: Ropes(ropes.collect()),
        temperature: blueprint
            .layers
            .iter()
            .find_map(|layer| Some((layer.attention()?.temperature?, Default::default()))),
        indices: BatchIndices::default(),
        largest: Activations::default(),
        largest_of: None,
        host: Vec::new(),
    };
    let Some(first_layer) = first_layer else { return Ok(Box::new(backend)) };
    let cpu = CpuBackend::new(program, options)?;
    Ok(Box::new(SplitBackend::new(cpu, backend, first_layer, blueprint.layers.len())))
}

impl GpuBackend {
    /// Reads only the largest values, and gives minus infinity for the others.
    fn read_largest(&mut self, width: usize) {
        let mut pairs = Vec::new();
        let _reported_by_end = self.gpu.read(&self.largest, &mut pairs);
        self.host.clear();
        for row in pairs.chunks_exact(self.largest.width().max(1)) {
            let start = self.host.len();
            self.host.resize(start + width, f32::NEG_INFINITY);
            for &[value, index] in row.as_chunks().0 {
                if let Some(place) = self.host[start..].get_mut(index.to_bits() as usize) {
                    *place = value;
                }
            }
        }
    }
}

impl Backend for GpuBackend {
    fn threads(&self) -> usize {
        1
    }

    fn device(&self) -> String {
        self.gpu.adapter().name.clone()
    }

    fn cpu(&mut self) -> Option<&mut Cpu> {
        None
    }

    fn gpu(&mut self) -> Option<&mut Gpu> {
        Some(&mut self.gpu)
    }

    fn is_async(&self) -> bool {
        true
    }

    fn prepare_page(&mut self, group: usize, page: usize, copy_of: Option<usize>) {
        self.cache.prepare_page(&mut self.gpu, group, page, copy_of);
    }

    fn prepare_state(&mut self, state: usize, copy_of: Option<usize>) {
        self.cache.prepare_state(&mut self.gpu, state, copy_of);
        self.ngrams.prepare_state(state, copy_of);
    }

    /// Everything that the batch needs from the host goes now, since a later write would end the compute pass.
    fn begin(&mut self, batch: &Batch) {
        let positions: Vec<u32> = batch.positions.iter().map(|position| position[0]).collect();
        let output_rows: Vec<u32> = batch.output_rows.iter().map(|&row| row as u32).collect();
        self.gpu.write(&mut self.indices.tokens, &batch.tokens);
        self.gpu.write(&mut self.indices.positions, &positions);
        self.gpu.write(&mut self.indices.token_types, &batch.token_types);
        self.gpu.write(&mut self.indices.output_rows, &output_rows);
        for (table, on_device) in &mut self.ropes.0 {
            table.fill(&batch.positions, None);
            let angles: Vec<f32> = table.cos.iter().zip(&table.sin).flat_map(|(&cos, &sin)| [cos, sin]).collect();
            self.gpu.write_rows(&angles, angles.len() / batch.tokens.len(), on_device);
        }
        if let Some((temperature, on_device)) = &mut self.temperature {
            let factors: Vec<f32> = positions.iter().map(|&position| temperature.factor(position as usize)).collect();
            self.gpu.write_rows(&factors, 1, on_device);
        }
        self.cache.begin(&mut self.gpu, batch);
        self.largest_of = None;
    }

    fn run(&mut self, graph: &Graph, step: &Step, batch: &Batch, observer: Option<ExpertObserver>) {
        self.run_step(graph, step, batch, observer);
    }

    fn run_fused(&mut self, graph: &Graph, steps: &[Step]) -> Option<usize> {
        self.fuse(graph, steps)
    }

    fn submit(&mut self) {
        let _reported_by_end = self.gpu.submit();
    }

    fn end(&mut self) -> Result<()> {
        Ok(self.gpu.submit()?)
    }

    fn copy_rows(&mut self, from: BufferId, rows: Range<usize>, to: BufferId) {
        let [from, to] = self.buffers.disjoint([from, to]);
        self.gpu.copy_rows(from, rows, to);
    }

    fn keep_output_rows(&mut self, batch: &Batch, buffer: BufferId) {
        if batch.output_rows.len() < batch.tokens.len() {
            self.gpu.keep_rows(&self.indices.output_rows, batch.output_rows.len(), self.buffers.get(buffer));
        }
    }

    fn keep_largest(&mut self, buffer: BufferId, count: usize) {
        // Each value comes with its index, so a short row is read whole.
        if (1..=MAX_TOP_K).contains(&count) && 2 * count < self.buffers[buffer].width() {
            self.gpu.top_k(&self.buffers[buffer], count, &mut self.largest);
            self.largest_of = Some(buffer);
        }
    }

    fn write(&mut self, values: &[f32], width: usize, buffer: BufferId) {
        self.gpu.write_rows(values, width, self.buffers.get(buffer));
    }

    fn read(&mut self, buffer: BufferId) -> &[f32] {
        if self.largest_of.take() == Some(buffer) {
            self.read_largest(self.buffers[buffer].width());
        } else {
            let _reported_by_end = self.gpu.read(&self.buffers[buffer], &mut self.host);
        }
        &self.host
    }

    fn width(&mut self, buffer: BufferId) -> usize {
        self.buffers[buffer].width()
    }
}
