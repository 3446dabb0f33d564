//! The paged cache of keys and values, and attention over it.

use std::ops::Range;

use packwise_gguf::TensorType::{self, F16, F32, Q4_0, Q8_0};

use crate::kernel::{Kernel, RUN, lanes, parameters};
use crate::memory::or_none;
use crate::{Buffer, Error, Gpu, Result, Rows, Slots};

/// The positions in a page, as in `pages.wgsl`.
pub const PAGE_TOKENS: usize = 32;
/// The attention kernel has 64 lanes, and needs one for each run of a head.
const LARGEST_HEAD: usize = 64 * RUN;
/// Where there are few tokens, their positions are shared out until about this many groups have work.
const BUSY_GROUPS: usize = 1024;
/// No share has fewer positions than this.
const SHARE_POSITIONS: usize = 128;

/// One layer's keys and values. Each layer has a buffer of its own, because one for all would soon be too large.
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
    /// The number of pages, at the start, that have left the window.
    pub passed: usize,
    /// The numbers of the rest.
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
    /// A token sees only this many positions, its own included.
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
    /// For each head, the score of an extra position whose value is zero.
    pub sinks: Option<&'a Buffer>,
}

impl Pages {
    pub fn new(kind: TensorType, kv_heads: usize, head_dim: usize) -> Result<Self> {
        if !matches!(kind, F32 | F16 | Q8_0 | Q4_0) {
            return Err(Error::UnsupportedType(kind));
        }
        let row_bytes = kind.row_bytes(head_dim).filter(|_| head_dim.is_multiple_of(RUN) && head_dim <= LARGEST_HEAD);
        let wanted = || format!("heads whose size is a multiple of {RUN} up to {LARGEST_HEAD}, not {head_dim}");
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

    /// If the pages are quantized, rotates each head so that no one value sets its block's step, as the CPU does.
    /// Attention is unchanged if this is done to the queries, the keys, the values and the result.
    pub fn spread(&mut self, pages: &Pages, heads: &mut Rows) {
        if pages.kind.block_values() > 1 {
            let length = 1_usize << pages.head_dim.trailing_zeros();
            let count = heads.len() / length;
            self.dispatch(Kernel::Spread, &[], &[&heads.buffer], parameters![count, length], [count, 1]);
        }
    }

    /// Writes every token's keys and values, in one dispatch.
    pub fn remember(&mut self, table: &PageTable, keys: &Rows, values: &Rows, pages: &mut Pages) {
        let Pages { kind, kv_heads, head_dim, row_bytes, .. } = *pages;
        let words = keys.count * kv_heads * row_bytes / 4;
        let (inputs, parameters) =
            ([&keys.buffer, &values.buffer, &table.buffer], parameters![words, kv_heads, head_dim, row_bytes]);
        self.dispatch(Kernel::Remember(kind), &inputs, &[&pages.slots.buffer], parameters, [lanes(words)[0], 2]);
    }

    pub fn attend(&mut self, how: Attention, table: &PageTable, pages: &Pages, queries: &Rows, output: &mut Rows) {
        let Pages { kind, kv_heads, head_dim, row_bytes, .. } = *pages;
        let (count, heads) = (queries.len() / head_dim, queries.width / head_dim);
        let seen = table.longest.min(how.window.unwrap_or(usize::MAX));
        let shares = (seen / SHARE_POSITIONS).min(BUSY_GROUPS / count.max(1)).max(1);
        let mut partial = std::mem::take(&mut self.scratch);
        self.shape(&mut partial, count * shares, head_dim + 2);
        self.shape(output, queries.count, queries.width);

        let inputs = [&pages.slots.buffer, &pages.slots.buffer, &queries.buffer, &table.buffer];
        let (window, cap) = (how.window.unwrap_or(0), how.soft_cap.unwrap_or(0.0));
        let parameters =
            parameters![count, heads, kv_heads, head_dim / RUN, row_bytes, shares, how.causal, window, cap, how.scale];
        self.dispatch(Kernel::Attend(kind), &inputs, &[&partial.buffer], parameters, [count, shares]);
        let inputs = [&partial.buffer, or_none(how.sinks)];
        let parameters = parameters![output.len(), heads, head_dim, shares, how.sinks.is_some()];
        self.dispatch(Kernel::Merge, &inputs, &[&output.buffer], parameters, lanes(output.len()));
        self.scratch = partial;
    }
}
