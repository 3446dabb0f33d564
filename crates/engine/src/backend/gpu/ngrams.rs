//! N-gram embeddings. Their table is far larger than a GPU's memory and few of its rows are read, so it stays in the
//! mapped file, and the host looks the rows up.

use packwise_arch::blueprint::NgramTable;
use packwise_gguf::Tensor;
use packwise_graph::cpu::push_ngram_rows;
use packwise_graph::{Op, StateId};
use packwise_kernels::{dequantize, supports};

use crate::backend::Program;
use crate::batch::Batch;
use crate::{Error, Result};

pub(super) struct NgramLookups(Vec<Lookup>);

struct Lookup {
    state: StateId,
    tensor: Tensor,
    scale: f32,
    /// Each sequence's last tokens, `length` of them, by the id of its state.
    earlier: Vec<f32>,
    length: usize,
}

impl NgramLookups {
    pub fn new(program: &Program) -> Result<Self> {
        let mut lookups = Vec::new();
        for step in program.steps() {
            let Op::NgramRows { ref table, state } = step.op else { continue };
            let link = &program.description.links()[table.rows.0];
            let (tensor, scale) =
                (link.stored(program.file), link.storage.scale.as_ref().map_or(1.0, |scale| scale[0]));
            if !supports(tensor.kind()) {
                return Err(Error::TensorType { name: link.tensor.clone(), kind: tensor.kind() });
            }
            lookups.push(Lookup {
                state,
                tensor,
                scale,
                earlier: Vec::new(),
                length: program.graph.states[state.0].values,
            });
        }
        Ok(Self(lookups))
    }

    pub fn prepare_state(&mut self, state: usize, copy_of: Option<usize>) {
        for Lookup { earlier, length, .. } in &mut self.0 {
            let range = |id: usize| id * *length..(id + 1) * *length;
            earlier.resize(earlier.len().max(range(state).end), 0.0);
            match copy_of {
                Some(source) => earlier.copy_within(range(source), range(state).start),
                None => earlier[range(state)].fill(0.0),
            }
        }
    }

    /// The rows of each token's n-grams, side by side.
    pub fn rows(&mut self, table: &NgramTable, state: StateId, batch: &Batch) -> Vec<f32> {
        let lookup = self.0.iter_mut().find(|lookup| lookup.state == state).expect("each such step has a lookup");
        let mut rows = Vec::new();
        for span in &batch.spans {
            let earlier = &mut lookup.earlier[span.state_id * lookup.length..][..lookup.length];
            batch.tokens[span.rows.clone()].iter().for_each(|&token| push_ngram_rows(table, token, earlier, &mut rows));
        }
        let mut values = vec![0.0; rows.len() * table.width];
        for (&row, values) in rows.iter().zip(values.chunks_exact_mut(table.width)) {
            let blocks = lookup.tensor.slice_rows(row..row + 1);
            dequantize(blocks.kind(), blocks.data(), values).expect("the type was checked");
            values.iter_mut().for_each(|value| *value *= lookup.scale);
        }
        values
    }
}
