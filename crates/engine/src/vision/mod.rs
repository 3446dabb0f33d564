//! Images in prompts: the projector that turns them into embeddings, and their place among a prompt's tokens.

mod encoder;
mod encoding;
mod gpu_tower;
mod patches;
mod prompt;
mod tile_state;

use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use packwise_arch::blueprint::Tower;
use packwise_arch::{Adapter, Description};
use packwise_gguf::Gguf;
use packwise_graph::lower::{self, TowerStage};

pub(crate) use self::encoder::ImageEncoder;
pub use self::prompt::PromptImages;
use crate::backend::MappedWeights;
use crate::disk_cache::identify;
use crate::{Error, Options, Result};

/// A vision tower, ready to run. Its weights stay in the mapped file.
pub struct Projector {
    file: Gguf,
    description: Description,
    weights: MappedWeights,
    stages: Vec<TowerStage>,
    exact: bool,
    /// Whether the language model gives an image's tokens a row and a column as their position.
    has_mrope: bool,
    /// A hash of all that an image's embeddings depend on, other than the image.
    identity: blake3::Hash,
}

impl Projector {
    /// `file` is a projector file, or a model's file that bundles its tower. `model` is the language model, and `options`
    /// are those that it runs with. `adapter` is what `packwise_convert::read_tower_adapter` gives.
    pub fn load(file: &Gguf, model: &Description, options: &Options, adapter: Option<&Adapter>) -> Result<Self> {
        let mut description = Description::projector(file, Some(model))?;
        if let Some(adapter) = adapter {
            description = description.adapted(adapter, 1)?;
        }
        let stages = lower::tower(&description);
        let weights = MappedWeights::new(file, &description, stages.iter().flat_map(|stage| &stage.graph.steps))?;
        let has_mrope = model.blueprint().ropes.iter().any(|rope| rope.axes.iter().any(|&axis| axis > 0));
        let mut hasher = blake3::Hasher::new();
        identify(file, adapter, hasher.update(&[options.exact.into()]));
        let identity = hasher.finalize();
        Ok(Self { file: file.clone(), description, weights, stages, exact: options.exact, has_mrope, identity })
    }

    pub fn tower(&self) -> &Tower {
        self.description.tower().expect("a projector has a tower")
    }

    /// Fails if the file is [watched](Gguf::watch) and has changed.
    pub fn check_unchanged(&self) -> Result<()> {
        Ok(self.file.check_unchanged()?)
    }
}

/// Gives each tile's rows of 8-bit RGB pixels, or says why it cannot.
pub type TilePixels = dyn Fn() -> std::result::Result<Vec<Vec<u8>>, String> + Send + Sync + RefUnwindSafe;

/// An image, as the tiles that a projector encodes one by one. Cloning is cheap.
#[derive(Clone)]
pub struct Image {
    projector: Arc<Projector>,
    /// The width and the height of each tile, in pixels.
    tiles: Arc<[[usize; 2]]>,
    pixels: Arc<TilePixels>,
    /// Stands for the embeddings in every cache.
    hash: blake3::Hash,
}

impl Image {
    /// `content_hash` must differ for any two images with other pixels. `pixels` is called on a thread of its own, and
    /// only if no cache has the image.
    pub fn new(
        projector: &Arc<Projector>,
        content_hash: &[u8; 32],
        tiles: &[[usize; 2]],
        pixels: Arc<TilePixels>,
    ) -> Result<Self> {
        let tower = projector.tower();
        let most = patches::longest_side(tower);
        let fits = |side: &usize| (1..=most).contains(&(side / tower.patch_size)) && *side >= tower.token_size();
        let is_whole = |side: &usize| (side / tower.patch_size).is_multiple_of(tower.merge);
        if tiles.is_empty() || !tiles.as_flattened().iter().all(|side| fits(side) && is_whole(side)) {
            return Err(Error::TileSizes(tiles.to_vec()));
        }
        let mut hasher = blake3::Hasher::new_keyed(projector.identity.as_bytes());
        let hash = hasher.update(content_hash).update(format!("{tiles:?}").as_bytes()).finalize();
        Ok(Self { projector: projector.clone(), tiles: tiles.into(), pixels, hash })
    }

    /// How many of a prompt's tokens it takes.
    pub fn tokens(&self) -> usize {
        (0..self.tiles.len()).map(|tile| self.token_grid(tile).iter().product::<usize>()).sum()
    }

    /// The columns and the rows of a tile's tokens.
    fn token_grid(&self, tile: usize) -> [usize; 2] {
        self.tiles[tile].map(|side| side / self.projector.tower().token_size())
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Image").field("tiles", &self.tiles).field("hash", &self.hash).finish()
    }
}
