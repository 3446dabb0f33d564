//! The paged KV cache, and attention over it.

use std::ops::Range;

use packwise_gguf::TensorType::{self, F16, F32, Q4_0, Q8_0};

use crate::kernel::{Kernel, RUN, lanes, parameters};
use crate::memory::or_placeholder;
use crate::{Activations, Buffer, Error, Gpu, Result, Slots};

/// The positions in a page, as in `pages.wgsl`.
pub const PAGE_TOKENS: usize = 32;
/// The attention kernel has 64 lanes, and needs one for each run of a head.
const MAX_HEAD_DIM: usize = 64 * RUN;
/// With few tokens, as in decoding, the KV positions are split until about this many workgroups have work.
const TARGET_WORKGROUPS: usize = 1024;
/// No split has fewer positions than this.
const MIN_SPLIT_POSITIONS: usize = 128;

/// One layer's KV cache. Each layer has its own buffer, because a single one would exceed the size limit.
pub struct Pages {
    slots: Slots,
    kind: TensorType,
    kv_heads: usize,
    head_dim: usize,
    /// Rows are padded, so that tokens never share a word and wide loads are aligned.
    row_bytes: usize,
}

/// A sequence's part in a chunk.
pub struct SequencePages<'a> {
    /// The positions of its tokens, which are its last.
    pub positions: Range<usize>,
    /// How many leading pages have left the sliding window.
    pub passed: usize,
    /// The ids of the remaining pages.
    pub pages: &'a [usize],
}

/// Tells the kernels each token's position and pages.
#[derive(Default)]
pub struct PageTable {
    buffer: Buffer,
    longest: usize,
}

#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub scale: f32,
    pub causal: bool,
    /// The sliding window: a token sees only the positions that are less than this far from its own.
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
    /// Attention sinks: for each head, the score of an extra position whose value is zero.
    pub sinks: Option<&'a Buffer>,
}

impl Pages {
    pub fn new(kind: TensorType, kv_heads: usize, head_dim: usize) -> Result<Self> {
        if !matches!(kind, F32 | F16 | Q8_0 | Q4_0) {
            return Err(Error::UnsupportedType(kind));
        }
        let row_bytes = kind.row_bytes(head_dim).filter(|_| head_dim.is_multiple_of(RUN) && head_dim <= MAX_HEAD_DIM);
        let wanted = || format!("heads whose size is a multiple of {RUN} up to {MAX_HEAD_DIM}, not {head_dim}");
        let row_bytes = row_bytes.ok_or_else(|| Error::UnsupportedShape(wanted()))?.next_multiple_of(16);
        Ok(Self { slots: Slots::new(2 * kv_heads * PAGE_TOKENS * row_bytes / 4), kind, kv_heads, head_dim, row_bytes })
    }
}

impl Gpu {
    /// Makes a page ready for writing, as a copy of another or with any contents.
    pub fn prepare_page(&mut self, pages: &mut Pages, page: usize, copy_of: Option<usize>) {
        match copy_of {
            Some(_) => self.prepare_slot(&mut pages.slots, page, copy_of),
            None => self.grow(&mut pages.slots, page + 1),
        }
    }

    /// The sequences are in the order of their tokens' rows.
    pub fn write_page_table(&mut self, sequences: &[SequencePages], table: &mut PageTable) {
        let mut words = Vec::new();
        let mut list = 3 * sequences.iter().map(|sequence| sequence.positions.len()).sum::<usize>();
        for SequencePages { positions, passed, pages } in sequences {
            // Where the list would start if it began at position 0. The kernels' sums wrap around too.
            let origin = (list as u32).wrapping_sub(*passed as u32);
            words.extend(positions.clone().flat_map(|position| [position as u32, positions.end as u32, origin]));
            list += pages.len();
        }
        words.extend(sequences.iter().flat_map(|sequence| sequence.pages).map(|&page| page as u32));
        table.longest = sequences.iter().map(|sequence| sequence.positions.end).max().unwrap_or(0);
        self.write(&mut table.buffer, &words);
    }

    /// If the KV cache is quantized, applies the Hadamard transform to each head, as the CPU does, so that no outlier
    /// sets its block's scale. Attention is unchanged if this is done to the queries, the keys, the values and the
    /// result.
    pub fn hadamard(&mut self, pages: &Pages, heads: &mut Activations) {
        if pages.kind.block_values() > 1 {
            self.hadamard_blocks(1 << pages.head_dim.trailing_zeros(), heads);
        }
    }

    /// Writes every token's keys and values to the KV cache, in one dispatch.
    pub fn write_kv(&mut self, table: &PageTable, keys: &Activations, values: &Activations, pages: &mut Pages) {
        let Pages { kind, kv_heads, head_dim, row_bytes, .. } = *pages;
        let words = keys.count * kv_heads * row_bytes / 4;
        let (inputs, parameters) =
            ([&keys.buffer, &values.buffer, &table.buffer], parameters![words, kv_heads, head_dim, row_bytes]);
        self.dispatch(Kernel::WriteKv(kind), &inputs, &[&pages.slots.buffer], parameters, [lanes(words)[0], 2]);
    }

    pub fn attention(
        &mut self,
        options: Attention,
        table: &PageTable,
        pages: &Pages,
        queries: &Activations,
        output: &mut Activations,
    ) {
        let Pages { kind, kv_heads, head_dim, row_bytes, .. } = *pages;
        let (count, heads) = (queries.len() / head_dim, queries.width / head_dim);
        let visible = table.longest.min(options.window.unwrap_or(usize::MAX));
        let splits = (visible / MIN_SPLIT_POSITIONS).min(TARGET_WORKGROUPS / count.max(1)).max(1);
        let mut partial = std::mem::take(&mut self.scratch);
        self.shape(&mut partial, count * splits, head_dim + 2);
        self.shape(output, queries.count, queries.width);

        let inputs = [&pages.slots.buffer, &pages.slots.buffer, &queries.buffer, &table.buffer];
        let (window, cap) = (options.window.unwrap_or(0), options.soft_cap.unwrap_or(0.0));
        let parameters = parameters![
            count,
            heads,
            kv_heads,
            head_dim / RUN,
            row_bytes,
            splits,
            options.causal,
            window,
            cap,
            options.scale
        ];
        self.dispatch(Kernel::Attention(kind), &inputs, &[&partial.buffer], parameters, [count, splits]);
        let inputs = [&partial.buffer, or_placeholder(options.sinks)];
        let parameters = parameters![output.len(), heads, head_dim, splits, options.sinks.is_some()];
        self.dispatch(Kernel::AttentionMerge, &inputs, &[&output.buffer], parameters, lanes(output.len()));
        self.scratch = partial;
    }
}
