//! Pools groups of tokens by an online softmax, so that an unfinished group takes only a few numbers for each channel.

use super::{Executor, paged, transpose};
use crate::{BufferId, Compress};

/// The channels of one task.
const TASK_CHANNELS: usize = 32;

/// The largest score so far, the sum of the weights, and the weighted sum of the values. It is empty if all are zero.
type Pool = [f32; Compress::STATE_PER_VALUE];

fn add([largest, total, sum]: Pool, value: f32, score: f32) -> Pool {
    if total == 0.0 {
        [score, 1.0, value]
    } else if score > largest {
        let factor = libm::expf(largest - score);
        [score, total * factor + 1.0, sum * factor + value]
    } else {
        let weight = libm::expf(score - largest);
        [largest, total + weight, sum + weight * value]
    }
}

impl Executor<'_> {
    pub(super) fn compress(&mut self, op: &Compress, inputs: &[BufferId], output: BufferId) {
        let (Compress { ratio, width, .. }, cpu, buffers) = (*op, &*self.cpu, &mut self.workspace.buffers);
        let (values, bias) = (&buffers[inputs[0]], op.bias.map(|bias| self.weights.vector(bias)));
        let gates = inputs.get(1).map(|&gates| &buffers[gates]).zip(bias.as_deref());
        let (rows, sequences) = (values.rows(), paged(self.sequences).sequences().to_vec());
        // Where groups overlap, a channel has a pool for the next group and then one for the current group.
        let pools = values.width() / width;

        let mut by_channel = vec![0.0; width * rows];
        self.sequences.with_state(op.state, &mut |states| {
            let mut first_row = 0;
            for (sequence, (_, state)) in sequences.iter().zip(states) {
                let channels = state.as_chunks_mut().0.chunks_exact_mut(pools).zip(by_channel.chunks_exact_mut(rows));
                let mut channels: Vec<(&mut [Pool], &mut [f32])> = channels.collect();
                cpu.pool().for_chunks(&mut channels, TASK_CHANNELS, |task, channels| {
                    for (row, slot) in (first_row..).zip(sequence.length - sequence.tokens..sequence.length) {
                        for (channel, (state, entries)) in (task * TASK_CHANNELS..).zip(&mut *channels) {
                            for (pool, column) in state.iter_mut().zip((channel..).step_by(width)) {
                                let score = gates.map_or(0.0, |(gates, bias)| {
                                    gates.row(row)[column] + bias[slot % ratio * pools * width + column]
                                });
                                *pool = add(*pool, values.row(row)[column], score);
                            }
                            if slot % ratio == ratio - 1 {
                                state.rotate_right(1);
                                let [_, total, sum] = std::mem::take(&mut state[0]);
                                entries[row] = sum / total;
                            }
                        }
                    }
                });
                first_row += sequence.tokens;
            }
        });
        transpose(&by_channel, rows, buffers[output].reshape(rows, width));
    }
}
