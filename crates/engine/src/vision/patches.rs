//! A tile's patches as a tower's inputs: their pixels and their position embeddings.
//!
//! Rows are in the order of the tokens, and then of the patches within a token. Attention does not depend on the order,
//! and in this one the patches that a connector merges are neighbours.

use packwise_arch::blueprint::{PatchPositions, PositionKind, Tower};
use packwise_kernels::Matrix;

use crate::Position;

pub(super) struct PatchGrid<'a> {
    tower: &'a Tower,
    /// In pixels. Those past the last whole patch are not read.
    width: usize,
    columns: usize,
    rows: usize,
}

/// The most patches along a side that the tower has positions for.
pub(super) fn longest_side(tower: &Tower) -> usize {
    tower.positions.filter(|table| table.kind == PositionKind::PerAxis).map_or(usize::MAX, |table| table.side)
}

impl<'a> PatchGrid<'a> {
    pub fn new(tower: &'a Tower, [width, height]: [usize; 2]) -> Self {
        Self { tower, width, columns: width / tower.patch_size, rows: height / tower.patch_size }
    }

    pub fn len(&self) -> usize {
        self.columns * self.rows
    }

    /// A patch's row and column.
    fn place(&self, patch: usize) -> [usize; 2] {
        let merge = self.tower.merge;
        let (token, within, tokens_across) = (patch / (merge * merge), patch % (merge * merge), self.columns / merge);
        [token / tokens_across * merge + within / merge, token % tokens_across * merge + within % merge]
    }

    pub fn position(&self, patch: usize) -> Position {
        let [row, column] = self.place(patch);
        [row as u32, column as u32, 0]
    }

    /// Writes a patch's normalized values, `[channels, frames, rows, columns]`.
    pub fn read_pixels(&self, pixels: &[u8], patch: usize, out: &mut [f32]) {
        let Tower { patch_size: size, processing, .. } = *self.tower;
        let [top, left] = self.place(patch).map(|index| index * size);
        for (plane, out) in out.chunks_exact_mut(size * size).enumerate() {
            let channel = plane / self.tower.patches.frames;
            let (mean, std) = (processing.mean[channel], processing.std[channel]);
            for (row, out) in out.chunks_exact_mut(size).enumerate() {
                let line = pixels[3 * ((top + row) * self.width + left)..].chunks_exact(3);
                out.iter_mut()
                    .zip(line)
                    .for_each(|(out, pixel)| *out = (f32::from(pixel[channel]) / 255.0 - mean) / std);
            }
        }
    }

    /// Writes a patch's position embedding.
    pub fn read_position(&self, positions: PatchPositions, table: Matrix, patch: usize, out: &mut [f32]) {
        let ([row, column], side) = (self.place(patch), positions.side);
        let terms = if positions.kind == PositionKind::PerAxis {
            vec![(column, 1.0), (side + row, 1.0)]
        } else {
            let [down, across] = [(row, self.rows), (column, self.columns)]
                .map(|(index, length)| interpolation(positions.kind, side, index, length));
            let cell =
                |&(row, weight): &(usize, f32)| across.iter().map(move |term| (row * side + term.0, weight * term.1));
            down.iter().flat_map(cell).collect()
        };
        let mut values = vec![0.0; out.len()];
        out.fill(0.0);
        for (index, weight) in terms {
            table.slice(index..index + 1).dequantize(&mut values);
            out.iter_mut().zip(&values).for_each(|(out, value)| *out += weight * value);
        }
    }
}

/// The indices among `side` learned positions, with their weights, that give position `index` of `length`.
fn interpolation(kind: PositionKind, side: usize, index: usize, length: usize) -> Vec<(usize, f32)> {
    let (center, support) = if kind == PositionKind::CornerAligned {
        (index as f32 * (side - 1) as f32 / (length - 1).max(1) as f32, 1.0)
    } else {
        let scale = side as f32 / length as f32;
        ((index as f32 + 0.5) * scale - 0.5, scale.max(1.0))
    };
    let weight = |source: usize| (source, 1.0 - (source as f32 - center).abs() / support);
    let terms: Vec<(usize, f32)> = (0..side).map(weight).filter(|&(_, weight)| weight > 0.0).collect();
    let total: f32 = terms.iter().map(|(_, weight)| weight).sum();
    terms.into_iter().map(|(source, weight)| (source, weight / total)).collect()
}
