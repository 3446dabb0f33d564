//! Uploads a model's tensors to the GPU, for as many layers as fit.

use packwise_arch::blueprint::{Linear, TensorId};
use packwise_arch::{Link, Role, Storage};
use packwise_gguf::{Tensor, TensorInfo};
use packwise_gpu::{self as gpu, Encoding, Gpu, Matrix, Projection};
use packwise_graph::{Boundary, Graph, HostOp, Op};
use packwise_kernels::dequantize;

use crate::backend::Program;
use crate::{Error, Result};

/// Left free for activations and the KV cache.
const HEADROOM: usize = 1 << 30;

pub(super) struct GpuWeights {
    names: Vec<String>,
    weights: Vec<Option<Weight>>,
    encodings: Vec<Encoding>,
    /// If some of the model stays on the CPU, the first layer that does not. The embedding then stays too.
    pub first_layer: Option<usize>,
}

enum Weight {
    Matrix(Matrix),
    Vector(gpu::Buffer),
}

/// The parts of the forward pass, in order. The final norm and the head count as one more layer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Embedding,
    Layer(usize),
}

/// Refuses a file with a matrix that the kernels cannot read.
pub(super) fn check(program: &Program) -> Result<()> {
    let mut folds = program.description.links().iter().flat_map(|link| &link.storage.fold);
    folds.try_for_each(|fold| gpu::Fold::check(fold.block_size))?;
    let stages = last_stages(program);
    let used = tensors(program).zip(stages).filter_map(|(tensor, stage)| stage.map(|_| tensor));
    used.filter(|(_, role)| !matches!(role, Role::Vector | Role::Indices)).try_for_each(|(tensor, _)| {
        Matrix::check(tensor.kind()).map_err(|cause| Error::GpuTensor { name: tensor.name().to_owned(), cause })
    })
}

/// The model's tensors and then its adapter's, in the order of their ids.
fn tensors<'a>(program: &Program<'a>) -> impl Iterator<Item = (Tensor, Role)> + 'a {
    let Program { file, description, .. } = *program;
    let own = move |link: &Link| (with_rows_of(link, link.stored(file)), link.role);
    description.links().iter().map(own).chain(description.factors().iter().map(|factor| (factor.clone(), Role::Matrix)))
}

/// A patch embedding is stored as a convolution, whose rows are shorter than those of the matrix.
fn with_rows_of(link: &Link, tensor: Tensor) -> Tensor {
    let Some(&columns) = link.shape.last().filter(|&&columns| link.role != Role::Vector && columns != tensor.row_len())
    else {
        return tensor;
    };
    let info = TensorInfo::new(tensor.name(), tensor.kind(), &[columns, tensor.values() / columns]);
    info.and_then(|info| Tensor::from_bytes(info, tensor.data().to_vec())).expect("the description checked the shape")
}

impl GpuWeights {
    /// Allocates from the head backwards, so that activations cross from the CPU to the device once and never back.
    pub fn upload(gpu: &mut Gpu, program: &Program) -> Result<Self> {
        let tensors: Vec<_> = tensors(program).collect();
        let names: Vec<String> = tensors.iter().map(|(tensor, _)| tensor.name().to_owned()).collect();
        let stages = last_stages(program);
        let mut order: Vec<usize> = (0..tensors.len()).filter(|&id| stages[id].is_some()).collect();
        order.sort_by_key(|&id| std::cmp::Reverse(stages[id]));

        let headroom = gpu.set_aside(HEADROOM)?;
        let mut weights: Vec<Option<Weight>> = tensors.iter().map(|_| None).collect();
        let mut first_layer = None;
        for id in order {
            match allocate(gpu, &tensors[id].0, tensors[id].1) {
                Ok(weight) => weights[id] = Some(weight),
                Err(gpu::Error::OutOfMemory { used }) => {
                    let layers = 0..program.description.blueprint().layers.len();
                    let mut complete = layers.filter(|&layer| Some(Stage::Layer(layer)) > stages[id]);
                    first_layer = complete.find(|&layer| can_start_at(program.graph, layer));
                    let first = Stage::Layer(first_layer.ok_or(Error::GpuTooSmall { used })?);
                    let earlier = weights.iter_mut().zip(&stages).filter(|(_, stage)| **stage < Some(first));
                    earlier.for_each(|(weight, _)| *weight = None);
                    break;
                }
                Err(error) => return Err(error.into()),
            }
        }
        drop(headroom);
        for (weight, (tensor, role)) in weights.iter().zip(tensors) {
            weight.iter().try_for_each(|weight| fill(gpu, &tensor, role, weight))?;
        }
        let mut encodings: Vec<Encoding> = weights.iter().map(|_| Encoding::default()).collect();
        for (id, link) in program.description.links().iter().enumerate().filter(|(id, _)| weights[*id].is_some()) {
            encodings[id] = upload_encoding(gpu, &link.storage)?;
        }
        gpu.finish()?;
        Ok(Self { names, weights, encodings, first_layer })
    }

    pub fn matrix(&self, id: TensorId) -> &Matrix {
        match &self.weights[id.0] {
            Some(Weight::Matrix(matrix)) => matrix,
            _ => unreachable!("{} is not a matrix on the device", self.names[id.0]),
        }
    }

    pub fn vector(&self, id: TensorId) -> &gpu::Buffer {
        match &self.weights[id.0] {
            Some(Weight::Vector(vector)) => vector,
            _ => unreachable!("{} is not a vector on the device", self.names[id.0]),
        }
    }

    pub fn encoding(&self, id: TensorId) -> &Encoding {
        &self.encodings[id.0]
    }

    pub fn projection(&self, linear: &Linear) -> (Projection<'_>, &Encoding) {
        let (matrix, bias) = (self.matrix(linear.weight), linear.bias.map(|bias| self.vector(bias)));
        (
            Projection { matrix, bias, first_row: linear.first_row, outputs: linear.outputs },
            self.encoding(linear.weight),
        )
    }
}

fn allocate(gpu: &mut Gpu, tensor: &Tensor, role: Role) -> gpu::Result<Weight> {
    match role {
        Role::Vector | Role::Indices => gpu.allocate(size_of::<f32>() * tensor.values()).map(Weight::Vector),
        _ => gpu.allocate_matrix(tensor).map(Weight::Matrix),
    }
}

fn fill(gpu: &mut Gpu, tensor: &Tensor, role: Role, weight: &Weight) -> Result<()> {
    match weight {
        Weight::Vector(indices) if role == Role::Indices => gpu.fill(indices, tensor.data())?,
        Weight::Vector(vector) => {
            let mut floats = vec![0.0_f32; tensor.values()];
            dequantize(tensor.kind(), tensor.data(), &mut floats)?;
            gpu.fill(vector, bytemuck::cast_slice(&floats))?;
        }
        Weight::Matrix(matrix) => gpu.fill_matrix(matrix, tensor)?,
    }
    Ok(())
}

fn upload_encoding(gpu: &mut Gpu, storage: &Storage) -> gpu::Result<Encoding> {
    let mut encoding = Encoding::default();
    if let Some(scale) = &storage.scale {
        encoding.scale = Some((gpu.upload(bytemuck::cast_slice(scale))?, scale.len()));
    }
    if let Some(fold) = &storage.fold {
        let order: Option<Vec<u32>> = fold.order.map(|order| order.indices().iter().map(|&at| at as u32).collect());
        let order = order.map(|order| gpu.upload(bytemuck::cast_slice(&order))).transpose()?;
        let signs = gpu.upload(bytemuck::cast_slice(&fold.signs))?;
        encoding.fold = Some(gpu::Fold { order, signs, block_size: fold.block_size });
    }
    Ok(encoding)
}

/// For each tensor, the last stage that reads it on the device, if any does.
fn last_stages(program: &Program) -> Vec<Option<Stage>> {
    let tensors = program.description.links().len() + program.description.factors().len();
    let (mut stages, mut stage) = (vec![None; tensors], Stage::Embedding);
    for step in program.steps().filter(|step| !matches!(step.op, Op::NgramRows { .. })) {
        if let Op::Host(HostOp::Boundary(Boundary::AfterLayers(layers))) = step.op {
            stage = Stage::Layer(layers);
        }
        step.op.tensors().into_iter().for_each(|tensor| stages[tensor.0] = Some(stage));
    }
    stages
}

/// A layer that shares another's KV cache must be on the same device.
fn can_start_at(graph: &Graph, first_layer: usize) -> bool {
    let start = Boundary::AfterLayers(first_layer);
    let is_start = |op: &Op| matches!(op, Op::Host(HostOp::Boundary(boundary)) if *boundary == start);
    graph.steps.iter().skip_while(|step| !is_start(&step.op)).all(|step| match &step.op {
        Op::Attention(attention) => graph.kv_caches[attention.cache.0].layer >= first_layer,
        _ => true,
    })
}
