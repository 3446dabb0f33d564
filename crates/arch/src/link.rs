//! How a GGUF tensor relates to a transformers parameter.
//!
//! The relation is data, so one table serves both directions: the converter applies it to a checkpoint's values,
//! and the transformers loader undoes it, or for a packed matrix applies it to the activations.

use serde::{Serialize, Serializer};

use crate::Storage;

/// One GGUF tensor, and the parameter that it is all or part of.
///
/// The tensor is made in this order. View the parameter as a stack of matrices (a vector is one column); swap
/// each matrix's axes if `transposed`; pick `rows`, then `columns`; map the `values`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Link {
    /// The name in the GGUF file.
    pub tensor: String,
    /// The shape of the tensor, or of this link's part of a fused one, outermost axis first.
    pub shape: Vec<usize>,
    /// The name in the loaded transformers model.
    pub parameter: String,
    pub parameter_shape: Vec<usize>,
    pub role: Role,
    #[serde(flatten)]
    pub transform: Transform,
    #[serde(flatten)]
    pub storage: Storage,
}

/// How the model uses a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// A matrix, or a stack of them, that multiplies activations.
    Matrix,
    /// A table whose rows are looked up by token. The main one may also be the output head.
    Table,
    /// A router or a table of positions: it works in any type, but a converter keeps it in F32.
    Precise,
    /// Norm weights, biases, convolution taps and the like. Always F32 in a converted file.
    Vector,
    /// A table of the experts of each token. Always I32 in a file.
    Indices,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Transform {
    pub transposed: bool,
    /// The tensor's row `i` is the parameter's row `rows[i]`.
    pub rows: Option<Order>,
    /// The tensor's column `i` is the parameter's column `columns[i]`.
    pub columns: Option<Order>,
    pub values: Values,
}

/// What the tensor holds where the parameter holds `x`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Values {
    #[default]
    Same,
    /// `x + 1`
    PlusOne,
    /// `-exp(x)`
    NegativeExp,
}

/// A permutation or a selection of indices along one axis. It serializes as the plain list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// After `skip` indices come `groups` groups of `outer * inner` runs, each `run` long. Within a group, the
    /// parameter orders its runs `[outer, inner]` and the tensor `[inner, outer]`.
    Swapped { skip: usize, groups: usize, outer: usize, inner: usize, run: usize },
    /// One of two consecutive halves, each `length` long.
    Half { second: bool, length: usize },
    /// The `length` indices that are even, or odd.
    Alternate { odd: bool, length: usize },
    /// `length` consecutive indices of `total`.
    Run { first: usize, length: usize, total: usize },
    /// The parameter has `groups` groups, each of four runs of these lengths. The tensor has the runs from `first` to
    /// before `end`: one of them from every group, and then the next.
    Ungrouped { groups: usize, runs: [usize; 4], first: usize, end: usize },
}

impl Values {
    /// Turns a parameter's values into the tensor's.
    pub fn apply(self, values: &mut [f32]) {
        match self {
            Self::Same => {}
            Self::PlusOne => values.iter_mut().for_each(|value| *value += 1.0),
            Self::NegativeExp => values.iter_mut().for_each(|value| *value = -libm::expf(*value)),
        }
    }
}

impl Order {
    /// Interleaves each head's RoPE pairs, whose two values transformers keeps half a head apart.
    pub(crate) fn interleaved_rope(heads: usize, head_dim: usize) -> Self {
        Self::Swapped { skip: 0, groups: heads, outer: 2, inner: head_dim / 2, run: 1 }
    }

    /// The parameter's index for each of the tensor's.
    pub fn indices(self) -> Vec<usize> {
        match self {
            Self::Swapped { skip, groups, outer, inner, run } => {
                let swapped = (0..groups * outer * inner * run).map(|index| {
                    let (runs, within) = (index / run, index % run);
                    let (group, place) = (runs / (outer * inner), runs % (outer * inner));
                    skip + ((group * outer + place % outer) * inner + place / outer) * run + within
                });
                (0..skip).chain(swapped).collect()
            }
            Self::Half { second, length } => (0..length).map(|index| index + usize::from(second) * length).collect(),
            Self::Alternate { odd, length } => (0..length).map(|index| 2 * index + usize::from(odd)).collect(),
            Self::Run { first, length, .. } => (first..first + length).collect(),
            Self::Ungrouped { groups, runs, first, end } => {
                let start =
                    |group: usize, run: usize| group * runs.iter().sum::<usize>() + runs[..run].iter().sum::<usize>();
                let of_run = |run| (0..groups).flat_map(move |group| start(group, run)..start(group, run + 1));
                (first..end).flat_map(of_run).collect()
            }
        }
    }

    /// The length of the parameter's axis, given the tensor's.
    pub(crate) fn full_length(order: Option<Self>, length: usize) -> usize {
        match order {
            Some(Self::Half { .. } | Self::Alternate { .. }) => 2 * length,
            Some(Self::Run { total, .. }) => total,
            Some(Self::Ungrouped { groups, runs, .. }) => groups * runs.iter().sum::<usize>(),
            Some(Self::Swapped { .. }) | None => length,
        }
    }
}

impl Serialize for Order {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.indices().serialize(serializer)
    }
}

impl Transform {
    pub(crate) const NONE: Self = Self { transposed: false, rows: None, columns: None, values: Values::Same };
    pub(crate) const TRANSPOSED: Self = Self { transposed: true, ..Self::NONE };

    pub(crate) fn rows(order: Order) -> Self {
        Self { rows: Some(order), ..Self::NONE }
    }

    pub(crate) fn columns(order: Order) -> Self {
        Self { columns: Some(order), ..Self::NONE }
    }

    /// The shape of the parameter behind a tensor of this shape.
    pub(crate) fn parameter_shape(self, shape: &[usize]) -> Vec<usize> {
        let mut shape = shape.to_vec();
        match &mut shape[..] {
            [.., rows, columns] => {
                *rows = Order::full_length(self.rows, *rows);
                *columns = Order::full_length(self.columns, *columns);
                if self.transposed {
                    std::mem::swap(rows, columns);
                }
            }
            [rows] => *rows = Order::full_length(self.rows, *rows),
            [] => {}
        }
        shape
    }
}

impl Link {
    /// Whether the tensor is a stack with a matrix for each head, where the parameter is one matrix for them all.
    pub fn stacks_heads(&self) -> bool {
        self.shape.len() == 3 && self.parameter_shape.len() == 2
    }

    /// Makes the tensor's values from the parameter's. Any whole number of a stack's matrices may be passed.
    pub fn apply(&self, parameter: Vec<f32>) -> Vec<f32> {
        let Transform { transposed, rows, columns, values } = self.transform;
        let mut tensor =
            if transposed || rows.is_some() || columns.is_some() { self.pick(&parameter) } else { parameter };
        values.apply(&mut tensor);
        tensor
    }

    fn pick(&self, parameter: &[f32]) -> Vec<f32> {
        let Transform { transposed, rows, columns, .. } = self.transform;
        let (height, width) = match self.shape[..] {
            [.., height, width] => (height, width),
            _ => (self.shape.iter().product(), 1),
        };
        let (full_height, full_width) = (Order::full_length(rows, height), Order::full_length(columns, width));
        let (row_step, column_step) = if transposed { (1, full_height) } else { (full_width, 1) };
        let indices = |order: Option<Order>, length| order.map_or_else(|| (0..length).collect(), Order::indices);
        let (rows, columns) = (indices(rows, height), indices(columns, width));
        let matrices = parameter.chunks_exact(full_height * full_width);
        let mut tensor = Vec::with_capacity(matrices.len() * height * width);
        for matrix in matrices {
            for row in &rows {
                tensor.extend(columns.iter().map(|column| matrix[row * row_step + column * column_step]));
            }
        }
        tensor
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn applied(shape: &[usize], transform: Transform) -> Vec<f32> {
        let parameter_shape = transform.parameter_shape(shape);
        let values = (0..parameter_shape.iter().product()).map(|index: usize| index as f32).collect();
        let (tensor, parameter, storage) = Default::default();
        Link { tensor, shape: shape.to_vec(), parameter, parameter_shape, role: Role::Matrix, transform, storage }
            .apply(values)
    }

    #[test]
    fn rotary_pairs_become_neighbours() {
        assert_eq!(Order::interleaved_rope(2, 6).indices(), [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]);
    }

    #[test]
    fn grouped_value_heads_become_tiled() {
        let order = Order::Swapped { skip: 1, groups: 1, outer: 2, inner: 3, run: 2 };
        assert_eq!(order.indices(), [0, 1, 2, 7, 8, 3, 4, 9, 10, 5, 6, 11, 12]);
    }

    #[test]
    fn runs_are_collected_from_every_group() {
        let order = |first, end| Order::Ungrouped { groups: 2, runs: [1, 1, 2, 2], first, end }.indices();
        assert_eq!((order(0, 3), order(3, 4)), (vec![0, 6, 1, 7, 2, 3, 8, 9], vec![4, 5, 10, 11]));
    }

    #[test]
    fn a_stack_is_transposed_before_rows_are_picked() {
        let odd = Transform { transposed: true, ..Transform::rows(Order::Alternate { odd: true, length: 2 }) };
        assert_eq!(odd.parameter_shape(&[2, 2, 3]), [2, 3, 4]);
        assert_eq!(applied(&[2, 2, 3], odd), [1., 5., 9., 3., 7., 11., 13., 17., 21., 15., 19., 23.]);
    }

    #[test]
    fn a_vector_is_one_column() {
        let second = Transform { values: Values::PlusOne, ..Transform::rows(Order::Half { second: true, length: 2 }) };
        assert_eq!(applied(&[2], second), [3., 4.]);
    }
}
