//! A model's tensors, read in place from the mapped file.

use std::borrow::Cow;

use packwise_arch::blueprint::{Conv, TensorId};
use packwise_arch::{Description, Role, Storage};
use packwise_gguf::{Gguf, Tensor, TensorType};
use packwise_graph::cpu::{Encoding, Hadamard, InputTransform, Weights, conv_kernel_layout};
use packwise_graph::{Op, Step};
use packwise_kernels::{Matrix, dequantize, supports};

use crate::{Error, Result};

/// Indexed by [`TensorId`].
pub(crate) struct MappedWeights(Vec<Weight>);

struct Weight {
    tensor: Tensor,
    /// A copy of a vector that is not aligned float32 in the file, or of a convolution's weight in the kernel's layout.
    floats: Option<Vec<f32>>,
    storage: Storage,
    /// The indices of the fold's order.
    input_order: Option<Vec<i64>>,
}

impl MappedWeights {
    pub fn new<'a>(file: &Gguf, description: &Description, steps: impl Iterator<Item = &'a Step>) -> Result<Self> {
        let mut weights = Self(Vec::new());
        for link in description.links() {
            let tensor = link.stored(file);
            if link.role == Role::Indices {
                let floats = Some(tensor.data().as_chunks().0.iter().map(|&bits| f32::from_le_bytes(bits)).collect());
                weights.0.push(Weight { tensor, floats, storage: Storage::default(), input_order: None });
                continue;
            }
            if !supports(tensor.kind()) {
                return Err(Error::TensorType { name: link.tensor.clone(), kind: tensor.kind() });
            }
            let is_aligned_f32 =
                tensor.kind() == TensorType::F32 && bytemuck::try_cast_slice::<u8, f32>(tensor.data()).is_ok();
            let mut floats = (link.role == Role::Vector && !is_aligned_f32).then(|| vec![0.0; tensor.values()]);
            if let Some(floats) = &mut floats {
                dequantize(tensor.kind(), tensor.data(), floats)?;
            }
            let order = link.storage.fold.as_ref().and_then(|fold| fold.order);
            let input_order = order.map(|order| order.indices().into_iter().map(|index| index as i64).collect());
            weights.0.push(Weight { tensor, floats, storage: link.storage.clone(), input_order });
        }
        let lora_matrices = description.factors().iter().cloned();
        let plain = |tensor| Weight { tensor, floats: None, storage: Storage::default(), input_order: None };
        weights.0.extend(lora_matrices.map(plain));

        for step in steps {
            if let Op::Conv { conv, .. } = step.op {
                weights.0[conv.weight.0].floats = Some(conv_kernel_layout(conv, &weights.vector(conv.weight)));
            }
        }
        Ok(weights)
    }

    pub fn storage(&self, id: TensorId) -> &Storage {
        &self.0[id.0].storage
    }
}

impl Weights for MappedWeights {
    fn matrix(&self, id: TensorId, columns: usize) -> Matrix<'_> {
        let tensor = &self.0[id.0].tensor;
        let matrix = Matrix::new(tensor.kind(), tensor.values() / columns, columns, tensor.data());
        matrix.expect("the type and shape were checked")
    }

    fn vector(&self, id: TensorId) -> Cow<'_, [f32]> {
        let Weight { tensor, floats, .. } = &self.0[id.0];
        floats.as_deref().unwrap_or_else(|| bytemuck::cast_slice(tensor.data())).into()
    }

    fn conv_kernel(&self, conv: Conv) -> Cow<'_, [f32]> {
        self.vector(conv.weight)
    }

    fn encoding(&self, id: TensorId) -> Encoding<'_> {
        let Weight { storage, input_order, .. } = &self.0[id.0];
        let hadamard = storage.fold.as_ref().map(|fold| Hadamard { signs: &fold.signs, block_size: fold.block_size });
        let input = InputTransform { order: input_order.as_deref(), hadamard };
        Encoding { input, output_order: None, scale: storage.scale.as_deref() }
    }
}
