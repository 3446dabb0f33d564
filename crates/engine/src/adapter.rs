//! Applies a LoRA adapter with the operations that every back end has. The base weights are never changed.

use packwise_arch::Description;
use packwise_arch::blueprint::{Linear, TensorId};

use crate::backend::Buffer::{self, Narrow, Update};
use crate::backend::{Combine, Index};
use crate::pass::Pass;
use crate::{Device, Options, Result};

/// The model with the adapter that the options name, if any.
pub(crate) fn attach(description: Description, options: &Options) -> Result<Description> {
    let Some(adapter) = &options.adapter else { return Ok(description) };
    // The GPU's kernels read rows 16 values at a time.
    Ok(description.adapted(adapter, if options.device == Device::Gpu { 16 } else { 1 })?)
}

impl Pass<'_, '_> {
    /// Adds the adapter's share to products that have just been made of `input`.
    pub(crate) fn adapt(&mut self, input: Buffer, outputs: &[(&Linear, Buffer)]) {
        for &(linear, output) in outputs {
            if let Some([a, b]) = self.description.lora_of(linear) {
                self.backend.project(input, &[(&a, Narrow)]); // [tokens, rank]
                self.widen(&b, output);
            }
        }
    }

    /// Takes a row of a table for each token, with the adapter's share.
    pub(crate) fn look_up(&mut self, table: TensorId, width: usize, index: Index, output: Buffer) {
        self.backend.look_up(self.plan, table, width, index, output);
        if let Some((a, b)) = self.description.lora_of_table(table) {
            self.backend.look_up(self.plan, a, b.inputs, index, Narrow); // [tokens, rank]
            self.widen(&b, output);
        }
    }

    fn widen(&mut self, b: &Linear, output: Buffer) {
        self.backend.project(Narrow, &[(b, Update)]);
        self.backend.combine(Combine::Add, output, Update);
    }
}
