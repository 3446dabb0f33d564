//! Attention over the paged KV cache: dense, or over what an indexer selects.

use crate::kernel::{Kernel, RUN, lanes, parameters};
use crate::memory::or_placeholder;
use crate::{Activations, Buffer, Error, Gpu, KvShape, PageTable, Pages, Result, Variant};

/// With few tokens, as in decoding, the KV positions are split until about this many workgroups have work.
const TARGET_WORKGROUPS: usize = 1024;
/// No split has fewer positions than this.
const MIN_SPLIT_POSITIONS: usize = 128;
/// The queries in a tile. The tiled kernel is used if a sequence fills half of one.
const TILE_QUERIES: usize = 32;

#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub scale: f32,
    pub causal: bool,
    /// The sliding window: a token sees only the positions that are less than this far from its own.
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
    /// Attention sinks: for each head, the score of an extra position whose value is zero.
    pub sinks: Option<&'a Buffer>,
    /// Whether a key is the cached key and value side by side, and a value is the cached key.
    pub latent: bool,
}

/// Rows of one KV cache that each token attends to.
#[derive(Clone, Copy)]
pub struct Keys<'a> {
    pub table: &'a PageTable,
    pub pages: &'a Pages,
    pub visible: Visible<'a>,
}

/// Here a selection is what [`Gpu::select`] gives.
#[derive(Clone, Copy)]
pub enum Visible<'a> {
    Window,
    /// The rows of a cache that has one for each group of tokens: those selected, or else all.
    Entries(Option<&'a Activations>),
    /// The tokens of the selected groups of this many, and those of the unfinished group.
    Groups(usize, &'a Activations),
}

/// One dispatch of an attention kernel.
struct Pass<'a> {
    keys: Keys<'a>,
    is_tiled: bool,
    /// The most positions that a token sees.
    positions: usize,
    splits: usize,
}

impl Attention<'_> {
    /// Only the end of a query can be padded, so a latent must be whole runs.
    pub fn check_latent(size: usize) -> Result<()> {
        let wanted = || Error::UnsupportedShape(format!("latents whose size is a multiple of {RUN}, not {size}"));
        size.is_multiple_of(RUN).then_some(()).ok_or_else(wanted)
    }

    /// The sizes of a head's query and of its result.
    fn head_dims(&self, shape: KvShape) -> (usize, usize) {
        match shape.value_dim {
            0 => (shape.key_dim, shape.key_dim),
            rest if self.latent => (shape.key_dim + rest, shape.key_dim),
            value_dim => (shape.key_dim, value_dim),
        }
    }

    fn padded_head_dims(&self, shape: KvShape) -> (usize, usize) {
        let (query_dim, output_dim) = self.head_dims(shape);
        (query_dim.next_multiple_of(RUN), output_dim.next_multiple_of(RUN))
    }
}

impl<'a> Keys<'a> {
    /// The kernel's number for what is visible, the size of a group, and any selection.
    fn encode(&self) -> (usize, usize, Option<&'a Activations>) {
        match self.visible {
            Visible::Window => (0, 1, None),
            Visible::Entries(selection) => (1, self.pages.shape.ratio, selection),
            Visible::Groups(size, selection) => (2, size, Some(selection)),
        }
    }

    fn most_positions(&self, window: Option<usize>) -> usize {
        let longest = self.table.longest;
        match self.visible {
            Visible::Window => window.map_or(longest, |window| longest.min(window + self.table.most_tokens)),
            Visible::Entries(None) => longest / self.pages.shape.ratio,
            Visible::Entries(Some(selection)) => selection.width / 2,
            Visible::Groups(size, selection) => longest.min(size * (selection.width / 2 + 1)),
        }
    }
}

impl Gpu {
    /// One softmax over the rows of all of `keys`, whose heads have the same sizes.
    pub fn attention(&mut self, options: Attention, keys: &[Keys], queries: &Activations, output: &mut Activations) {
        let (query_dim, output_dim) = options.head_dims(keys[0].pages.shape);
        self.with_padded(queries, query_dim, |gpu, queries| {
            gpu.unpadding(output, output_dim, |gpu, output| gpu.padded_attention(options, keys, queries, output));
        });
    }

    fn padded_attention(&mut self, options: Attention, keys: &[Keys], queries: &Activations, output: &mut Activations) {
        let (query_dim, output_dim) = options.padded_head_dims(keys[0].pages.shape);
        let (count, heads) = (queries.len() / query_dim, queries.width / query_dim);
        let passes = keys.iter().map(|&keys| {
            let is_tiled = self.tuning.has(Variant::TiledAttention)
                && matches!(keys.visible, Visible::Window)
                && 2 * keys.table.most_tokens * heads / keys.pages.shape.heads >= TILE_QUERIES;
            let workgroups = if is_tiled { count.div_ceil(TILE_QUERIES) } else { count };
            let positions = keys.most_positions(options.window);
            let splits = (positions / MIN_SPLIT_POSITIONS).min(TARGET_WORKGROUPS / workgroups.max(1)).max(1);
            Pass { keys, is_tiled, positions, splits }
        });
        let passes: Vec<Pass> = passes.collect();
        let all_splits: usize = passes.iter().map(|pass| pass.splits).sum();
        self.shape(output, queries.count, heads * output_dim);
        if all_splits == 1 {
            return self.attention_pass(options, &passes[0], [0, 1], queries, output);
        }

        let (mut partial, mut first_split) = (std::mem::take(&mut self.scratch), 0);
        self.shape(&mut partial, count * all_splits, output_dim + 2);
        for pass in &passes {
            self.attention_pass(options, pass, [first_split, all_splits], queries, &partial);
            first_split += pass.splits;
        }
        let inputs = [&partial.buffer, or_placeholder(options.sinks)];
        let parameters = parameters![output.len(), heads, output_dim, all_splits, options.sinks.is_some()];
        self.dispatch(Kernel::AttentionMerge, &inputs, &[&output.buffer], parameters, lanes(output.len()));
        self.scratch = partial;
    }

    fn attention_pass(
        &mut self,
        options: Attention,
        pass: &Pass,
        [first_split, all_splits]: [usize; 2],
        queries: &Activations,
        output: &Activations,
    ) {
        let (Keys { table, pages, .. }, splits) = (pass.keys, pass.splits);
        let ((query_dim, output_dim), kind) = (options.padded_head_dims(pages.shape), pages.kind);
        let (heads, (visible, group_size, selection)) = (queries.width / query_dim, pass.keys.encode());
        let parameters = pages.parameters(parameters![
            queries.count,
            heads,
            query_dim / RUN,
            pages.shape.key_dim.div_ceil(RUN),
            output_dim / RUN,
            options.latent || pages.shape.value_dim == 0,
            splits,
            first_split,
            all_splits,
            options.causal,
            options.window.unwrap_or(0),
            options.soft_cap.unwrap_or(0.0),
            options.scale,
            options.sinks.is_some(),
            visible,
            group_size,
            selection.map_or(0, |pairs| pairs.width / 2),
        ]);
        let mut inputs = vec![&pages.slots.buffer, &table.buffer, &queries.buffer, or_placeholder(options.sinks)];
        let (kernel, grid) = if pass.is_tiled {
            let tiles = (table.most_tokens * heads / pages.shape.heads).div_ceil(TILE_QUERIES);
            let kernel = Kernel::TiledAttention { kind, chunks: output_dim.div_ceil(64) };
            (kernel, [tiles * pages.shape.heads * splits, table.sequences])
        } else {
            inputs.push(or_placeholder(selection.map(|pairs| &pairs.buffer)));
            (Kernel::Attention(kind), [queries.count * heads, splits])
        };
        // Without tiles, each product waits for its own load.
        let cost =
            queries.count * heads * pass.positions * (query_dim + output_dim) * if pass.is_tiled { 1 } else { 4 };
        self.dispatch_sliced(kernel, &inputs, &[&output.buffer], &parameters, grid, cost);
    }

    /// An indexer's choice of each token's `count` best rows of a cache, as [`top_k`](Self::top_k) gives them. For a token
    /// that has fewer before it, those come first.
    pub fn select(
        &mut self,
        (table, pages): (&PageTable, &Pages),
        queries: &Activations,
        head_weights: Option<&Activations>,
        count: usize,
        selection: &mut Activations,
    ) {
        let KvShape { key_dim, ratio, .. } = pages.shape;
        let (mut scores, groups) = (std::mem::take(&mut self.scratch), (table.longest / ratio).max(count));
        self.shape(&mut scores, queries.count, groups);
        let (heads, runs) = (queries.width / key_dim, key_dim.div_ceil(RUN));
        let parameters = pages.parameters(parameters![groups, heads, runs, head_weights.is_some()]);
        let head_weights = or_placeholder(head_weights.map(|weights| &weights.buffer));
        let (grid, cost) = ([lanes(groups)[0], queries.count], 4 * groups * queries.len());
        self.with_padded(queries, key_dim, |gpu, queries| {
            let inputs = [&pages.slots.buffer, &table.buffer, &queries.buffer, head_weights];
            gpu.dispatch_sliced(Kernel::IndexScores(pages.kind), &inputs, &[&scores.buffer], &parameters, grid, cost);
        });
        self.top_k(&scores, count, selection);
        self.scratch = scores;
    }
}
