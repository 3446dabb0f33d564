//! The arithmetic of hyper-connections.

use packwise_arch::blueprint::ConstrainedConnection;

use super::{Executor, sigmoid};
use crate::BufferId;

impl Executor<'_> {
    pub(super) fn stream_weights(&mut self, connection: &ConstrainedConnection, logits: BufferId) {
        let ConstrainedConnection { streams, iterations, epsilon, .. } = *connection;
        let (scales, bias) = (self.weights.vector(connection.scales), self.weights.vector(connection.bias));
        self.cpu.pool().for_chunks(&mut self.workspace.buffers[logits], bias.len(), |_, row| {
            for (index, (value, bias)) in row.iter_mut().zip(bias.iter()).enumerate() {
                let part = (index / streams).min(2);
                let logit = *value * scales[part] + bias;
                *value = match part {
                    0 => sigmoid(logit) + epsilon,
                    1 => 2.0 * sigmoid(logit),
                    _ => logit,
                };
            }
            if row.len() > streams {
                sinkhorn(&mut row[2 * streams..], streams, iterations, epsilon);
            }
        });
    }

    pub(super) fn combine_streams(&mut self, streams: usize, buffers: [BufferId; 3]) {
        let [x, weights, y] = self.workspace.buffers.disjoint(buffers);
        let (width, outputs) = (x.width() / streams, weights.width() / streams);
        self.cpu.pool().for_rows(y.reshape(x.rows(), outputs * width), width, |index, y| {
            let (row, output) = (index / outputs, index % outputs);
            y.fill(0.0);
            for (x, weights) in x.row(row).chunks_exact(width).zip(weights.row(row).chunks_exact(outputs)) {
                let weight = weights[output];
                y.iter_mut().zip(x).for_each(|(y, x)| *y += weight * x);
            }
        });
    }

    pub(super) fn mean_of_streams(&mut self, streams: usize, buffers: [BufferId; 2]) {
        let [x, y] = self.workspace.buffers.disjoint(buffers);
        let (width, share) = (x.width() / streams, (streams as f32).recip());
        self.cpu.pool().for_rows(y.reshape(x.rows(), width), width, |row, y| {
            y.fill(0.0);
            for x in x.row(row).chunks_exact(width) {
                y.iter_mut().zip(x).for_each(|(y, x)| *y += share * x);
            }
        });
    }

    pub(super) fn match_streams(&mut self, streams: usize, buffers: [BufferId; 3]) {
        let [keys, queries, y] = self.workspace.buffers.disjoint(buffers);
        let width = keys.width() / streams;
        self.cpu.pool().for_chunks(y.reshape(keys.rows(), streams), streams, |row, gates| {
            let pairs = keys.row(row).chunks_exact(width).zip(queries.row(row).chunks_exact(width));
            for (gate, (key, query)) in gates.iter_mut().zip(pairs) {
                let dot = key.iter().zip(query).map(|(key, query)| key * query).sum::<f32>() / (width as f32).sqrt();
                *gate = sigmoid(if dot == 0.0 { 0.0 } else { dot.abs().max(1e-6).sqrt().copysign(dot) });
            }
        });
    }
}

/// Takes the softmax of each row, and then normalizes columns and rows in turn, beginning and ending with the columns.
fn sinkhorn(matrix: &mut [f32], size: usize, iterations: usize, epsilon: f32) {
    for row in matrix.chunks_exact_mut(size) {
        let largest = row.iter().copied().fold(f32::MIN, f32::max);
        row.iter_mut().for_each(|value| *value = libm::expf(*value - largest));
        let total: f32 = row.iter().sum();
        row.iter_mut().for_each(|value| *value = *value / total + epsilon);
    }
    for turn in 0..2 * iterations - 1 {
        let (line_step, value_step) = if turn % 2 == 0 { (1, size) } else { (size, 1) };
        for line in 0..size {
            let places = (0..size).map(|at| line * line_step + at * value_step);
            let total = places.clone().map(|place| matrix[place]).sum::<f32>() + epsilon;
            places.for_each(|place| matrix[place] /= total);
        }
    }
}
