//! One image on its way through a tower, a chunk of patches and a stage at a time.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Instant;

use packwise_gguf::TensorType;
use packwise_graph::cpu::{Activations, Executor, Weights, Workspace};
use packwise_graph::lower::{StageResult, TowerStage};
use packwise_graph::{Graph, HostOp, Input, Op};
use packwise_kernels::Cpu;

use super::gpu_tower::GpuTower;
use super::patches::PatchGrid;
use super::tile_state::{LayerCache, TileState};
use super::{Image, Projector};
use crate::backend::RopeTable;
use crate::{Error, Result};

/// About how many patches go through a stage at once.
const CHUNK_PATCHES: usize = 512;
const GPU_CHUNK_PATCHES: usize = 4096;
/// A chunk is a multiple of this many patches, which fill the attention kernel's blocks and the GEMM's tiles.
const CHUNK_UNIT: usize = 96;

pub(super) struct Encoding {
    pub image: Image,
    decoder: Receiver<std::result::Result<Vec<Vec<u8>>, String>>,
    /// Empty until the decoder has finished.
    pixels: Vec<Vec<u8>>,
    workspace: Workspace,
    tile: TileProgress,
    pub embeddings: Vec<f32>,
}

struct TileProgress {
    index: usize,
    /// The number of tokens in the tiles before it.
    first_token: usize,
    stage: usize,
    /// How many patches have been through that stage.
    done: usize,
    hidden: Vec<f32>,
    cache: LayerCache,
}

impl Encoding {
    pub fn start(image: &Image) -> Result<Self> {
        let ((sender, decoder), pixels) = (mpsc::channel(), image.pixels.clone());
        let thread = std::thread::Builder::new().name("image decoder".into());
        thread.spawn(move || sender.send(pixels())).map_err(packwise_kernels::Error::Spawn)?;
        Ok(Self {
            image: image.clone(),
            decoder,
            pixels: Vec::new(),
            workspace: Workspace::default(),
            tile: TileProgress::new(image, 0, 0),
            embeddings: vec![0.0; image.tokens() * image.projector.tower().token_values()],
        })
    }

    /// Returns whether the image is done. It needs the pixels, and only a GPU can make it fail.
    pub fn advance(
        &mut self,
        cpu: &mut Cpu,
        mut gpu: Option<&mut GpuTower>,
        deadline: Option<Instant>,
    ) -> Result<bool> {
        let projector = self.image.projector.clone();
        let merged = projector.tower().merge.pow(2);
        let unit = (1..).map(|count| count * CHUNK_UNIT).find(|unit| unit % merged == 0).expect("there is a multiple");
        let chunk = unit * (if gpu.is_some() { GPU_CHUNK_PATCHES } else { CHUNK_PATCHES } / unit).max(1);
        loop {
            let grid = PatchGrid::new(projector.tower(), self.image.tiles[self.tile.index]);
            let rows = self.tile.done..grid.len().min(self.tile.done + chunk);
            self.run(cpu, gpu.as_deref_mut(), &projector, &grid, rows.clone())?;

            self.tile.done = rows.end % grid.len();
            self.tile.stage += usize::from(self.tile.done == 0);
            if self.tile.stage == projector.stages.len() {
                if self.tile.index + 1 == self.image.tiles.len() {
                    return Ok(true);
                }
                self.tile =
                    TileProgress::new(&self.image, self.tile.index + 1, self.tile.first_token + grid.len() / merged);
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(false);
            }
        }
    }

    /// Waits for the image to be decoded, and returns whether it is.
    pub fn receive_pixels(&mut self, deadline: Instant) -> Result<bool> {
        if !self.pixels.is_empty() {
            return Ok(true);
        }
        self.pixels = match self.decoder.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(pixels) => pixels.map_err(Error::Image)?,
            Err(RecvTimeoutError::Timeout) => return Ok(false),
            Err(RecvTimeoutError::Disconnected) => return Err(Error::Image("its decoder failed".into())),
        };
        let expected = self.image.tiles.iter().map(|[width, height]| 3 * width * height);
        if !self.pixels.iter().map(Vec::len).eq(expected) {
            return Err(Error::Image("its pixels do not fill its tiles".into()));
        }
        Ok(true)
    }

    /// Puts some patches through the current stage.
    fn run(
        &mut self,
        cpu: &mut Cpu,
        gpu: Option<&mut GpuTower>,
        projector: &Projector,
        grid: &PatchGrid,
        rows: Range<usize>,
    ) -> Result<()> {
        let TowerStage { graph, result } = &projector.stages[self.tile.stage];
        let (width, tower) = (projector.description.blueprint().hidden, projector.tower());
        let from_gpu;
        let output: &[f32] = if let Some(gpu) = gpu {
            let mut inputs = Vec::new();
            for step in &graph.steps {
                if let Op::Host(HostOp::Input(input)) = step.op {
                    let mut buffer = Activations::default();
                    self.read_input(cpu, projector, (grid, rows.clone()), input, &mut buffer);
                    inputs.push(buffer);
                }
            }
            from_gpu = gpu.run(graph, (grid, rows.clone()), &inputs, *result != StageResult::Nothing)?;
            &from_gpu
        } else {
            self.run_on_cpu(cpu, projector, graph, (grid, rows.clone()));
            &self.workspace.buffers[graph.output]
        };

        let (tile, embeddings) = (&mut self.tile, &mut self.embeddings);
        match *result {
            StageResult::Embedded | StageResult::Hidden => {
                tile.hidden[rows.start * width..rows.end * width].copy_from_slice(output)
            }
            StageResult::Nothing => {}
            StageResult::Output(index) => {
                let first_token = tile.first_token + rows.start / tower.merge.pow(2);
                let tokens = embeddings.chunks_exact_mut(tower.token_values()).skip(first_token);
                for (values, row) in tokens.zip(output.chunks_exact(tower.output)) {
                    values[index * tower.output..][..tower.output].copy_from_slice(row);
                }
            }
        }
        Ok(())
    }

    fn run_on_cpu(
        &mut self,
        cpu: &mut Cpu,
        projector: &Projector,
        graph: &Graph,
        (grid, rows): (&PatchGrid, Range<usize>),
    ) {
        let rope = projector.description.blueprint().ropes.first().filter(|_| graph.mixes_tokens()).map(|rope| {
            let mut table = RopeTable::new(rope, 0);
            table.fill(&rows.clone().map(|patch| grid.position(patch)).collect::<Vec<_>>(), Some(cpu.pool()));
            table
        });
        self.workspace.buffers.reserve(graph.buffers);
        for step in &graph.steps {
            if let Op::Host(HostOp::Input(input)) = step.op {
                let mut buffer = std::mem::take(&mut self.workspace.buffers[step.outputs[0]]);
                self.read_input(cpu, projector, (grid, rows.clone()), input, &mut buffer);
                self.workspace.buffers[step.outputs[0]] = buffer;
            } else {
                let sequences = &mut TileState { rows: rows.clone(), rope: rope.as_ref(), cache: &mut self.tile.cache };
                let (workspace, weights) = (&mut self.workspace, &projector.weights);
                Executor { cpu, workspace, weights, sequences }.run(graph, step, None);
            }
        }
    }

    /// Fills a buffer with one of the current stage's inputs.
    fn read_input(
        &self,
        cpu: &Cpu,
        projector: &Projector,
        (grid, rows): (&PatchGrid, Range<usize>),
        input: Input,
        buffer: &mut Activations,
    ) {
        let (width, tower) = (projector.description.blueprint().hidden, projector.tower());
        match (input, tower.positions) {
            (Input::PatchPositions, Some(positions)) => {
                let table = projector.weights.matrix(positions.table, width);
                cpu.pool().for_rows(buffer.reshape(rows.len(), width), width, |row, out| {
                    grid.read_position(positions, table, rows.start + row, out);
                });
            }
            _ if projector.stages[self.tile.stage].result == StageResult::Embedded => {
                let (width, pixels) = (tower.patches.projections[0].inputs, &self.pixels[self.tile.index]);
                cpu.pool().for_rows(buffer.reshape(rows.len(), width), width, |row, out| {
                    grid.read_pixels(pixels, rows.start + row, out);
                });
            }
            _ => buffer.set(&self.tile.hidden[rows.start * width..rows.end * width], width),
        }
    }
}

impl TileProgress {
    fn new(image: &Image, index: usize, first_token: usize) -> Self {
        let projector = &image.projector;
        let patches = PatchGrid::new(projector.tower(), image.tiles[index]).len();
        let spec = projector.stages.iter().find_map(|stage| stage.graph.kv_caches.first());
        let cache = LayerCache::new(spec, if projector.exact { TensorType::F32 } else { TensorType::F16 }, patches);
        let hidden = vec![0.0; patches * projector.description.blueprint().hidden];
        Self { index, first_token, stage: 0, done: 0, hidden, cache }
    }
}
