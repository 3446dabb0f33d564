//! Writes a model that lives in memory. What it still shares with the file that it was loaded from is copied.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use packwise_arch::{Description, Link, Role, bundles_tower, unfold_head, usual_settings};
use packwise_gguf::{FormatError, Gguf, Metadata, Tensor, TensorInfo, TensorType};
use packwise_text::{AddedToken, Tokenizer};
use serde_json::Value as Json;

use crate::checkpoint::from_floats;
use crate::checkpoint::projector::line_break_embedding;
use crate::refit::scale_offsets;
use crate::source::matrix_rows;
use crate::{ConversionPlan, DirectionsByMatrix, Encoder, Error, Mix, Result, Source, Weight};

/// Gives a matrix of the tensor of this name, in any type: that type and the bytes. It is called from other threads.
pub type Supplier = dyn Fn(&str, usize) -> Result<(TensorType, Vec<u8>)> + Send + Sync;

/// The description and metadata of a file that is to be written.
pub struct Export {
    base: Option<Gguf>,
    description: Description,
    pub metadata: Metadata,
    /// The base's tensors that no longer belong to the model unless a link names them.
    stale: HashSet<String>,
    generated: Vec<(String, Vec<f32>)>,
    /// Whether changed tensors keep the types that they have in the base.
    pub keeps_types: bool,
    /// The activations of the base's matrices, which the scales of those that keep their types are refitted to.
    #[doc(hidden)]
    pub directions: Arc<DirectionsByMatrix>,
}

impl Export {
    /// A model that was loaded from this file.
    pub fn from_gguf(base: &Gguf) -> Result<Self> {
        Ok(Self::amending(base, Description::from_gguf(base)?))
    }

    /// A vision tower that was loaded from this file, with the language model in `model`.
    pub fn from_projector(base: &Gguf, model: &Gguf) -> Result<Self> {
        Ok(Self::amending(base, Description::projector(base, Some(&Description::from_gguf(model)?))?))
    }

    /// A vision tower that has only the config of its multimodal class, with its image processor's settings.
    pub fn projector_from_config(config: &Json, name: &str) -> Result<Self> {
        let description = Description::projector_from_config(config)?;
        let mut metadata = description.metadata().clone();
        metadata.set("general.name", name);
        Ok(Self {
            base: None,
            description,
            metadata,
            stale: HashSet::new(),
            generated: Vec::new(),
            keeps_types: false,
            directions: Arc::default(),
        })
    }

    fn amending(base: &Gguf, description: Description) -> Self {
        let stale = description.links().iter().map(|link| link.tensor.clone()).collect();
        Self {
            base: Some(base.clone()),
            description,
            metadata: base.metadata().clone(),
            stale,
            generated: vec![],
            keeps_types: false,
            directions: Arc::default(),
        }
    }

    /// Gives a tower the file that its language model has just been written to. If the tower was bundled with that model,
    /// it is now to be written into that file.
    pub fn accompany(&mut self, model: &Gguf) -> Result<()> {
        if self.base.as_ref().is_some_and(bundles_tower) {
            (self.base, self.metadata) = (Some(model.clone()), model.metadata().clone());
        } else if let Some((name, values)) = line_break_embedding(&self.description, &Source::from_gguf(model)?)? {
            self.stale.insert(name.clone());
            self.generated.push((name, values));
        }
        Ok(())
    }

    /// A model that has only its transformers config.
    pub fn from_config(config: &Json, name: &str) -> Result<Self> {
        let description = Description::from_config(config)?;
        let (mut metadata, generated) = (description.metadata().clone(), description.generated().to_vec());
        metadata.set("general.type", "model");
        metadata.set("general.name", name);
        Ok(Self {
            base: None,
            description,
            metadata,
            stale: HashSet::new(),
            generated,
            keeps_types: false,
            directions: Arc::default(),
        })
    }

    pub fn description(&self) -> &Description {
        &self.description
    }

    /// Applies a config that was changed after loading. Only the keys that the change affects are rewritten.
    pub fn reconfigure(&mut self, config: &Json) -> Result<()> {
        let old = Description::from_config(&self.description.for_transformers()["config"])?;
        let new = Description::from_config(config)?.stored_like(&self.description)?;
        if let Some(base) = &self.base {
            // The keys below have their usual names, so a file that spells them in another way is translated first.
            let settings = usual_settings(base);
            let prefix = format!("{}.", base.metadata().require::<&str>("general.architecture").unwrap_or_default());
            let keys = base.metadata().iter().map(|(key, _)| key);
            for key in keys.filter(|key| key.starts_with(&prefix) && settings.get(key).is_none()) {
                self.metadata.remove(key);
            }
            self.metadata.extend(settings);
        }
        let differs = |key: &str| old.metadata().get(key) != new.metadata().get(key);
        let keys = || old.metadata().iter().chain(new.metadata().iter()).map(|(key, _)| key);
        // A file and a config can spell one RoPE scaling in different ways, so its keys change all together.
        let is_rope = |key: &str| key.contains(".rope.");
        let rope_changed = old.generated() != new.generated() || keys().any(|key| is_rope(key) && differs(key));
        let is_outdated = |key: &str| if is_rope(key) { rope_changed } else { differs(key) };
        let outdated = self.metadata.iter().map(|(key, _)| key).chain(keys()).filter(|key| is_outdated(key));
        for key in outdated.map(str::to_owned).collect::<Vec<_>>() {
            match new.metadata().get(&key) {
                Some(value) => self.metadata.set(key, value.clone()),
                None => drop(self.metadata.remove(&key)),
            }
        }
        if rope_changed {
            self.stale.extend(self.description.generated().iter().map(|(name, _)| name.clone()));
            self.generated = new.generated().to_vec();
        }
        if old.blueprint().layers.len() != new.blueprint().layers.len() {
            // An MTP block is numbered after the layers and was trained on their hidden states, so it is dropped.
            self.metadata.remove(&format!("{}.nextn_predict_layers", new.architecture()));
            let names = self.base.iter().flat_map(Gguf::tensors).map(|tensor| tensor.name().to_owned());
            self.stale.extend(names.filter(|name| name.starts_with("blk.")));
        }
        // No config describes Dense modules, so they pass through with their keys.
        self.stale.retain(|name| !name.starts_with("dense_"));
        self.description = new;
        Ok(())
    }

    /// Gives a tied head a tensor of its own.
    pub fn untie(&mut self) {
        self.description = self.description.clone().untied();
        unfold_head(&mut self.metadata);
    }

    /// Takes the whole tokenizer from a folder that transformers saved it in.
    pub fn import_tokenizer(&mut self, folder: &Path) -> Result<()> {
        self.metadata.extend(packwise_text::import_tokenizer(folder, self.description.blueprint().vocabulary)?);
        Ok(())
    }

    /// Resizes the base's vocabulary to the model's embedding, and adds these tokens.
    pub fn amend_vocabulary(&mut self, added: &[AddedToken]) -> Result<()> {
        let rows = self.description.blueprint().vocabulary;
        packwise_text::amend_vocabulary(&mut self.metadata, rows, added).map_err(FormatError::from)?;
        Ok(Tokenizer::from_metadata(&self.metadata).map(drop)?)
    }

    /// Writes the file, and returns what is in it. The tensors in `supplied` come from `supplier` and are given those
    /// types; the others are the base's. A `mix` chooses every type anew.
    pub fn write(
        &self,
        path: &Path,
        (supplied, supplier): (&HashMap<String, TensorType>, Arc<Supplier>),
        mix: Option<Mix>,
        threads: NonZeroUsize,
    ) -> Result<Vec<TensorInfo>> {
        let (source, encoder) = (self.source(supplied, &supplier, threads)?, Encoder::new(threads, None));
        let mix = if self.description.tower().is_some() { mix.map(Mix::for_projector) } else { mix };
        let plan = match (mix, &self.base) {
            (Some(mix), _) => ConversionPlan::new(&source, encoder, mix)?,
            (None, Some(base)) => ConversionPlan::amending(&source, encoder, base),
            (None, None) => ConversionPlan::lossless(&source, encoder)?,
        };
        plan.write(path, |_| {})?;
        Ok(plan.tensors().to_vec())
    }

    /// The base, and those of its tensors that need [`directions`](Self::directions) if these have changed. `None` if
    /// none has scales, and for a tower, which text does not reach.
    #[doc(hidden)]
    pub fn refittable(&self, changed: &[String]) -> Option<(&Gguf, Vec<&str>)> {
        let base = self.base.as_ref().filter(|_| self.description.tower().is_none())?;
        let olds = changed.iter().filter_map(|name| self.base_tensor(name));
        let names: Vec<&str> = olds.filter(|old| !scale_offsets(old.kind()).is_empty()).map(|old| old.name()).collect();
        (!names.is_empty()).then_some((base, names))
    }

    /// For a head that was tied, this is the embedding.
    fn base_tensor(&self, name: &str) -> Option<&Tensor> {
        let base = self.base.as_ref()?;
        base.tensor(name).or_else(|| base.tensor("token_embd.weight").filter(|_| name == "output.weight"))
    }

    /// The base's tensor that training has turned into this weight.
    fn predecessor(&self, weight: &Weight) -> Option<&Tensor> {
        let new = &weight.info;
        let is_resized = |old: &Tensor| new.dims().len() == 2 && old.row_len() == new.row_len();
        self.base_tensor(new.name()).filter(|old| old.dims() == new.dims() || is_resized(old))
    }

    fn source(
        &self,
        supplied: &HashMap<String, TensorType>,
        supplier: &Arc<Supplier>,
        threads: NonZeroUsize,
    ) -> Result<Source> {
        let stored = self.base.as_ref().map_or(&[][..], Gguf::tensors);
        let others = stored.iter().filter(|tensor| !self.stale.contains(tensor.name()));
        let mut weights: Vec<Weight> = others.map(|tensor| Weight::stored(tensor.clone(), None)).collect();
        for (name, values) in &self.generated {
            weights.push(Weight::stored(from_floats(name, &[values.len()], values.clone())?, Some(Role::Vector)));
        }
        // A fused tensor is written whole, for the link of its first part.
        for link in self.description.links().iter().filter(|link| link.storage.first_row.unwrap_or(0) == 0) {
            let weight = match (supplied.get(&link.tensor), self.base.as_ref().and_then(|b| b.tensor(&link.tensor))) {
                (Some(&kind), Some(fused)) if link.storage.first_row.is_some() => {
                    supplied_weight(link, kind, fused.dims(), supplier.clone())?
                }
                (Some(&kind), _) => {
                    let dims: Vec<usize> = link.shape.iter().rev().copied().collect();
                    supplied_weight(link, kind, &dims, supplier.clone())?.stored_as(link)?
                }
                (None, Some(tensor)) => Weight::stored(tensor.clone(), Some(link.role)),
                (None, None) => return Err(Error::tensor(&link.tensor, "is neither in the model nor in its file")),
            };
            let old = self.predecessor(&weight).filter(|_| self.keeps_types && supplied.contains_key(&link.tensor));
            weights.push(match old {
                Some(old) => weight.amending(old.clone(), self.directions.clone(), threads)?,
                None => weight,
            });
        }
        let positions: HashMap<&str, usize> = stored.iter().map(|tensor| tensor.name()).zip(0..).collect();
        weights.sort_by_key(|weight| positions.get(weight.info.name()).copied().unwrap_or(usize::MAX));
        let is_bundled = self.description.tower().is_some() && self.base.as_ref().is_some_and(bundles_tower);
        Ok(Source {
            metadata: self.metadata.clone(),
            description: self.description.clone(),
            weights,
            // A bundled tower replaces the file that was just written. The mapping keeps that file's data meanwhile.
            files: self.base.iter().filter(|_| !is_bundled).flat_map(Gguf::paths).map(Path::to_owned).collect(),
            quantization: None,
            gguf: None,
        })
    }
}

fn supplied_weight(link: &Link, kind: TensorType, dims: &[usize], supplier: Arc<Supplier>) -> Result<Weight> {
    let info = TensorInfo::new(&link.tensor, kind, dims)?;
    let (name, dims) = (link.tensor.clone(), [info.row_len(), matrix_rows(&info)]);
    let read = move |index| {
        let (kind, bytes) = supplier(&name, index)?;
        Ok(Tensor::from_bytes(TensorInfo::new(&name, kind, &dims)?, bytes)?)
    };
    Ok(Weight { info, role: Some(link.role), read: Box::new(read), shards: None })
}
