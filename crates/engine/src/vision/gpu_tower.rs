//! A vision tower's stages on the GPU. The hidden states return to the host after each, as they do on the CPU.

use std::ops::Range;

use packwise_arch::blueprint::ImageAttention;
use packwise_gguf::TensorType;
use packwise_graph::cpu::Activations;
use packwise_graph::{BufferId, Graph, HostOp, Op};

use super::Projector;
use super::patches::PatchGrid;
use crate::backend::{self, Backend, Program};
use crate::batch::{Batch, PageTable, Span};
use crate::cache::CacheLayout;
use crate::{Device, Error, Options, PAGE_TOKENS, Result};

pub(super) struct GpuTower {
    backend: Box<dyn Backend>,
    /// The KV cache has one layer's keys and values, of one tile, in the pages from 0 on.
    has_kv_cache: bool,
}

impl GpuTower {
    /// `options` are those of the language model, which is on the GPU. The tower must fit whole beside it.
    pub fn open(projector: &Projector, options: &Options) -> Result<Self> {
        let graphs = projector.stages.iter().map(|stage| &stage.graph);
        let graph = Graph {
            steps: graphs.clone().flat_map(|graph| graph.steps.clone()).collect(),
            output: BufferId(0),
            buffers: graphs.clone().map(|graph| graph.buffers).max().unwrap_or(0),
            kv_caches: graphs.flat_map(|graph| graph.kv_caches.clone()).take(1).collect(),
            states: Vec::new(),
        };
        let layout = CacheLayout::new(&graph, if projector.exact { TensorType::F32 } else { TensorType::F16 })?;
        let Projector { file, description, .. } = projector;
        let program = Program { file, description, graph: &graph, head: None, layout: &layout, context: 0 };
        let mut backend = backend::open(&program, &Options { device: Device::Gpu, ..options.clone() })?;
        if backend.cpu().is_some() {
            return Err(Error::TowerTooLarge);
        }
        Ok(Self { backend, has_kv_cache: !graph.kv_caches.is_empty() })
    }

    /// Puts some patches through a stage, with a buffer for each of its inputs in turn. Returns its output if that
    /// `is_wanted`, and otherwise does not wait for it.
    pub fn run(
        &mut self,
        graph: &Graph,
        (grid, rows): (&PatchGrid, Range<usize>),
        inputs: &[Activations],
        is_wanted: bool,
    ) -> Result<Vec<f32>> {
        let (backend, pages) = (self.backend.as_mut(), grid.len().div_ceil(PAGE_TOKENS));
        if self.has_kv_cache {
            backend.prepare_page(0, pages - 1, None);
        }
        // Every patch sees all the others, so queries may be taken to be the last.
        let writes_kv = graph.steps.iter().any(|step| matches!(step.op, Op::WriteKv(_)));
        let first_slot = if writes_kv { rows.start } else { grid.len() - rows.len() };
        let span = Span {
            rows: 0..rows.len(),
            first_slot,
            first_page_table: 0,
            state_id: 0,
            attention: ImageAttention::Causal,
        };
        let batch = Batch {
            tokens: vec![0; rows.len()],
            positions: rows.map(|patch| grid.position(patch)).collect(),
            spans: vec![span],
            page_tables: vec![PageTable { evicted: 0, start: 0 }],
            page_ids: (0..pages).collect(),
            ..Batch::default()
        };

        backend.begin(&batch);
        let (mut inputs, mut next) = (inputs.iter(), 0);
        while let Some(step) = graph.steps.get(next) {
            next += backend.run_fused(graph, &graph.steps[next..]).unwrap_or_else(|| {
                if let Op::Host(HostOp::Input(_)) = step.op {
                    let input = inputs.next().expect("each input is given");
                    backend.write(input, input.width(), step.outputs[0]);
                } else {
                    backend.run(graph, step, &batch, None);
                }
                1
            });
        }
        let output = if is_wanted { backend.read(graph.output).to_vec() } else { Vec::new() };
        backend.end().map(|()| output)
    }
}
