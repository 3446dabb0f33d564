//! How a file stores a tensor: under another name, fused with others, with its scale apart, or Hadamard-folded.
//!
//! Families name only the usual tensors. Once one has run, [`locate`] finds each link's values in the file.

mod folding;
mod fused;

use std::collections::HashSet;

use packwise_gguf::{Gguf, Tensor, TensorInfo, TensorType};
use serde::Serialize;

pub use self::folding::{Fold, unfold_head};
pub use self::fused::{fused_name, fused_parts};
use crate::description::{check_shape, shape_of};
use crate::{Description, Error, Link, Result, Role, ollama};

/// Where a file departs from the usual storage of a link's tensor.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Storage {
    /// The name that other files give these values, if this file has another.
    pub usual_name: Option<String>,
    /// Where the link's rows start in a fused tensor.
    pub first_row: Option<usize>,
    /// What the stored values are multiplied by: one factor, or one for each expert.
    pub scale: Option<Vec<f32>>,
    pub fold: Option<Fold>,
    /// The tensor's shape, if it has more axes than the link's matrix, as the weight of a convolution has.
    pub stored_shape: Option<Vec<usize>>,
}

impl Storage {
    /// Whether the stored values differ from the weights.
    pub fn is_encoded(&self) -> bool {
        self.scale.is_some() || self.fold.is_some()
    }

    /// Turns stored rows of a matrix, or of this expert's matrix, into weights.
    pub fn decode(&self, rows: &mut [f32], expert: usize) {
        if let Some(scale) = &self.scale {
            rows.iter_mut().for_each(|value| *value *= scale[expert]);
        }
        if let Some(fold) = &self.fold {
            fold.unfold(rows);
        }
    }
}

impl Link {
    /// The name of a tensor that would hold just this link's values.
    pub fn usual_name(&self) -> &str {
        self.storage.usual_name.as_deref().unwrap_or(&self.tensor)
    }

    /// The shape of a tensor that would hold just this link's values.
    pub fn stored_shape(&self) -> &[usize] {
        self.storage.stored_shape.as_deref().unwrap_or(&self.shape)
    }

    /// The link's stored values in the file that was described: its tensor, or its rows of a fused one.
    pub fn stored(&self, file: &Gguf) -> Tensor {
        let tensor = file.tensor(&self.tensor).expect("the description checked the file");
        let Some(first) = self.storage.first_row else { return tensor.clone() };
        let rows = first..first + self.shape[0];
        if self.role != Role::Vector {
            return tensor.slice_rows(rows);
        }
        let size = tensor.kind().block_bytes();
        let bytes = tensor.data()[rows.start * size..rows.end * size].to_vec();
        let info = TensorInfo::new(&self.tensor, tensor.kind(), &[rows.len()]);
        info.and_then(|info| Tensor::from_bytes(info, bytes)).expect("a fused bias is of a float type")
    }
}

/// Points every link at its values in the file, and checks their shapes. Returns the names of the other tensors that
/// belong to those.
pub(crate) fn locate(description: &mut Description, file: &Gguf) -> Result<Vec<String>> {
    let Description { architecture, links, ignored, .. } = description;
    for link in links.iter_mut().filter(|link| file.tensor(&link.tensor).is_none()) {
        if let Some(name) = ollama::tensor_name(architecture, &link.tensor).filter(|name| file.tensor(name).is_some()) {
            link.storage.usual_name = Some(std::mem::replace(&mut link.tensor, name));
        }
    }
    fused::locate(links, file, ignored)?;
    for link in links.iter().filter(|link| link.storage.first_row.is_none()) {
        let tensor = file.tensor(&link.tensor).ok_or_else(|| Error::MissingTensor(link.tensor.clone()))?;
        check_shape(&link.tensor, &shape_of(tensor), &link.shape)?;
    }
    let companions = read_scales(links, file)?;
    folding::locate(description, file)?;
    Ok(companions)
}

/// `NAME.scale` multiplies the products of `NAME.weight`. `NAME.input_scale` is for back ends that round activations to
/// four or eight floating-point bits, and is no part of the weights.
fn read_scales(links: &mut [Link], file: &Gguf) -> Result<Vec<String>> {
    // Gemma 4 has a parameter that is named like the scale of its experts.
    let linked: HashSet<String> = links.iter().map(|link| link.tensor.clone()).collect();
    let mut companions = Vec::new();
    for link in links.iter_mut().filter(|link| matches!(link.role, Role::Matrix | Role::Table)) {
        let Some(stem) = link.tensor.strip_suffix(".weight") else { continue };
        let name = format!("{stem}.scale");
        if let Some(tensor) = file.tensor(&name).filter(|_| !linked.contains(&name)) {
            check_shape(&name, &shape_of(tensor), &link.shape[..link.shape.len() - 2])?;
            let scale: Vec<f32> = tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
            if tensor.kind() != TensorType::F32 || !scale.iter().all(|factor| factor.is_finite()) {
                return Err(Error::BadTensor { name, problem: "must hold finite F32 numbers".into() });
            }
            link.storage.scale = Some(scale);
        }
        companions.extend([name, format!("{stem}.input_scale")]);
    }
    Ok(companions)
}

impl Description {
    /// This model with its tensors fused, scaled and folded as those of `old` are, whose config was changed to give it.
    pub fn stored_like(mut self, old: &Self) -> Result<Self> {
        let mut by_tensor: Vec<&Link> = old.links.iter().collect();
        by_tensor.sort_by_key(|link| &link.tensor);
        let same_depth = self.blueprint.layers.len() == old.blueprint.layers.len();
        for parts in by_tensor.chunk_by(|a, b| a.tensor == b.tensor) {
            let is_encoded = parts[0].storage.is_encoded();
            if !is_encoded && parts[0].storage.first_row.is_none() {
                continue;
            }
            let fits = |new: &Link, old: &Link| {
                let resized_axes = usize::from(new.role == Role::Table);
                new.tensor == old.usual_name() && new.shape[resized_axes..] == old.shape[resized_axes..]
            };
            let successors = parts.iter().map(|old| self.links.iter().position(|new| fits(new, old)));
            match successors.collect::<Option<Vec<usize>>>().filter(|_| same_depth) {
                Some(successors) => {
                    for (index, old) in successors.into_iter().zip(parts) {
                        self.links[index].tensor.clone_from(&old.tensor);
                        self.links[index].storage.clone_from(&old.storage);
                    }
                }
                None if is_encoded => {
                    let problem = "is scaled or folded in the model's file, and that does not fit the changed config; \
                                   call packwise.unpack and save_pretrained, and convert that folder";
                    return Err(Error::BadTensor { name: parts[0].tensor.clone(), problem: problem.into() });
                }
                None => {}
            }
        }
        Ok(self)
    }
}

/// Splits a tensor's name after its `blk.N.`, which may be absent.
pub(crate) fn split_layer(name: &str) -> (&str, &str) {
    let rest = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')).map_or(name, |(_, rest)| rest);
    name.split_at(name.len() - rest.len())
}
