//! Matrices that are stored with their scale apart, or Hadamard-folded.

use crate::kernel::{Kernel, lanes, parameters};
use crate::memory::or_placeholder;
use crate::{Activations, Buffer, Error, Function, Gpu, Projection, Result, Stack};

/// The Hadamard kernel holds a block in workgroup memory.
const MAX_BLOCK_SIZE: usize = 1024;

/// What must be done around a product with a stored matrix. The default does nothing.
#[derive(Default)]
pub struct Encoding {
    /// One factor, or one for each expert or head, and their number.
    pub scale: Option<(Buffer, usize)>,
    pub fold: Option<Fold>,
}

/// The stored matrix multiplies the Hadamard transform of each block of `x[:, order] * signs`.
pub struct Fold {
    pub order: Option<Buffer>,
    pub signs: Buffer,
    pub block_size: usize,
}

impl Encoding {
    pub fn is_plain(&self) -> bool {
        self.scale.is_none() && self.fold.is_none()
    }
}

impl Fold {
    pub fn check(block_size: usize) -> Result<()> {
        if block_size > MAX_BLOCK_SIZE {
            let wanted = format!("Hadamard blocks of at most {MAX_BLOCK_SIZE}, not {block_size}");
            return Err(Error::UnsupportedShape(wanted));
        }
        Ok(())
    }
}

impl Gpu {
    /// [`project`](Self::project), for the weights that a stored matrix stands for.
    pub fn project_encoded(
        &mut self,
        (projection, encoding): (Projection, &Encoding),
        input: &Activations,
        stack: Stack,
        output: &mut Activations,
    ) {
        let mut folded = std::mem::take(&mut self.scratch);
        if let Some(fold) = &encoding.fold {
            self.signed_columns(fold, input, &mut folded);
            self.hadamard(fold.block_size, &mut folded);
        }
        let input = if encoding.fold.is_some() { &folded } else { input };
        let bias = projection.bias.filter(|_| encoding.scale.is_none());
        self.project(Projection { bias, ..projection }, input, stack, output);
        self.scratch = folded;

        self.scale_products((projection, encoding), stack, output);
    }

    /// Applies any scale to products that were made without their bias, and then adds the bias.
    pub fn scale_products(
        &mut self,
        (projection, encoding): (Projection, &Encoding),
        stack: Stack,
        output: &mut Activations,
    ) {
        let Some((scale, scales)) = &encoding.scale else { return };
        let Projection { matrix, bias, first_row, .. } = projection;
        let (width, routes, expert_rows, scales) = match stack {
            Stack::Experts(routes) => (output.width, Some(&routes.chosen), matrix.rows / routes.experts, 1),
            _ => (output.width / stack.matrices(), None, 0, *scales),
        };
        let inputs = [scale, or_placeholder(bias), or_placeholder(routes)];
        let parameters = parameters![output.len(), width, first_row, bias.is_some(), expert_rows, scales];
        self.dispatch(Kernel::ScaleProducts, &inputs, &[&output.buffer], parameters, lanes(output.len()));
    }

    /// Turns rows of a stored table, whose columns are in order, into weights.
    pub fn decode_rows(&mut self, encoding: &Encoding, rows: &mut Activations) {
        if let Some((scale, _)) = &encoding.scale {
            self.map_all(Function::Multiply(1.0), rows, scale);
        }
        if let Some(fold) = &encoding.fold {
            let mut unfolded = std::mem::take(&mut self.scratch);
            self.hadamard(fold.block_size, rows);
            self.signed_columns(fold, rows, &mut unfolded);
            self.copy_rows(&unfolded, 0..unfolded.count, rows);
            self.scratch = unfolded;
        }
    }

    /// The Walsh-Hadamard transform of each run of `length` values.
    pub fn hadamard(&mut self, length: usize, values: &mut Activations) {
        let count = values.len() / length;
        self.dispatch(Kernel::Hadamard, &[], &[&values.buffer], parameters![count, length], [count, 1]);
    }

    fn signed_columns(&mut self, fold: &Fold, input: &Activations, output: &mut Activations) {
        self.shape(output, input.count, input.width);
        let inputs = [&input.buffer, or_placeholder(fold.order.as_ref()), &fold.signs];
        let parameters = parameters![output.len(), output.width, fold.order.is_some()];
        self.dispatch(Kernel::SignedColumns, &inputs, &[&output.buffer], parameters, lanes(output.len()));
    }
}
