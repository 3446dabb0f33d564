//! A checkpoint's parameters, and the GGUF weights that are made from them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use packwise_arch::{Description, Link, Order, Recipe, Role, Transform, Values};
use packwise_gguf::{Metadata, Tensor, TensorInfo, TensorType};
use safetensors::Dtype;

use super::from_floats;
use super::shards::SafeTensor;
use crate::source::matrix_rows;
use crate::{Error, Result, Weight, floats};

/// A matrix, or a stack of them, in one of the quantized formats.
pub(super) trait Quantized: Send + Sync {
    /// `[outputs, inputs]`, or `[experts, outputs, inputs]`.
    fn shape(&self) -> &[usize];

    /// The smallest type that holds the values exactly.
    fn kind(&self) -> TensorType {
        TensorType::F32
    }

    /// One matrix, as rows of [`Self::kind`].
    fn matrix(&self, index: usize) -> Result<Vec<u8>>;

    /// A factor for all of one matrix, which [`Self::matrix`] leaves out.
    fn scale(&self, _index: usize) -> Option<f32> {
        None
    }

    /// Whether the outputs come first even where the model has its parameter transposed, as in GPT-2's `Conv1D`.
    fn has_fixed_axes(&self) -> bool {
        false
    }
}

/// A parameter as the loaded model has it. A quantized checkpoint stores it as several tensors.
#[derive(Clone)]
pub(super) enum Parameter {
    Plain(SafeTensor),
    Quantized { format: Arc<dyn Quantized>, shape: Vec<usize> },
}

pub(super) type Parameters = BTreeMap<String, Parameter>;

impl Parameter {
    pub fn quantized(format: impl Quantized + 'static) -> Self {
        Self::Quantized { shape: format.shape().to_vec(), format: Arc::new(format) }
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Plain(tensor) => &tensor.shape,
            Self::Quantized { shape, .. } => shape,
        }
    }

    /// Gives a quantized parameter the shape that it has in a model that keeps it as `[inputs, outputs]`.
    pub fn transpose(&mut self, name: &str) -> Result<()> {
        let Self::Quantized { format, shape } = self else { return Ok(()) };
        match &mut shape[..] {
            [.., outputs, inputs] if format.has_fixed_axes() => {
                std::mem::swap(outputs, inputs);
                Ok(())
            }
            _ => Err(Error::tensor(
                name,
                "is transposed in this architecture, and packwise cannot read it in this quantized format; use the \
                 model's original checkpoint",
            )),
        }
    }

    /// The values of matrix `index` of `count`.
    pub fn values(&self, index: usize, count: usize) -> Result<Vec<f32>> {
        match self {
            Self::Plain(tensor) => {
                let part = tensor.part(index, [tensor.count() / count, 1])?;
                let values = floats(&part)?;
                part.release();
                Ok(values)
            }
            Self::Quantized { format, shape } => {
                let info = TensorInfo::new("", format.kind(), &[shape.iter().product::<usize>() / count])?;
                let mut values = floats(&Tensor::from_bytes(info, format.matrix(index)?)?)?;
                if let Some(scale) = format.scale(index) {
                    values.iter_mut().for_each(|value| *value *= scale);
                }
                Ok(values)
            }
        }
    }

    /// Its values, if they are integers.
    pub fn integers(&self) -> Option<Vec<i64>> {
        let Self::Plain(tensor) = self else { return None };
        match tensor.dtype {
            Dtype::I32 => {
                Some(tensor.bytes().as_chunks().0.iter().map(|&item| i32::from_le_bytes(item).into()).collect())
            }
            Dtype::I64 => Some(tensor.bytes().as_chunks().0.iter().map(|&item| i64::from_le_bytes(item)).collect()),
            _ => None,
        }
    }

    /// The smallest type that holds the values exactly, as the link's tensor has them.
    fn kind(&self, link: &Link) -> Result<TensorType> {
        match self {
            Self::Plain(tensor) => tensor.float_kind(),
            Self::Quantized { format, .. } => {
                let fits =
                    keeps_blocks(link.transform, format.kind()) && (format.scale(0).is_none() || takes_scale(link));
                Ok(if fits { format.kind() } else { TensorType::F32 })
            }
        }
    }

    fn scale(&self, index: usize) -> Option<f32> {
        if let Self::Quantized { format, .. } = self { format.scale(index) } else { None }
    }
}

/// The weights that the recipes make. A scale that the blocks of `NAME.weight` leave out becomes `NAME.scale`.
pub(super) fn weights(recipes: Vec<Recipe>, parameters: &Parameters) -> Result<Vec<Weight>> {
    let (mut weights, mut scales) = (Vec::new(), Vec::new());
    for recipe in recipes {
        let sources: Vec<Parameter> = recipe.sources.iter().map(|name| parameters[name].clone()).collect();
        let link = recipe.link.clone();
        let weight = weight(recipe, sources.clone())?.stored_as(&link)?;
        let per_source = weight.matrices() / sources.len();
        let factors = (0..weight.matrices()).map(|index| sources[index / per_source].scale(index % per_source));
        if let Some(factors) = factors.collect::<Option<Vec<f32>>>().filter(|_| weight.info.kind() != TensorType::F32) {
            scales.push((weight.info.name().replace(".weight", ".scale"), factors));
        }
        weights.push(weight);
    }
    for (name, mut factors) in scales {
        // Gemma 4 has a parameter of this name, which multiplies the same products.
        if let Some(index) = weights.iter().position(|weight| weight.info.name() == name) {
            let own = floats(&weights.remove(index).matrix(0)?)?;
            factors.iter_mut().zip(own).for_each(|(factor, own)| *factor *= own);
        }
        weights.push(Weight::stored(from_floats(&name, &[factors.len()], factors)?, Some(Role::Vector)));
    }
    Ok(weights)
}

/// transformers derives these from the config, and then loads the checkpoint's own in their place.
pub(super) fn copy_constants(model: &Description, parameters: &Parameters, metadata: &mut Metadata) -> Result<()> {
    for constant in model.constants() {
        let found = parameters.iter().find(|(name, _)| model.linked_name(name) == constant.parameter);
        let Some((name, parameter)) = found else { continue };
        let (integers, length) = (parameter.integers().unwrap_or_default(), constant.values.len());
        let values: Option<Vec<u64>> = integers.into_iter().map(|integer| integer.try_into().ok()).collect();
        let values = values.filter(|values| values.len() == length);
        let problem = || Error::tensor(name, format!("must hold {length} integers, none of them negative"));
        metadata.set(&constant.key, values.ok_or_else(problem)?);
    }
    Ok(())
}

fn weight(mut recipe: Recipe, sources: Vec<Parameter>) -> Result<Weight> {
    if recipe.link.role == Role::Indices {
        return indices(&recipe.link, &sources[0]);
    }
    if recipe.is_sharded() {
        return sharded_table(&recipe.link, sources);
    }
    if let [source @ Parameter::Quantized { .. }] = &sources[..] {
        if recipe.link.stacks_heads() {
            return stack_of_heads(recipe, source.clone());
        }
        recipe.link.transform.transposed = false;
    }
    let link = &recipe.link;
    let dims: Vec<usize> = link.shape.iter().rev().copied().collect();
    let kinds = sources.iter().map(|source| source.kind(link)).collect::<Result<Vec<_>>>()?;
    let keeps_kind = matches!(link.role, Role::Matrix | Role::Table) && kinds.iter().all(|&kind| kind == kinds[0]);
    let info = TensorInfo::new(&link.tensor, if keeps_kind { kinds[0] } else { TensorType::F32 }, &dims)?;
    let (role, one) = (Some(link.role), TensorInfo::new(&link.tensor, info.kind(), &[dims[0], matrix_rows(&info)])?);
    let per_source = dims.iter().skip(2).product::<usize>() / sources.len();
    let read = move |index| matrix(&recipe, &sources[index / per_source], index % per_source, per_source, &one);
    Ok(Weight { info, role, read: Box::new(read), shards: None })
}

fn sharded_table(link: &Link, sources: Vec<Parameter>) -> Result<Weight> {
    let plain = |source| match source {
        Parameter::Plain(tensor) => Ok(tensor),
        Parameter::Quantized { .. } => {
            Err(Error::tensor(&link.parameter, "has quantized shards; use the original checkpoint"))
        }
    };
    let shards = sources.into_iter().map(plain).collect::<Result<Vec<SafeTensor>>>()?;
    let is_uniform = shards.iter().all(|shard| shard.dtype == shards[0].dtype);
    let (kind, width) = (if is_uniform { shards[0].float_kind()? } else { TensorType::F32 }, link.shape[1]);
    let (info, count) = (TensorInfo::new(&link.tensor, kind, &[width, link.shape[0]])?, shards.len());
    let read = move |index: usize| shards[index].part(0, [width, shards[index].count() / width]);
    Ok(Weight { info, role: Some(link.role), read: Box::new(read), shards: Some(count) })
}

fn indices(link: &Link, source: &Parameter) -> Result<Weight> {
    let narrow = |integer: i64| i32::try_from(integer).ok().map(i32::to_le_bytes);
    let words: Option<Vec<[u8; 4]>> = source.integers().and_then(|integers| integers.into_iter().map(narrow).collect());
    let words =
        words.ok_or_else(|| Error::tensor(&link.parameter, "must hold the indices of experts, as I32 or I64"))?;
    let info = TensorInfo::new(&link.tensor, TensorType::I32, &[link.shape[1], link.shape[0]])?;
    Ok(Weight::stored(Tensor::from_bytes(info, words.into_flattened())?, Some(link.role)))
}

/// Cuts one quantized matrix into a float32 one for each head. Its values are kept only until every head has been read.
fn stack_of_heads(recipe: Recipe, source: Parameter) -> Result<Weight> {
    let dims: Vec<usize> = recipe.link.shape.iter().rev().copied().collect();
    let (info, role) = (TensorInfo::new(&recipe.link.tensor, TensorType::F32, &dims)?, Some(recipe.link.role));
    let unread: Mutex<BTreeMap<usize, Vec<f32>>> = Mutex::default();
    let read = move |head| {
        let mut unread = unread.lock().expect("no reader panics");
        if !unread.contains_key(&head) {
            let values = source.values(0, 1)?;
            unread.extend(values.chunks_exact(values.len() / dims[2]).map(<[f32]>::to_vec).enumerate());
        }
        let values = unread.remove(&head).expect("the stack has this head");
        from_floats(&recipe.link.tensor, &dims[..2], recipe.apply(values))
    };
    Ok(Weight { info, role, read: Box::new(read), shards: None })
}

/// Matrix `index` of the `count` that `source` gives.
fn matrix(recipe: &Recipe, source: &Parameter, index: usize, count: usize, info: &TensorInfo) -> Result<Tensor> {
    match source {
        Parameter::Plain(tensor) if recipe.is_copy() => tensor.part(index, [info.row_len(), info.rows()]),
        Parameter::Quantized { format, .. } if info.kind() != TensorType::F32 => {
            let bytes = format.matrix(index)?;
            let bytes = if recipe.is_copy() { bytes } else { rearrange(&bytes, &recipe.link, info) };
            Ok(Tensor::from_bytes(info.clone(), bytes)?)
        }
        Parameter::Quantized { format, .. }
            if recipe.is_copy() && format.kind() == TensorType::F32 && format.scale(index).is_none() =>
        {
            Ok(Tensor::from_bytes(info.clone(), format.matrix(index)?)?)
        }
        _ => from_floats(info.name(), info.dims(), recipe.apply(source.values(index, count)?)),
    }
}

/// Whether llama.cpp reads a scale beside this tensor.
fn takes_scale(link: &Link) -> bool {
    link.tensor == "output.weight" || [".attn_", ".ffn_", ".ssm_"].iter().any(|part| link.tensor.contains(part))
}

/// Whether `transform` only moves whole blocks of this type.
fn keeps_blocks(transform: Transform, kind: TensorType) -> bool {
    let length = kind.block_values();
    let is_block = |run: &[usize]| run[0].is_multiple_of(length) && run.iter().copied().eq(run[0]..run[0] + length);
    let moves_blocks = |order| matches!(order, Order::Swapped { .. }) && order.indices().chunks(length).all(is_block);
    transform.values == Values::Same && transform.columns.is_none_or(moves_blocks)
}

/// Picks a matrix's rows, and the blocks within each, as the link's transform says.
fn rearrange(bytes: &[u8], link: &Link, info: &TensorInfo) -> Vec<u8> {
    let (values, size) = (info.kind().block_values(), info.kind().block_bytes());
    let columns = link.transform.columns.map(Order::indices);
    let mut picked = Vec::with_capacity(info.byte_len());
    for row in link.transform.rows.map_or_else(|| (0..info.rows()).collect(), Order::indices) {
        let row = &bytes[row * info.row_bytes()..][..info.row_bytes()];
        match &columns {
            None => picked.extend_from_slice(row),
            Some(columns) => {
                columns.iter().step_by(values).for_each(|column| picked.extend(&row[column / values * size..][..size]));
            }
        }
    }
    picked
}
