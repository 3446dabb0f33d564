//! Runs a projector on one image at a time, in steps that are short enough to take turns with decoding.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Instant;

use packwise_gguf::TensorType;
use packwise_graph::cpu::{Executor, Weights, Workspace};
use packwise_graph::lower::{StageResult, TowerStage};
use packwise_graph::{HostOp, Input, Op};
use packwise_kernels::{Cpu, ThreadPool};

use super::patches::PatchGrid;
use super::tile_state::{LayerCache, TileState};
use super::{Image, Projector};
use crate::backend::RopeTable;
use crate::{Error, Result};

/// About how many patches go through a stage at once.
const CHUNK_PATCHES: usize = 512;
/// A chunk is a multiple of this many patches, which fill the attention kernel's blocks and the GEMM's tiles.
const CHUNK_UNIT: usize = 96;
/// The most memory for the embeddings of recent images.
const CACHE_BYTES: usize = 64 << 20;

/// An image's values: for each token, [`Tower::token_values`](packwise_arch::blueprint::Tower::token_values) of them.
pub(crate) type Embeddings = Arc<Vec<f32>>;

pub(crate) struct ImageEncoder {
    cpu: Cpu,
    current: Option<Encoding>,
    /// Least recently used first.
    recent: Vec<(blake3::Hash, Embeddings)>,
    /// How many images it has encoded.
    pub count: u64,
}

struct Encoding {
    image: Image,
    decoder: Receiver<std::result::Result<Vec<Vec<u8>>, String>>,
    /// Empty until the decoder has finished.
    pixels: Vec<Vec<u8>>,
    workspace: Workspace,
    tile: TileProgress,
    embeddings: Vec<f32>,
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

impl ImageEncoder {
    pub fn new(threads: usize) -> Result<Self> {
        Ok(Self { cpu: Cpu::new(ThreadPool::shared(threads)?)?, current: None, recent: Vec::new(), count: 0 })
    }

    /// The embeddings of an image that was encoded lately.
    pub fn cached(&mut self, image: &Image) -> Option<Embeddings> {
        let position = self.recent.iter().position(|(hash, _)| *hash == image.hash)?;
        self.recent[position..].rotate_left(1);
        self.recent.last().map(|(_, embeddings)| embeddings.clone())
    }

    pub fn is_encoding(&self, image: &Image) -> bool {
        self.current.as_ref().is_some_and(|current| current.image.hash == image.hash)
    }

    /// Drops any work that is under way.
    pub fn cancel(&mut self) {
        self.current = None;
    }

    /// Works on `image`, in place of any other, until it is done or `deadline` has passed.
    pub fn advance(&mut self, image: &Image, deadline: Instant) -> Result<Option<Embeddings>> {
        let mut encoding = match self.current.take().filter(|current| current.image.hash == image.hash) {
            Some(encoding) => encoding,
            None => Encoding::start(image)?,
        };
        self.cpu.set_exact(image.projector.exact);
        if !encoding.advance(&mut self.cpu, deadline)? {
            self.current = Some(encoding);
            return Ok(None);
        }
        image.projector.check_unchanged()?;
        if !encoding.embeddings.iter().all(|value| value.is_finite()) {
            return Err(Error::ImageNotFinite);
        }
        let embeddings = Arc::new(encoding.embeddings);
        self.count += 1;
        self.recent.push((image.hash, embeddings.clone()));
        while self.recent.iter().map(|(_, embeddings)| size_of_val(&embeddings[..])).sum::<usize>() > CACHE_BYTES {
            self.recent.remove(0);
        }
        Ok(Some(embeddings))
    }
}

impl Encoding {
    fn start(image: &Image) -> Result<Self> {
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

    /// Returns whether the image is done.
    fn advance(&mut self, cpu: &mut Cpu, deadline: Instant) -> Result<bool> {
        if self.pixels.is_empty() && !self.receive_pixels(deadline)? {
            return Ok(false);
        }
        let projector = self.image.projector.clone();
        let merged = projector.tower().merge.pow(2);
        let unit = (1..).map(|count| count * CHUNK_UNIT).find(|unit| unit % merged == 0).expect("there is a multiple");
        let chunk = unit * (CHUNK_PATCHES / unit).max(1);
        loop {
            let grid = PatchGrid::new(projector.tower(), self.image.tiles[self.tile.index]);
            let rows = self.tile.done..grid.len().min(self.tile.done + chunk);
            self.run(cpu, &projector, &grid, rows.clone());

            self.tile.done = rows.end % grid.len();
            self.tile.stage += usize::from(self.tile.done == 0);
            if self.tile.stage == projector.stages.len() {
                if self.tile.index + 1 == self.image.tiles.len() {
                    return Ok(true);
                }
                self.tile =
                    TileProgress::new(&self.image, self.tile.index + 1, self.tile.first_token + grid.len() / merged);
            }
            if Instant::now() >= deadline {
                return Ok(false);
            }
        }
    }

    fn receive_pixels(&mut self, deadline: Instant) -> Result<bool> {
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
    fn run(&mut self, cpu: &mut Cpu, projector: &Projector, grid: &PatchGrid, rows: Range<usize>) {
        let Self { pixels, workspace, tile, embeddings, .. } = self;
        let TowerStage { graph, result } = &projector.stages[tile.stage];
        let (blueprint, tower, weights) = (projector.description.blueprint(), projector.tower(), &projector.weights);
        let hidden = &mut tile.hidden[rows.start * blueprint.hidden..rows.end * blueprint.hidden];
        let rope = blueprint.ropes.first().filter(|_| graph.mixes_tokens()).map(|rope| {
            let mut table = RopeTable::new(rope, 0);
            table.fill(&rows.clone().map(|patch| grid.position(patch)).collect::<Vec<_>>(), Some(cpu.pool()));
            table
        });
        let sequences = &mut TileState { rows: rows.clone(), rope: rope.as_ref(), cache: &mut tile.cache };

        workspace.buffers.reserve(graph.buffers);
        for step in &graph.steps {
            let Op::Host(HostOp::Input(input)) = step.op else {
                Executor { cpu, workspace, weights, sequences }.run(graph, step, None);
                continue;
            };
            let buffer = &mut workspace.buffers[step.outputs[0]];
            match (input, tower.positions) {
                (Input::PatchPositions, Some(positions)) => {
                    let (width, table) = (blueprint.hidden, weights.matrix(positions.table, blueprint.hidden));
                    cpu.pool().for_rows(buffer.reshape(rows.len(), width), width, |row, out| {
                        grid.read_position(positions, table, rows.start + row, out);
                    });
                }
                _ if *result == StageResult::Embedded => {
                    let (width, pixels) = (tower.patches.projections[0].inputs, &pixels[tile.index]);
                    cpu.pool().for_rows(buffer.reshape(rows.len(), width), width, |row, out| {
                        grid.read_pixels(pixels, rows.start + row, out);
                    });
                }
                _ => buffer.set(hidden, blueprint.hidden),
            }
        }

        let output = &workspace.buffers[graph.output];
        match *result {
            StageResult::Embedded | StageResult::Hidden => hidden.copy_from_slice(output),
            StageResult::Nothing => {}
            StageResult::Output(index) => {
                let first_token = tile.first_token + rows.start / tower.merge.pow(2);
                let tokens = embeddings.chunks_exact_mut(tower.token_values()).skip(first_token);
                for (values, row) in tokens.zip(output.chunks_exact(tower.output)) {
                    values[index * tower.output..][..tower.output].copy_from_slice(row);
                }
            }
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
