//! From tokens to the first hidden states.

use std::f32::consts::FRAC_1_SQRT_2;

use packwise_arch::blueprint::{Embedding, MtpInput, PerLayerEmbedding, TensorId};

use super::Lowering;
use crate::builder::Value;
use crate::{HostOp, Input, Op, RowIndex};

impl Lowering<'_> {
    pub(super) fn embedding(&mut self, embedding: &Embedding) -> Value {
        let width = self.description.blueprint().hidden;
        let mut hidden = self.get_rows("hidden", embedding.tokens, width, RowIndex::Token);
        hidden = self.scale(embedding.scale, hidden);
        hidden = self.graph.map(Op::Host(HostOp::InsertEmbeddings), &[hidden]);
        if let Some(table) = embedding.token_types {
            let token_types = self.get_rows("token_types", table, width, RowIndex::TokenType);
            hidden = self.graph.map(Op::Add, &[hidden, token_types]);
        }
        if let Some(table) = embedding.positions {
            let positions = self.get_rows("positions", table, width, RowIndex::Position);
            hidden = self.graph.map(Op::Add, &[hidden, positions]);
        }
        hidden = self.norm(&embedding.norm, hidden);
        if let Some(per_layer) = &embedding.per_layer {
            self.per_layer_inputs = Some(self.per_layer_embedding(per_layer, hidden));
        }
        match &embedding.mtp_input {
            Some(mtp) => self.mtp_input(mtp, hidden),
            None => hidden,
        }
    }

    /// Returns `[tokens, layers * width]`.
    fn per_layer_embedding(&mut self, embedding: &PerLayerEmbedding, hidden: Value) -> Value {
        let mut projected = self.linear("per_layer_inputs", &embedding.projection, hidden);
        projected = self.scale((hidden.width as f32).sqrt().recip(), projected);
        projected = self.norm(&Some(embedding.norm), projected);
        let mut rows = self.get_rows("per_layer_rows", embedding.tokens, projected.width, RowIndex::Token);
        rows = self.scale((embedding.width as f32).sqrt(), rows);
        let sum = self.graph.map(Op::Add, &[projected, rows]);
        self.scale(FRAC_1_SQRT_2, sum)
    }

    fn mtp_input(&mut self, mtp: &MtpInput, embeddings: Value) -> Value {
        let previous = self.input(Input::PreviousHidden, "previous_hidden", embeddings.width);
        let parts = [self.norm(&Some(mtp.embedding_norm), embeddings), self.norm(&Some(mtp.hidden_norm), previous)];
        let joined = self.graph.compute("joined", 2 * embeddings.width, Op::Host(HostOp::Concat), &parts);
        self.linear("hidden", &mtp.projection, joined)
    }

    /// A row of a table for each token, with its LoRA update if the model has an adapter.
    fn get_rows(&mut self, name: &'static str, table: TensorId, width: usize, index: RowIndex) -> Value {
        let rows = self.graph.compute(name, width, Op::GetRows { table, width, index }, &[]);
        let Some((a, b)) = self.description.lora_of_table(table) else { return rows };
        let low_rank = self.graph.compute("lora_a", b.inputs, Op::GetRows { table: a, width: b.inputs, index }, &[]);
        let update = self.graph.matmul("lora_b", &b, low_rank);
        self.graph.map(Op::Add, &[rows, update])
    }
}
