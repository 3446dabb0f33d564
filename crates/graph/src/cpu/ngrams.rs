//! Looks up the embeddings of the n-grams that end at each token.

use packwise_arch::blueprint::NgramTable;

use super::{Executor, paged};
use crate::{BufferId, StateId};

impl Executor<'_> {
    pub(super) fn ngram_rows(&mut self, table: &NgramTable, state: StateId, output: BufferId) {
        let tokens = paged(self.sequences).tokens().to_vec();
        let (mut rows, mut rest) = (Vec::with_capacity(tokens.len() * table.sizes.len()), tokens.iter());
        self.sequences.with_state(state, &mut |states| {
            for (count, earlier) in states {
                rest.by_ref().take(*count).for_each(|&token| push_ngram_rows(table, token, earlier, &mut rows));
            }
        });

        let (matrix, scale) = (self.weights.matrix(table.rows, table.width), self.weights.encoding(table.rows).scale);
        let output = self.workspace.buffers[output].reshape(tokens.len(), table.sizes.len() * table.width);
        // Rows lie anywhere in a very large table, so each is a task that may wait for the disk.
        self.cpu.pool().for_chunks(output, table.width, |index, output| {
            matrix.slice(rows[index]..rows[index] + 1).dequantize(output);
            if let Some(scale) = scale {
                output.iter_mut().for_each(|value| *value *= scale[0]);
            }
        });
    }
}

/// Adds the index of each head's row for a token, and then adds the token to `earlier`.
///
/// That holds the earlier tokens, latest first. Each is its id plus one, and zero stands for the separator.
pub fn push_ngram_rows(table: &NgramTable, token: u32, earlier: &mut [f32], rows: &mut Vec<usize>) {
    let mut heads = table.offsets.iter().zip(&table.sizes);
    let mut hash = u64::from(token) * table.multipliers[0];
    for (bits, multiplier) in earlier.iter().zip(&table.multipliers[1..]) {
        hash ^= u64::from(bits.to_bits().checked_sub(1).unwrap_or(table.separator)) * multiplier;
        let of_this_length = heads.by_ref().take(table.sizes.len() / earlier.len());
        rows.extend(of_this_length.map(|(offset, size)| (offset + hash % size) as usize));
    }
    earlier.rotate_right(1);
    earlier[0] = f32::from_bits(token + 1);
    if token == table.separator {
        earlier.fill(0.0);
    }
}
