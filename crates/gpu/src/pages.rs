//! The paged KV cache.

use std::ops::Range;

use packwise_gguf::TensorType::{self, F16, F32, Q4_0, Q8_0};

use crate::kernel::{Kernel, RUN, lanes, parameters};
use crate::memory::or_placeholder;
use crate::{Activations, Buffer, Error, Gpu, Result, Rope, Slots};

/// The positions in a page, as in `pages.wgsl`.
pub const PAGE_TOKENS: usize = 32;
/// The attention kernel has 64 lanes, and needs one for each run of a head.
const MAX_HEAD_DIM: usize = 64 * RUN;

/// What a KV cache holds for each token.
#[derive(Clone, Copy, Debug)]
pub struct KvShape {
    pub heads: usize,
    pub key_dim: usize,
    /// Zero if the keys serve as the values too.
    pub value_dim: usize,
    /// Only the last of every `ratio` tokens has a row.
    pub ratio: usize,
}

/// One layer's KV cache. Each layer has its own buffer, because a single one would exceed the size limit.
pub struct Pages {
    pub(crate) slots: Slots,
    pub(crate) kind: TensorType,
    pub(crate) shape: KvShape,
    /// Of a key and of a value. Zeros fill each row up to whole runs, and further so that wide loads are aligned.
    row_bytes: [usize; 2],
}

/// A sequence's part in a chunk.
pub struct SequencePages<'a> {
    /// The positions of its tokens, which are its last.
    pub positions: Range<usize>,
    /// How many leading pages have left the sliding window.
    pub passed: usize,
    /// The ids of the remaining pages.
    pub pages: &'a [usize],
    /// Whether these tokens see each other both ways, as those of an image may.
    pub sees_ahead: bool,
}

/// Tells the kernels each token's position and pages.
#[derive(Default)]
pub struct PageTable {
    pub(crate) buffer: Buffer,
    pub(crate) sequences: usize,
    /// The length of the longest sequence, and the most tokens that one has in this chunk.
    pub(crate) longest: usize,
    pub(crate) most_tokens: usize,
}

impl Pages {
    pub fn new(kind: TensorType, shape: KvShape) -> Result<Self> {
        if !matches!(kind, F32 | F16 | Q8_0 | Q4_0) {
            return Err(Error::UnsupportedType(kind));
        }
        let bytes_of = |dim: usize| match kind.row_bytes(dim.next_multiple_of(RUN)) {
            Some(bytes) if dim <= MAX_HEAD_DIM => Ok(bytes.next_multiple_of(16)),
            _ => Err(Error::UnsupportedShape(format!(
                "heads of whole blocks and at most {MAX_HEAD_DIM} values, not {dim}"
            ))),
        };
        let row_bytes = [bytes_of(shape.key_dim)?, bytes_of(shape.value_dim)?];
        let page_bytes = shape.heads * PAGE_TOKENS.div_ceil(shape.ratio) * (row_bytes[0] + row_bytes[1]);
        Ok(Self { slots: Slots::new(page_bytes / 4), kind, shape, row_bytes })
    }

    /// The parameters that `pages.wgsl` reads, followed by the kernel's own.
    pub(crate) fn parameters(&self, own: &[u32]) -> Vec<u32> {
        [parameters![self.shape.heads, self.row_bytes[0], self.row_bytes[1], self.shape.ratio], own].concat()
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
        let counts = sequences.iter().map(|sequence| sequence.positions.len());
        let (mut words, mut spans) = (Vec::<u32>::new(), Vec::<u32>::new());
        let mut list = 4 * counts.clone().sum::<usize>() + 2 * sequences.len();
        for &SequencePages { ref positions, passed, pages, sees_ahead } in sequences {
            spans.extend(parameters![words.len() / 4, positions.len()]);
            // Where the list would start if it began at position 0. The kernels' sums wrap around too.
            let origin = (list as u32).wrapping_sub(passed as u32);
            let token = |position: usize| [position as u32, positions.end as u32, origin, sees_ahead.into()];
            words.extend(positions.clone().flat_map(token));
            list += pages.len();
        }
        words.extend(spans);
        words.extend(sequences.iter().flat_map(|sequence| sequence.pages).map(|&page| page as u32));
        table.sequences = sequences.len();
        table.longest = sequences.iter().map(|sequence| sequence.positions.end).max().unwrap_or(0);
        table.most_tokens = counts.max().unwrap_or(0);
        self.write(&mut table.buffer, &words);
    }

    /// Writes every token's keys and values to the KV cache, in one dispatch. `values` are not read if it has none.
    ///
    /// With `rope`, the cache takes the rotated keys, and any queries are rotated in place.
    pub fn write_kv(
        &mut self,
        table: &PageTable,
        [keys, values]: [&Activations; 2],
        rope: Option<(Rope, Option<&mut Activations>)>,
        pages: &mut Pages,
    ) {
        let KvShape { heads: kv_heads, key_dim, value_dim, .. } = pages.shape;
        let (rope, queries) = rope.map_or((None, None), |(rope, queries)| (Some(rope), queries.map(|rows| &*rows)));
        let (heads, pairs) = (queries.map_or(0, |rows| rows.width / key_dim), rope.map_or(0, Rope::pairs));
        let adjacent = rope.is_some_and(|rope| rope.adjacent);
        let parameters = pages.parameters(parameters![keys.count, key_dim, value_dim, heads, pairs, adjacent]);
        let angles = or_placeholder(rope.map(|rope| &rope.angles.buffer));
        let inputs = [&table.buffer, angles, &keys.buffer, &values.buffer];
        let outputs = [or_placeholder(queries.map(|rows| &rows.buffer)), &pages.slots.buffer];
        let items = (kv_heads * pages.row_bytes[0].max(pages.row_bytes[1]) / 4).max(heads * pairs);
        let grid = [lanes(keys.count * items)[0], 2 + usize::from(queries.is_some())];
        self.dispatch(Kernel::WriteKv(pages.kind), &inputs, &outputs, &parameters, grid);
    }
}
