//! Flash attention for one block of queries, over one split of the KV cache.
//!
//! Each tile is dequantized once in the L1 cache: keys with a position in each lane, values with a
//! dimension in each lane. Scores and results are then the same small matmul, with no horizontal sums.

use packwise_gguf::TensorType;

use super::state::{PADDING, SoftmaxState};
use super::{AttentionArgs, AttentionTask, KV_TILE};
use crate::activation::{exp, tanh};
use crate::formats::float::{F16, F32, widen};
use crate::isa::{Floats, Ints, Isa, MAX_LANES, StridedRows};
use crate::kernels::BlockKernels;
use crate::{AlignedBuffer, unroll};

/// Fills `states`, one for each of the task's tokens and heads.
#[inline(always)]
pub fn attend<I: Isa>(
    isa: I,
    args: &AttentionArgs,
    task: &AttentionTask,
    states: &mut [f32],
    scratch: &mut AlignedBuffer,
) {
    let AttentionArgs { shape, queries, cache, blocks } = *args;
    let (dim, value_dim, group) = (shape.head_dim, shape.output_dim(), task.heads.len());
    let (rows, state_len) = (task.tokens.len() * group, SoftmaxState::len(value_dim));
    let (padded, padded_values) = (dim.next_multiple_of(PADDING), value_dim.next_multiple_of(PADDING));
    let widest = padded.max(padded_values);
    let scratch = scratch.resize(KV_TILE * (padded + PADDING + widest + rows) + rows * dim);
    // A key that is cached in two parts may end with the padding of the second.
    let (keys, scratch) = scratch.split_at_mut(KV_TILE * (padded + PADDING));
    // It holds a tile's keys before they are transposed, and then its values.
    let (tile_rows, scratch) = scratch.split_at_mut(KV_TILE * widest);
    let (scores, scaled) = scratch.split_at_mut(KV_TILE * rows);
    for (token, scaled) in scaled.chunks_exact_mut(group * dim).enumerate() {
        let start = ((task.row + token) * shape.heads + task.heads.start) * dim;
        for (scaled, query) in scaled.iter_mut().zip(&queries[start..]) {
            *scaled = query * shape.scale;
        }
    }
    for state in states.chunks_exact_mut(state_len) {
        SoftmaxState(state).clear();
    }
    if padded > dim || padded_values > value_dim {
        tile_rows.fill(0.0);
    }

    let ([cached_key_dim, cached_value_dim], value_stride) = (shape.cached_dims(), cache.value_stride());
    let row_bytes = shape.kv_type.row_bytes(cached_key_dim).unwrap_or(0);
    let value_row_bytes = shape.kv_type.row_bytes(cached_value_dim).unwrap_or(0);
    let tiles = task.positions.start / KV_TILE..task.positions.end.div_ceil(KV_TILE);
    for index in tiles.clone() {
        let (tile, first) = (cache.tile(task.sequence, task.kv_head, index), index * KV_TILE);
        let next = cache.tile(task.sequence, task.kv_head, (index + 1).min(tiles.end - 1));
        let count = KV_TILE.min(task.positions.end - first);
        let (kind, stride) = (shape.kv_type, tile.stride);
        let key_tile = CachedTile { blocks, kind, dim: cached_key_dim, count, row_bytes, data: tile.keys, stride };
        let (data, stride) = (tile.values, value_stride.unwrap_or(tile.stride));
        let value_tile = CachedTile { dim: cached_value_dim, row_bytes: value_row_bytes, data, stride, ..key_tile };
        let key_parts = [(&key_tile, 0), (&value_tile, cached_key_dim)];
        for &(part, first_dim) in &key_parts[..1 + usize::from(shape.latent)] {
            part.transpose(isa, tile_rows, &mut keys[first_dim * KV_TILE..]);
        }
        let next_keys = NextTile { start: next.keys.as_ptr(), stride: next.stride, row_bytes, wanted: true };
        let (scaled, keys) = (&*scaled, &*keys);
        for (row, height) in RowBlocks::of::<I>(rows) {
            let out = Out { data: &mut scores[row * KV_TILE..], stride: KV_TILE, add: false };
            matmul(
                isa,
                height,
                (&scaled[row * dim..], dim),
                (keys, KV_TILE),
                out,
                NextTile { wanted: row == 0, ..next_keys },
            );
        }
        for (row, (scores, state)) in
            scores.chunks_exact_mut(KV_TILE).zip(states.chunks_exact_mut(state_len)).enumerate()
        {
            let visible = shape.visible(task.sequence, task.tokens.start + row / group, task.length);
            let visible = visible.start.saturating_sub(first)..visible.end.saturating_sub(first);
            online_softmax(isa, scores, visible, shape.soft_cap, SoftmaxState(state));
        }
        let values = &mut tile_rows[..KV_TILE * padded_values];
        let source = if shape.latent { &key_tile } else { &value_tile };
        source.dequantize_rows(isa, values);
        let stride = value_stride.unwrap_or(next.stride);
        let next_values = NextTile { start: next.values.as_ptr(), stride, row_bytes: value_row_bytes, wanted: true };
        for (row, height) in RowBlocks::of::<I>(rows) {
            let out = Out { data: &mut states[row * state_len..], stride: state_len, add: true };
            matmul(
                isa,
                height,
                (&scores[row * KV_TILE..], KV_TILE),
                (values, padded_values),
                out,
                NextTile { wanted: row == 0, ..next_values },
            );
        }
    }
}

/// `out = factors rows`: each row of `out` is a weighted sum of all of `rows`, taken first to last. `width` is a multiple
/// of [`PADDING`].
#[inline(always)]
pub fn combine_rows<I: Isa>(isa: I, factors: &[f32], rows: &[f32], width: usize, out: &mut [f32]) {
    let depth = rows.len() / width;
    let no_tile = NextTile { start: std::ptr::null(), stride: 0, row_bytes: 0, wanted: false };
    for (row, height) in RowBlocks::of::<I>(out.len() / width) {
        let out = Out { data: &mut out[row * width..], stride: width, add: false };
        matmul(isa, height, (&factors[row * depth..], depth), (rows, width), out, no_tile);
    }
}

/// A tile's keys or values in the KV cache.
struct CachedTile<'a> {
    blocks: &'a dyn BlockKernels,
    kind: TensorType,
    dim: usize,
    count: usize,
    row_bytes: usize,
    data: &'a [u8],
    stride: usize,
}

impl CachedTile<'_> {
    /// Writes the tile to `out` as `[dim][KV_TILE]` floats.
    #[inline(always)]
    fn transpose<I: Isa>(&self, isa: I, scratch: &mut [f32], out: &mut [f32]) {
        if self.kind == TensorType::F16 && self.count == KV_TILE && self.dim.is_multiple_of(8) {
            return transpose::<I, 2>(isa, self.data, self.stride, self.dim, out);
        }
        let padded = self.dim.next_multiple_of(PADDING);
        let rows = &mut scratch[..KV_TILE * padded];
        self.dequantize_rows(isa, rows);
        transpose::<I, 1>(isa, bytemuck::cast_slice(rows), 4 * padded, self.dim.next_multiple_of(4), out);
    }

    /// Writes the rows to `out`, and zeros for the positions that the sequence lacks.
    #[inline(always)]
    fn dequantize_rows<I: Isa>(&self, isa: I, out: &mut [f32]) {
        let (data, stride, padded) = (self.data, self.stride, out.len() / KV_TILE);
        // If the rows are contiguous in both the cache and `out`, they are converted as one long row.
        let joined = stride == self.row_bytes && padded == self.dim;
        let (runs, length) = if joined { (1, self.count) } else { (self.count, 1) };
        for run in 0..runs {
            let (bytes, out) =
                (&data[run * stride..][..length * self.row_bytes], &mut out[run * padded..][..length * self.dim]);
            match self.kind {
                TensorType::F16 => widen::<F16, I>(isa, bytes, out),
                TensorType::F32 => widen::<F32, I>(isa, bytes, out),
                kind => self.blocks.dequantize(kind, bytes, out),
            }
        }
        out[self.count * padded..].fill(0.0);
    }
}

/// Transposes a tile's rows, with `N` values in each word (two halves or one float), into `[dim][KV_TILE]` floats.
#[inline(always)]
fn transpose<I: Isa, const N: usize>(isa: I, data: &[u8], stride: usize, dim: usize, out: &mut [f32]) {
    for position in (0..KV_TILE).step_by(I::LANES) {
        let rows = StridedRows::new(&data[position * stride..], stride, I::LANES, dim * 4 / N);
        for (index, out) in out[..dim * KV_TILE].chunks_exact_mut(4 * N * KV_TILE).enumerate() {
            for (word, out) in isa.load_transposed(rows, 16 * index).into_iter().zip(out.chunks_exact_mut(N * KV_TILE))
            {
                let floats = if N == 2 { word.unpack_f16() } else { [word.as_floats(); 2] };
                for (floats, out) in floats.into_iter().zip(out.chunks_exact_mut(KV_TILE)) {
                    floats.store(&mut out[position..]);
                }
            }
        }
    }
}

/// Turns one query's scores into softmax weights, and rescales its state if they hold a new maximum.
#[inline(always)]
fn online_softmax<I: Isa>(
    isa: I,
    scores: &mut [f32],
    visible: std::ops::Range<usize>,
    soft_cap: Option<f32>,
    state: SoftmaxState,
) {
    let (scores, (values, weights, max_score)) = (&mut scores[..KV_TILE], state.parts());
    if let Some(cap) = soft_cap {
        for scores in scores.chunks_exact_mut(I::LANES) {
            (tanh(isa.load(scores) / isa.floats(cap)) * isa.floats(cap)).store(scores);
        }
    }
    if visible.start > 0 || visible.end < KV_TILE {
        scores[..visible.start.min(KV_TILE)].fill(f32::NEG_INFINITY);
        scores[visible.end.min(KV_TILE)..].fill(f32::NEG_INFINITY);
    }
    let mut top = isa.floats(*max_score);
    for scores in scores.chunks_exact(I::LANES) {
        top = top.max(isa.load(scores));
    }
    let top = top.max_lane();
    if top > *max_score {
        let factor = exp(isa.floats(*max_score - top));
        for values in values.chunks_exact_mut(I::LANES) {
            (isa.load(values) * factor).store(values);
        }
        for at in (0..MAX_LANES).step_by(I::LANES) {
            (isa.load(&weights[at..]) * factor).store(&mut weights[at..]);
        }
        *max_score = top;
    }
    let max_score = isa.floats(*max_score);
    for at in (0..MAX_LANES).step_by(I::LANES) {
        let mut sum = isa.load(&weights[at..]);
        for part in 0..KV_TILE / MAX_LANES {
            let scores = &mut scores[part * MAX_LANES + at..];
            let weights = exp(isa.load(scores) - max_score);
            weights.store(scores);
            sum = sum + weights;
        }
        sum.store(&mut weights[at..]);
    }
}

/// Cuts the query rows into blocks as tall as a register tile, and the remainder into blocks of up to four.
struct RowBlocks {
    row: usize,
    rows: usize,
    tallest: usize,
}

impl RowBlocks {
    #[inline(always)]
    fn of<I: Isa>(rows: usize) -> Self {
        Self { row: 0, rows, tallest: I::TILES.attention_rows }
    }
}

impl Iterator for RowBlocks {
    type Item = (usize, usize);

    #[inline(always)]
    fn next(&mut self) -> Option<(usize, usize)> {
        let (row, left, short) = (self.row, self.rows - self.row, self.tallest.min(4));
        let height = match left {
            // A block of one row is slow, so the block before it leaves it a second row.
            _ if left == short + 1 => short - 1,
            _ if left >= self.tallest => self.tallest,
            _ => left.min(short),
        };
        self.row += height;
        (height > 0).then_some((row, height))
    }
}

struct Out<'a> {
    data: &'a mut [f32],
    stride: usize,
    /// Whether the product is added to what is there.
    add: bool,
}

/// The next tile's keys or values, which are prefetched during the first matmul with this tile.
#[derive(Clone, Copy)]
struct NextTile {
    start: *const u8,
    stride: usize,
    row_bytes: usize,
    wanted: bool,
}

/// `out = a b` for `height` rows of `a`. Each factor comes with its width.
#[inline(always)]
fn matmul<I: Isa>(isa: I, height: usize, a: (&[f32], usize), b: (&[f32], usize), out: Out, next_tile: NextTile) {
    match height {
        8 if const { I::TILES.attention_rows == 8 } => matmul_rows::<I, 8>(isa, a, b, out, next_tile),
        6 if const { I::TILES.attention_rows == 6 } => matmul_rows::<I, 6>(isa, a, b, out, next_tile),
        4 if const { I::TILES.attention_rows >= 4 } => matmul_rows::<I, 4>(isa, a, b, out, next_tile),
        3 => matmul_rows::<I, 3>(isa, a, b, out, next_tile),
        2 => matmul_rows::<I, 2>(isa, a, b, out, next_tile),
        _ => matmul_rows::<I, 1>(isa, a, b, out, next_tile),
    }
}

#[inline(always)]
fn matmul_rows<I: Isa, const R: usize>(
    isa: I,
    (a, depth): (&[f32], usize),
    (b, width): (&[f32], usize),
    out: Out,
    next_tile: NextTile,
) {
    let vectors = (PADDING / I::LANES).min(4);
    let strip = vectors * I::LANES;
    let (a, b) = (StridedRows::of_floats(a, depth, R, depth), StridedRows::of_floats(b, width, depth, width));
    let (mut prefetch_row, mut prefetch_byte) = (if next_tile.wanted { 0 } else { KV_TILE }, 0);
    for column in (0..width).step_by(strip) {
        let mut sums = [[isa.floats(0.0); 4]; R];
        if out.add {
            for (r, sums) in sums.iter_mut().enumerate() {
                for (sum, values) in
                    sums.iter_mut().zip(out.data[r * out.stride + column..][..strip].chunks_exact(I::LANES))
                {
                    *sum = isa.load(values);
                }
            }
        }
        let b = b.columns(4 * column, 4 * strip);
        // Unrolled by four, to share the address arithmetic. In a tile of eight rows, that makes the compiler spill.
        let unrolled = if R == 8 && !next_tile.wanted { 0 } else { depth / 4 * 4 };
        for first in (0..unrolled / 4).map(|quad| 4 * quad) {
            for _ in 0..4 {
                if prefetch_row >= KV_TILE {
                    break;
                }
                isa.prefetch(next_tile.start.wrapping_add(prefetch_row * next_tile.stride + prefetch_byte));
                prefetch_byte += 64;
                if prefetch_byte >= next_tile.row_bytes {
                    (prefetch_row, prefetch_byte) = (prefetch_row + 1, 0);
                }
            }
            let a = a.columns(4 * first, 16);
            unroll!(k in [0, 1, 2, 3] {
                add_outer_product(isa, a.columns(4 * k, 4), b.row(first + k), &mut sums);
            });
        }
        for k in unrolled..depth {
            add_outer_product(isa, a.columns(4 * k, 4), b.row(k), &mut sums);
        }
        for (r, sums) in sums.into_iter().enumerate() {
            for (sum, out) in
                sums.into_iter().zip(out.data[r * out.stride + column..][..strip].chunks_exact_mut(I::LANES))
            {
                sum.store(out);
            }
        }
    }
}

/// Adds to each row of `sums` the floats in `values`, times that row's one float in `column`.
#[inline(always)]
fn add_outer_product<I: Isa, const R: usize>(
    isa: I,
    column: StridedRows,
    values: &[u8],
    sums: &mut [[I::Floats; 4]; R],
) {
    let mut factors = [isa.floats(0.0); R];
    for (r, factor) in factors.iter_mut().enumerate() {
        *factor = isa.floats(bytemuck::pod_read_unaligned(column.row(r)));
    }
    for (c, values) in values.chunks_exact(4 * I::LANES).enumerate() {
        let values = isa.load_f32(values);
        for r in 0..R {
            sums[r][c] = values.mul_add(factors[r], sums[r][c]);
        }
    }
}
