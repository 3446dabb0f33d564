//! Putting a model's tensors on the device, as many layers of them as fit.

use packwise_arch::blueprint::{Blueprint, KvSource, Linear, Mixer, TensorId};
use packwise_arch::{Description, Link, Role};
use packwise_gguf::{Gguf, Tensor};
use packwise_gpu::{self as gpu, Gpu, Matrix, Projection};
use packwise_kernels::dequantize;

use crate::{Error, Result};

/// Left free for activations and the cache.
const HEADROOM: usize = 1 << 30;

pub(super) struct Weights {
    names: Vec<String>,
    weights: Vec<Option<Weight>>,
    /// If some of the model stays on the CPU, the first layer that does not. The embedding then stays too.
    pub first_layer: Option<usize>,
}

enum Weight {
    Matrix(Matrix),
    Vector(gpu::Buffer),
}

/// The steps of the forward pass, in order. A tensor belongs to the last one that needs it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Embedding,
    Layer(usize),
    Head,
}

/// Refuses a file with a matrix that the kernels cannot read.
pub(super) fn check(file: &Gguf, description: &Description) -> Result<()> {
    tensors(file, description).filter(|(_, role)| *role != Role::Vector).try_for_each(|(tensor, _)| {
        Matrix::check(tensor.kind(), tensor.row_len())
            .map_err(|cause| Error::GpuTensor { name: tensor.name().to_owned(), cause })
    })
}

/// The model's tensors and then its adapter's, in the order of their ids.
fn tensors<'a>(file: &'a Gguf, description: &'a Description) -> impl Iterator<Item = (&'a Tensor, Role)> {
    let own = |link: &Link| (file.tensor(&link.tensor).expect("the description checked the file"), link.role);
    description.links().iter().map(own).chain(description.factors().iter().map(|factor| (factor, Role::Matrix)))
}

impl Weights {
    /// Makes room from the head backwards, so that the stream crosses from the CPU to the device once and never back.
    pub fn upload(gpu: &mut Gpu, file: &Gguf, description: &Description) -> Result<Self> {
        let (tensors, blueprint): (Vec<_>, _) = (tensors(file, description).collect(), description.blueprint());
        let names: Vec<String> = tensors.iter().map(|(tensor, _)| tensor.name().to_owned()).collect();
        let stages: Vec<Stage> = (0..).zip(&names).map(|(id, name)| stage(description, TensorId(id), name)).collect();
        let mut order: Vec<usize> = (0..tensors.len()).collect();
        order.sort_by_key(|&id| std::cmp::Reverse(stages[id]));

        let headroom = gpu.set_aside(HEADROOM)?;
        let mut weights: Vec<Option<Weight>> = tensors.iter().map(|_| None).collect();
        let mut first_layer = None;
        for id in order {
            match allocate(gpu, tensors[id].0, tensors[id].1) {
                Ok(weight) => weights[id] = Some(weight),
                Err(gpu::Error::OutOfMemory { used }) => {
                    let mut whole = (0..blueprint.layers.len()).filter(|&layer| Stage::Layer(layer) > stages[id]);
                    first_layer = whole.find(|&layer| can_start_at(blueprint, layer));
                    let first = Stage::Layer(first_layer.ok_or(Error::GpuTooSmall { used })?);
                    let earlier = weights.iter_mut().zip(&stages).filter(|(_, stage)| **stage < first);
                    earlier.for_each(|(weight, _)| *weight = None);
                    break;
                }
                Err(error) => return Err(error.into()),
            }
        }
        drop(headroom);
        for (weight, (tensor, _)) in weights.iter().zip(tensors) {
            weight.iter().try_for_each(|weight| fill(gpu, tensor, weight))?;
        }
        gpu.finish()?;
        Ok(Self { names, weights, first_layer })
    }

    pub fn name(&self, id: TensorId) -> &str {
        &self.names[id.0]
    }

    pub fn matrix(&self, id: TensorId) -> &Matrix {
        match &self.weights[id.0] {
            Some(Weight::Matrix(matrix)) => matrix,
            _ => unreachable!("{} is not a matrix on the device", self.name(id)),
        }
    }

    pub fn vector(&self, id: TensorId) -> &gpu::Buffer {
        match &self.weights[id.0] {
            Some(Weight::Vector(vector)) => vector,
            _ => unreachable!("{} is not a vector on the device", self.name(id)),
        }
    }

    pub fn projection(&self, linear: &Linear) -> Projection<'_> {
        let (matrix, bias) = (self.matrix(linear.weight), linear.bias.map(|bias| self.vector(bias)));
        Projection { matrix, bias, first_row: linear.first_row, outputs: linear.outputs }
    }
}

fn allocate(gpu: &mut Gpu, tensor: &Tensor, role: Role) -> gpu::Result<Weight> {
    match role {
        Role::Vector => gpu.allocate(size_of::<f32>() * tensor.values()).map(Weight::Vector),
        _ => gpu.allocate_matrix(tensor.kind(), tensor.row_len(), tensor.data().len()).map(Weight::Matrix),
    }
}

fn fill(gpu: &mut Gpu, tensor: &Tensor, weight: &Weight) -> Result<()> {
    match weight {
        Weight::Vector(vector) => {
            let mut floats = vec![0.0_f32; tensor.values()];
            dequantize(tensor.kind(), tensor.data(), &mut floats)?;
            gpu.fill(vector, bytemuck::cast_slice(&floats))?;
        }
        Weight::Matrix(matrix) => {
            gpu.fill_matrix(matrix, tensor.data())?;
            tensor.release();
        }
    }
    Ok(())
}

fn stage(description: &Description, id: TensorId, name: &str) -> Stage {
    let blueprint = description.blueprint();
    let update = blueprint.head.and_then(|head| description.lora_of(&head));
    let head = blueprint.head.iter().chain(update.iter().flatten()).flat_map(|head| [Some(head.weight), head.bias]);
    let norm = blueprint.final_norm.iter().flat_map(|norm| [norm.weight, norm.bias]);
    if head.chain(norm).any(|tensor| tensor == Some(id)) {
        return Stage::Head;
    }
    let layer = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse().ok());
    layer.map_or(Stage::Embedding, Stage::Layer)
}

/// A layer that reads another's keys and values must be on the same device.
fn can_start_at(blueprint: &Blueprint, first: usize) -> bool {
    blueprint.layers[first..].iter().all(|layer| match &layer.mixer.body {
        Mixer::Attention(attention) => !matches!(attention.kv, KvSource::SharedWith(kv_owner) if kv_owner < first),
        _ => true,
    })
}
