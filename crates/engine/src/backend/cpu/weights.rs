//! A model's tensors, read where they lie in the mapped file.

use packwise_arch::blueprint::{Conv, Linear, Mixer, TensorId};
use packwise_arch::{Description, Role};
use packwise_gguf::{Gguf, Tensor, TensorType};
use packwise_kernels::{Matrix, dequantize, supports};

use crate::{Error, Result};

pub(super) struct Weights(Vec<Weight>);

struct Weight {
    tensor: Tensor,
    /// A copy of a vector that cannot be used where it lies.
    floats: Option<Vec<f32>>,
}

impl Weights {
    pub fn new(file: &Gguf, description: &Description) -> Result<Self> {
        let mut weights = Self(Vec::new());
        for link in description.links() {
            let tensor = file.tensor(&link.tensor).expect("the description checked the file").clone();
            if !supports(tensor.kind()) {
                return Err(Error::TensorType { name: link.tensor.clone(), kind: tensor.kind() });
            }
            let in_place =
                tensor.kind() == TensorType::F32 && bytemuck::try_cast_slice::<u8, f32>(tensor.data()).is_ok();
            let mut floats = (link.role == Role::Vector && !in_place).then(|| vec![0.0; tensor.values()]);
            if let Some(floats) = &mut floats {
                dequantize(tensor.kind(), tensor.data(), floats)?;
            }
            weights.0.push(Weight { tensor, floats });
        }
        weights.0.extend(description.factors().iter().map(|factor| Weight { tensor: factor.clone(), floats: None }));
        for layer in &description.blueprint().layers {
            match &layer.mixer.body {
                Mixer::DeltaNet(net) => weights.transpose(net.conv),
                Mixer::ShortConv(mixer) => weights.transpose(mixer.conv),
                Mixer::Attention(_) => {}
            }
        }
        Ok(weights)
    }

    /// The kernel takes a convolution tap by tap, and the file stores it channel by channel.
    fn transpose(&mut self, Conv { weight, channels, kernel_size, .. }: Conv) {
        let stored = self.vector(weight);
        let by_tap =
            (0..kernel_size).flat_map(|tap| (0..channels).map(move |channel| stored[channel * kernel_size + tap]));
        self.0[weight.0].floats = Some(by_tap.collect());
    }

    pub fn name(&self, id: TensorId) -> &str {
        self.0[id.0].tensor.name()
    }

    pub fn vector(&self, id: TensorId) -> &[f32] {
        let Weight { tensor, floats } = &self.0[id.0];
        floats.as_deref().unwrap_or_else(|| bytemuck::cast_slice(tensor.data()))
    }

    /// A whole tensor, with the matrices of a stack one below the other.
    pub fn matrix(&self, id: TensorId, columns: usize) -> Matrix<'_> {
        let tensor = &self.0[id.0].tensor;
        let matrix = Matrix::new(tensor.kind(), tensor.values() / columns, columns, tensor.data());
        matrix.expect("the type and shape were checked")
    }

    /// A projection's rows and bias, in matrix `index` of a stack of `count`.
    pub fn linear(&self, linear: &Linear, index: usize, count: usize) -> (Matrix<'_>, Option<&[f32]>) {
        let whole = self.matrix(linear.weight, linear.inputs);
        let first = index * (whole.rows() / count) + linear.first_row;
        let rows = first..first + linear.outputs;
        (whole.slice(rows.clone()), linear.bias.map(|bias| &self.vector(bias)[rows]))
    }
}
