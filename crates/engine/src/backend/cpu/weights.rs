//! A model's tensors, read in place from the mapped file.

use std::borrow::Cow;

use packwise_arch::Role;
use packwise_arch::blueprint::{Conv, TensorId};
use packwise_gguf::{Tensor, TensorType};
use packwise_graph::Op;
use packwise_graph::cpu::{Weights, conv_kernel_layout};
use packwise_kernels::{Matrix, dequantize, supports};

use crate::backend::Program;
use crate::{Error, Result};

/// Indexed by [`TensorId`].
pub(super) struct MappedWeights(Vec<Weight>);

struct Weight {
    tensor: Tensor,
    /// A copy of a vector that is not aligned float32 in the file, or of a convolution's weight in the kernel's layout.
    floats: Option<Vec<f32>>,
}

impl MappedWeights {
    pub fn new(program: &Program) -> Result<Self> {
        let mut weights = Self(Vec::new());
        for link in program.description.links() {
            let tensor = program.file.tensor(&link.tensor).expect("the description checked the file").clone();
            if !supports(tensor.kind()) {
                return Err(Error::TensorType { name: link.tensor.clone(), kind: tensor.kind() });
            }
            let is_aligned_f32 =
                tensor.kind() == TensorType::F32 && bytemuck::try_cast_slice::<u8, f32>(tensor.data()).is_ok();
            let mut floats = (link.role == Role::Vector && !is_aligned_f32).then(|| vec![0.0; tensor.values()]);
            if let Some(floats) = &mut floats {
                dequantize(tensor.kind(), tensor.data(), floats)?;
            }
            weights.0.push(Weight { tensor, floats });
        }
        let lora_matrices = program.description.factors().iter().cloned();
        weights.0.extend(lora_matrices.map(|tensor| Weight { tensor, floats: None }));

        for step in program.steps() {
            if let Op::Conv { conv, .. } = step.op {
                weights.0[conv.weight.0].floats = Some(conv_kernel_layout(conv, &weights.vector(conv.weight)));
            }
        }
        Ok(weights)
    }
}

impl Weights for MappedWeights {
    fn matrix(&self, id: TensorId, columns: usize) -> Matrix<'_> {
        let tensor = &self.0[id.0].tensor;
        let matrix = Matrix::new(tensor.kind(), tensor.values() / columns, columns, tensor.data());
        matrix.expect("the type and shape were checked")
    }

    fn vector(&self, id: TensorId) -> Cow<'_, [f32]> {
        let Weight { tensor, floats } = &self.0[id.0];
        floats.as_deref().unwrap_or_else(|| bytemuck::cast_slice(tensor.data())).into()
    }

    fn conv_kernel(&self, conv: Conv) -> Cow<'_, [f32]> {
        self.vector(conv.weight)
    }
}
