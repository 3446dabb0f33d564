//! A module's parameters, as the weights of its graph.

use std::borrow::Cow;

use packwise_arch::blueprint::{Conv, Linear, TensorId};
use packwise_arch::{Description, Link, Order, Role, Values};
use packwise_graph::cpu::{Encoding, Hadamard, InputTransform, Weights, conv_kernel_layout};
use packwise_graph::{Graph, Op};
use packwise_kernels::Matrix;
use pyo3::prelude::*;

use crate::experts::NamedActivation;
use crate::packed::Packed;
use crate::tensor::Tensor;

/// Sorted by id.
#[derive(Default)]
pub struct TorchWeights(Vec<(TensorId, Weight)>);

enum Weight {
    /// Its values are mapped at each call, as the converter would map them.
    Vector(Tensor, Values),
    /// Every other value, from `first` on: one of two biases that are stored interleaved.
    InterleavedVector { tensor: Tensor, first: usize },
    /// The orders undo what the converter did to the matrix's columns and rows.
    Matrix { blocks: Packed, input_order: Option<Tensor>, output_order: Option<Tensor>, factors: Factors },
    /// `first_row` is not 0 for an up projection that is stored with the gate.
    Experts { blocks: Packed, first_row: usize, activation: NamedActivation, factors: Factors },
}

/// The scale and the signs of a matrix, or of a stack, that is stored with its scale apart or Hadamard-folded.
struct Factors {
    scale: Option<Vec<f32>>,
    /// With the length of a block.
    signs: Option<(Vec<f32>, usize)>,
}

/// The signs are `[blocks, block size]`.
type FactorTensors = (Option<Tensor>, Option<Tensor>);

impl Factors {
    fn new((scale, signs): FactorTensors, matrices: usize, columns: usize) -> PyResult<Self> {
        ensure!(scale.as_ref().is_none_or(|scale| scale.len() == matrices), "a scale does not fit its matrix");
        let fits = |signs: &Tensor| signs.len() == columns && signs.width().is_power_of_two();
        ensure!(signs.as_ref().is_none_or(fits), "the signs of a Hadamard transform do not fit its matrix");
        let copy = |tensor: &Tensor| tensor.floats().map(Cow::into_owned);
        let signs = signs.map(|signs| copy(&signs).map(|values| (values, signs.width()))).transpose()?;
        Ok(Self { scale: scale.as_ref().map(copy).transpose()?, signs })
    }
}

impl Weight {
    fn new(link: &Link, value: &Bound<PyAny>) -> PyResult<Self> {
        let misfit = || format!("{} does not have the shape {:?}", link.parameter, link.shape);
        match link.shape[..] {
            _ if link.role == Role::Vector => {
                let tensor: Tensor = value.extract()?;
                let (length, expected) = (tensor.floats()?.len(), link.shape.iter().product::<usize>());
                if let Some(Order::Alternate { odd, .. }) = link.transform.columns
                    && length == 2 * expected
                {
                    return Ok(Self::InterleavedVector { tensor, first: usize::from(odd) });
                }
                ensure!(length == expected, "{}", misfit());
                Ok(Self::Vector(tensor, link.transform.values))
            }
            [count, rows, columns] => {
                let (blocks, activation, factors): (Packed, _, _) = value.extract()?;
                let half = match link.transform.rows {
                    Some(Order::Half { second, .. }) if blocks.shape().get(1) == Some(&(2 * rows)) => Some(second),
                    _ => None,
                };
                let (matrix, stored_rows) = (blocks.matrix()?, if half.is_some() { 2 * rows } else { rows });
                let fits = blocks.shape()[0] == count && matrix.rows() == count * stored_rows;
                ensure!(fits && matrix.columns() == columns, "{}", misfit());
                let factors = Factors::new(factors, count, columns)?;
                Ok(Self::Experts { first_row: if half == Some(true) { rows } else { 0 }, blocks, activation, factors })
            }
            _ => {
                let (blocks, input_order, output_order, factors): (Packed, _, _, _) = value.extract()?;
                let (matrix, columns) = (blocks.matrix()?, link.shape[link.shape.len() - 1]);
                let rows = link.shape.iter().product::<usize>() / columns;
                ensure!((matrix.rows(), matrix.columns()) == (rows, columns), "{}", misfit());
                check_order(&input_order, columns)?;
                check_order(&output_order, rows)?;
                Ok(Self::Matrix { blocks, input_order, output_order, factors: Factors::new(factors, 1, columns)? })
            }
        }
    }
}

fn check_order(order: &Option<Tensor>, length: usize) -> PyResult<()> {
    let Some(order) = order.as_ref().map(Tensor::indices).transpose()? else { return Ok(()) };
    let in_range = order.iter().all(|&index| usize::try_from(index).is_ok_and(|index| index < length));
    ensure!(order.len() == length && in_range, "an order does not fit its matrix");
    Ok(())
}

impl TorchWeights {
    /// Takes the tensors in the order of their ids, and checks that the graphs can run on them.
    pub fn new<'py>(
        description: &Description,
        graphs: &[Graph],
        values: impl Iterator<Item = (TensorId, Bound<'py, PyAny>)>,
    ) -> PyResult<Self> {
        let weights = values.map(|(id, value)| Ok((id, Weight::new(&description.links()[id.0], &value)?)));
        let weights = Self(weights.collect::<PyResult<_>>()?);
        graphs.iter().flat_map(|graph| &graph.steps).try_for_each(|step| weights.check(&step.op))?;
        Ok(weights)
    }

    fn check(&self, op: &Op) -> PyResult<()> {
        match op {
            Op::Matmul(linears) => {
                for linear in linears {
                    let order = self.encoding(linear.weight).output_order;
                    ensure!(
                        order.is_none_or(|order| order.len() == linear.outputs),
                        "a reordered matrix cannot be split"
                    );
                }
            }
            Op::PerHead(product) => {
                let Encoding { input, output_order, .. } = self.encoding(product.weight);
                ensure!(
                    input == InputTransform::default() && output_order.is_none(),
                    "a matrix for each head is reordered"
                );
            }
            Op::Moe(moe) => {
                for linear in moe.projections() {
                    let Weight::Experts { activation, .. } = self.get(linear.weight) else {
                        unreachable!("it has 3 axes")
                    };
                    ensure!(activation.0 == moe.experts.activation, "the experts have another activation");
                    let rows = self.matrix(linear.weight, linear.inputs).rows();
                    ensure!(
                        linear.bias.is_none_or(|bias| self.vector(bias).len() == rows),
                        "an expert's bias does not fit"
                    );
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn get(&self, id: TensorId) -> &Weight {
        &self.0[self.0.partition_point(|(other, _)| *other < id)].1
    }
}

impl Weights for TorchWeights {
    fn matrix(&self, id: TensorId, _columns: usize) -> Matrix<'_> {
        match self.get(id) {
            Weight::Matrix { blocks, .. } | Weight::Experts { blocks, .. } => blocks.matrix().expect("it was checked"),
            Weight::Vector(..) | Weight::InterleavedVector { .. } => unreachable!("a vector is not multiplied by"),
        }
    }

    fn vector(&self, id: TensorId) -> Cow<'_, [f32]> {
        match self.get(id) {
            Weight::Vector(tensor, mapping) => {
                let mut values = tensor.floats().expect("it was checked");
                if *mapping != Values::Same {
                    mapping.apply(values.to_mut());
                }
                values
            }
            Weight::InterleavedVector { tensor, first } => {
                tensor.floats().expect("it was checked").chunks_exact(2).map(|pair| pair[*first]).collect()
            }
            _ => unreachable!("a matrix is only multiplied by"),
        }
    }

    fn conv_kernel(&self, conv: Conv) -> Cow<'_, [f32]> {
        conv_kernel_layout(conv, &self.vector(conv.weight)).into()
    }

    fn encoding(&self, id: TensorId) -> Encoding<'_> {
        let (orders, factors) = match self.get(id) {
            Weight::Matrix { input_order, output_order, factors, .. } => {
                ([input_order.as_ref(), output_order.as_ref()], factors)
            }
            Weight::Experts { factors, .. } => ([None, None], factors),
            Weight::Vector(..) | Weight::InterleavedVector { .. } => unreachable!("a vector is not multiplied by"),
        };
        let [order, output_order] = orders.map(|order| order.map(|order| order.indices().expect("it was checked")));
        let hadamard = factors.signs.as_ref().map(|(signs, block_size)| Hadamard { signs, block_size: *block_size });
        Encoding { input: InputTransform { order, hadamard }, output_order, scale: factors.scale.as_deref() }
    }

    fn first_expert_row(&self, linear: &Linear) -> usize {
        match self.get(linear.weight) {
            Weight::Experts { first_row, .. } => linear.first_row + first_row,
            _ => linear.first_row,
        }
    }
}
