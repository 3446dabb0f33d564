//! LoRA adapters: low-rank products that are added to those of a model's matrices.
//!
//! An [`Adapter`] uses GGUF's names and row order, whatever it was read from. [`Description::adapted`] turns its factors into
//! further matrices of the model, so that a back end needs no operation for them beyond a product and a sum.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

use packwise_gguf::{Tensor, TensorInfo, TensorType};

use crate::blueprint::{Linear, TensorId};
use crate::{Description, Error, Link, Order, Result, Role, Storage};

/// The LoRA update of a matrix: `b · a`, with any scale already in `b`.
#[derive(Clone)]
pub struct LowRank {
    pub rank: usize,
    /// `[count, rank, inputs]`. A table's rows are looked up, so for one this is `[inputs, rank]`.
    pub a: Vec<f32>,
    /// `[count, outputs, rank]`
    pub b: Vec<f32>,
}

/// A stack of `count` matrices that an adapter can add to. A table has an input for each of its rows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Target {
    pub link: Link,
    pub count: usize,
    pub outputs: usize,
    pub inputs: usize,
    pub is_table: bool,
    id: TensorId,
}

/// Updates to the tensors of one architecture, by their [usual names](Link::usual_name). Cloning is cheap.
#[derive(Clone)]
pub struct Adapter {
    architecture: &'static str,
    updates: Arc<BTreeMap<String, LowRank>>,
}

/// An adapter as part of a description.
#[derive(Clone, Debug, Default)]
pub(crate) struct AttachedLora {
    factors: Vec<Tensor>,
    /// By the tensor and whether it is looked up: a tied table is also multiplied by, with an update of its own.
    projections: HashMap<(usize, bool), [Linear; 2]>,
}

impl Adapter {
    pub fn new(description: &Description, updates: BTreeMap<String, LowRank>) -> Self {
        Self { architecture: description.architecture, updates: Arc::new(updates) }
    }

    pub fn updates(&self) -> &BTreeMap<String, LowRank> {
        &self.updates
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Adapter({}, {} updates)", self.architecture, self.updates.len())
    }
}

impl Target {
    /// The outputs of the whole parameter, of which the tensor may have a part.
    pub fn parameter_outputs(&self) -> usize {
        Order::full_length(self.link.transform.rows, self.outputs)
    }

    /// Makes the tensor's update from its parameter's: `b` takes the order of the rows, and `a` that of the columns.
    pub fn pick(&self, LowRank { rank, mut a, mut b }: LowRank) -> LowRank {
        if let Some(columns) = self.link.transform.columns.map(Order::indices) {
            a = a.chunks_exact(self.inputs).flat_map(|row| columns.iter().map(|&column| row[column])).collect();
        }
        if let Some(rows) = self.link.transform.rows.map(Order::indices) {
            let matrices = b.chunks_exact(self.parameter_outputs() * rank);
            b = matrices
                .flat_map(|matrix| rows.iter().flat_map(|row| &matrix[row * rank..][..rank]))
                .copied()
                .collect();
        }
        LowRank { rank, a, b }
    }

    fn fits(&self, LowRank { rank, a, b }: &LowRank) -> bool {
        *rank > 0 && a.len() == self.count * rank * self.inputs && b.len() == self.count * self.outputs * rank
    }
}

impl Description {
    /// Everything that an adapter can add to. A tied head is listed as if it had a tensor of its own.
    pub fn targets(&self) -> Vec<Target> {
        let embedding = &self.blueprint.embedding;
        let tied_head = self.tied_head().map(|link| (embedding.tokens, link));
        let links = (0..).map(TensorId).zip(self.links.iter().cloned()).chain(tied_head);
        let target = |(id, link): (TensorId, Link)| {
            let is_table = link.role == Role::Table || [embedding.positions, embedding.token_types].contains(&Some(id));
            let mut axes = link.shape.iter().rev().copied();
            let [columns, rows, count] = [(); 3].map(|()| axes.next().unwrap_or(1));
            let (outputs, inputs) = if is_table { (columns, rows) } else { (rows, columns) };
            Target { link, count, outputs, inputs, is_table, id }
        };
        links
            .filter(|(id, link)| !matches!(link.role, Role::Vector | Role::Indices) && !self.is_read_directly(*id))
            .map(target)
            .collect()
    }

    /// The link that the head would have if it were not the table of tokens.
    pub fn tied_head(&self) -> Option<Link> {
        let head = self.blueprint.head.filter(|head| head.weight == self.blueprint.embedding.tokens)?;
        let (tensor, parameter) = ("output.weight".into(), "lm_head.weight".into());
        Some(Link {
            tensor,
            parameter,
            role: Role::Matrix,
            storage: Storage::default(),
            ..self.links[head.weight.0].clone()
        })
    }

    /// The model with this adapter in place of any other. Zeros fill each rank up to a multiple of `rank_multiple`.
    pub fn adapted(mut self, adapter: &Adapter, rank_multiple: usize) -> Result<Self> {
        let targets = self.targets();
        self.adapter = AttachedLora::default();
        for (name, update) in adapter.updates.iter() {
            let fits = |target: &&Target| target.link.usual_name() == name && target.fits(update);
            let target = targets.iter().find(fits).filter(|_| adapter.architecture == self.architecture);
            self.attach(target.ok_or_else(|| Error::Adapter(name.clone()))?, update, rank_multiple);
        }
        Ok(self)
    }

    fn attach(&mut self, target: &Target, update: &LowRank, rank_multiple: usize) {
        let Target { count, outputs, inputs, is_table, .. } = *target;
        let rank = update.rank.next_multiple_of(rank_multiple);
        let mut factor = |suffix: &str, values: &[f32], run: usize, [outputs, inputs]: [usize; 2]| {
            // For each step of the rank, `run` values lie together.
            let mut floats = vec![[0; 4]; count * outputs * inputs];
            for (padded, values) in floats.chunks_exact_mut(run * rank).zip(values.chunks_exact(run * update.rank)) {
                padded.iter_mut().zip(values).for_each(|(bytes, value)| *bytes = value.to_le_bytes());
            }
            let info = TensorInfo::new(target.link.tensor.clone() + suffix, TensorType::F32, &[inputs, outputs, count]);
            let tensor = info.and_then(|info| Tensor::from_bytes(info, floats.into_flattened()));
            let weight = TensorId(self.links.len() + self.adapter.factors.len());
            self.adapter.factors.push(tensor.expect("the update fits its target"));
            Linear { weight, bias: None, first_row: 0, outputs, inputs }
        };
        let (run, shape) = if is_table { (1, [inputs, rank]) } else { (inputs, [rank, inputs]) };
        let pair = [factor(".lora_a", &update.a, run, shape), factor(".lora_b", &update.b, 1, [outputs, rank])];
        self.adapter.projections.insert((target.id.0, is_table), pair);
    }

    /// The adapter's matrices, in F32 and named after the tensors that they add to. Their ids follow the links'.
    pub fn factors(&self) -> &[Tensor] {
        &self.adapter.factors
    }

    /// The LoRA matrices A and B of a projection.
    pub fn lora_of(&self, linear: &Linear) -> Option<[Linear; 2]> {
        let &[a, b] = self.adapter.projections.get(&(linear.weight.0, false))?;
        Some([a, Linear { first_row: linear.first_row, outputs: linear.outputs, ..b }])
    }

    /// The LoRA matrices A and B of an embedding table. A is itself a table, with rows as long as the rank.
    pub fn lora_of_table(&self, table: TensorId) -> Option<(TensorId, Linear)> {
        self.adapter.projections.get(&(table.0, true)).map(|&[a, b]| (a.weight, b))
    }
}
