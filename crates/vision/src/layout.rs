//! The tiles that a model makes of an image, and the text that stands for them in a prompt.

use packwise_arch::blueprint::{ImageMarkup, Resample, Sizing, Tower};

use crate::sizing::{self, Plan};
use crate::{Rgb, Size};

/// How one image is resized and tiled.
#[derive(Clone, Debug)]
pub struct Layout {
    plan: Plan,
    resample: Resample,
    /// The side of a token, in pixels.
    unit: usize,
}

impl Layout {
    /// The layout of the model's own processor. If that has over `max_tokens`, it is made smaller as far as the model allows.
    pub fn new(tower: &Tower, size: Size, max_tokens: usize) -> Self {
        Self::within((tower.processing.sizing, tower.processing.resample), tower.token_size(), size, max_tokens)
    }

    fn within((mut sizing, resample): (Sizing, Resample), unit: usize, size: Size, max_tokens: usize) -> Self {
        loop {
            let layout = Self { plan: sizing::plan(sizing, size, unit), resample, unit };
            match sizing::smaller(sizing, unit, max_tokens.max(1)) {
                Some(smaller) if layout.tokens() > max_tokens => sizing = smaller,
                _ => return layout,
            }
        }
    }

    /// The size of each tile. The whole image counts as the last.
    pub fn tile_sizes(&self) -> Vec<Size> {
        let tiles = self.plan.grid.map(|([columns, rows], side)| vec![[side; 2]; columns * rows]);
        tiles.into_iter().flatten().chain(self.plan.whole).collect()
    }

    /// The number of embeddings.
    pub fn tokens(&self) -> usize {
        self.tile_sizes().iter().map(|[width, height]| (width / self.unit) * (height / self.unit)).sum()
    }

    /// The RGB pixels of each tile.
    pub fn tiles(&self, image: Rgb) -> Vec<Vec<u8>> {
        let image = self.plan.steps.iter().fold(image, |image, &size| image.resized(size, self.resample));
        let mut tiles = Vec::new();
        if let Some(([columns, rows], side)) = self.plan.grid {
            let stretched = image.resized([columns * side, rows * side], self.resample);
            tiles
                .extend((0..columns * rows).map(|at| stretched.crop([at % columns * side, at / columns * side], side)));
        }
        tiles.extend(self.plan.whole.map(|size| image.resized(size, self.resample).pixels));
        tiles
    }

    /// The image's text in a prompt, with `filler` in the place of each embedding.
    pub fn text(&self, markup: &ImageMarkup, filler: &str) -> String {
        let tokens_of =
            |[width, height]: Size| vec![filler.repeat(width / self.unit); height / self.unit].join(markup.line_break);
        let mut text = markup.open.to_owned();
        if let Some(([columns, rows], side)) = self.plan.grid {
            for row in 1..=rows {
                for column in 1..=columns {
                    text +=
                        &markup.before_tile.replace("{row}", &row.to_string()).replace("{column}", &column.to_string());
                    text += &tokens_of([side; 2]);
                }
                text += markup.after_row_of_tiles;
            }
        }
        if let Some(size) = self.plan.whole {
            text += if self.plan.grid.is_some() { markup.after_tiles } else { "" };
            text += markup.before_whole;
            text += &tokens_of(size);
        }
        text + markup.close
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_image_gets_whole_tokens_within_the_limit() {
        const UNIT: usize = 32;
        let sizings = [
            Sizing::Pixels { min: 1 << 16, max: 1 << 24 },
            Sizing::LongestEdge(1540),
            Sizing::Tokens(280),
            Sizing::Split { longest_edge: 2048, tile: 512, splits: true },
            Sizing::Grid { tokens: [64, 256], tolerance: 2.0, tile: 512, tiles: [2, 10], thumbnail: true },
        ];
        let mut random = fastrand::Rng::with_seed(0);
        for sizing in sizings.repeat(400) {
            let short = 1 + (random.usize(..4000) >> random.u32(..12));
            let mut size = [short, random.usize(short..=(short * 200).min(30_000))];
            random.shuffle(&mut size);
            let max_tokens = random.usize(256..5000);
            let layout = Layout::within((sizing, Resample::Bicubic), UNIT, size, max_tokens);
            let context = format!("{sizing:?} of {size:?} within {max_tokens}: {layout:?}");
            assert!(layout.tile_sizes().as_flattened().iter().all(|&side| side > 0 && side % UNIT == 0), "{context}");
            assert!((1..=max_tokens).contains(&layout.tokens()), "{context}");
        }
    }
}
