//! A type for every tensor, and the writing of the file.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use packwise_gguf::{Gguf, Metadata, Tensor, TensorInfo, TensorType, Writer};

use crate::{Encoder, Error, Mix, Result, Source, Weight};

/// A file that is ready to be written.
pub struct ConversionPlan<'a> {
    source: &'a Source,
    encoder: Encoder<'a>,
    metadata: Metadata,
    tensors: Vec<TensorInfo>,
    shard_bytes: u64,
    /// Tensors that are in their planned types already, by name.
    finished: HashMap<String, Weight>,
}

impl<'a> ConversionPlan<'a> {
    /// One of the named mixes.
    pub fn new(source: &'a Source, encoder: Encoder<'a>, mix: Mix) -> Result<Self> {
        if mix.needs_imatrix() && encoder.imatrix.is_none() {
            return Err(Error::Uncalibrated(mix));
        }
        Self::build(source, encoder, &mix.kinds(source, encoder.imatrix.is_some()), Some(mix))
    }

    /// Every value exactly as the source has it.
    pub fn lossless(source: &'a Source, encoder: Encoder<'a>) -> Result<Self> {
        Self::with_kinds(source, encoder, &source.weights.iter().map(|weight| weight.info.kind()).collect::<Vec<_>>())
    }

    /// The given type for each of the source's weights. The file is labelled by the type that most values have.
    pub fn with_kinds(source: &'a Source, encoder: Encoder<'a>, kinds: &[TensorType]) -> Result<Self> {
        assert_eq!(kinds.len(), source.weights.len(), "one type for each weight");
        let sizes = source.weights.iter().map(|weight| weight.info.values());
        Self::build(source, encoder, kinds, most_common_type(kinds.iter().copied().zip(sizes)).and_then(Mix::mostly))
    }

    /// A changed version of `base`, with its types and keys as the source has them. It is labelled anew only if most
    /// values now have another type.
    pub(crate) fn amending(source: &'a Source, encoder: Encoder<'a>, base: &Gguf) -> Self {
        let tensors: Vec<TensorInfo> = source.weights.iter().map(|weight| weight.info.clone()).collect();
        let share = |info: &TensorInfo| (info.kind(), info.values());
        let old = most_common_type(base.tensors().iter().map(|tensor| share(tensor)));
        let label = most_common_type(tensors.iter().map(share)).filter(|&new| Some(new) != old).and_then(Mix::mostly);
        let mut metadata = source.metadata.clone();
        metadata.extend(label.map(|mix| ("general.file_type", mix.file_type.into())));
        Self { source, encoder, metadata, tensors, shard_bytes: u64::MAX, finished: HashMap::new() }
    }

    fn build(source: &'a Source, encoder: Encoder<'a>, kinds: &[TensorType], label: Option<Mix>) -> Result<Self> {
        let describes_old_types = |key: &str| key == "general.file_type" || key.starts_with("quantize.");
        let kept = source.metadata.iter().filter(|(key, _)| !describes_old_types(key));
        let mut metadata: Metadata = kept.map(|(key, value)| (key, value.clone())).collect();
        metadata.set("general.quantization_version", 2_u32);
        metadata.extend(label.map(|mix| ("general.file_type", mix.file_type.into())));
        if let Some(imatrix) = encoder.imatrix {
            imatrix.check(source)?;
            metadata.extend(imatrix.provenance());
        }
        let retyped = source.weights.iter().zip(kinds);
        let tensors = retyped.map(|(weight, &kind)| TensorInfo::new(weight.info.name(), kind, weight.info.dims()));
        let tensors = tensors.collect::<std::result::Result<_, _>>()?;
        Ok(Self { source, encoder, metadata, tensors, shard_bytes: u64::MAX, finished: HashMap::new() })
    }

    /// Splits the file into shards that each hold at most this many bytes of tensors, or else one tensor.
    pub fn split(self, shard_bytes: u64) -> Self {
        Self { shard_bytes, ..self }
    }

    /// Has these tensors, which are in their planned types, written as they are.
    #[doc(hidden)]
    pub fn with_tensors(mut self, tensors: impl Iterator<Item = Tensor>) -> Self {
        self.finished.extend(tensors.map(|tensor| (tensor.name().to_owned(), Weight::stored(tensor, None))));
        self
    }

    #[doc(hidden)]
    pub fn encoder(&self) -> Encoder<'a> {
        self.encoder
    }

    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// The size that the file will have, over all its shards.
    pub fn file_bytes(&self) -> Result<u64> {
        Ok(Writer::file_bytes(&self.metadata, &self.tensors, self.shard_bytes)?)
    }

    /// The most that headers and padding can add to the tensors' own bytes, whichever types they are given.
    pub fn overhead(&self) -> Result<u64> {
        // Enough for the keys that say how a file was quantized.
        const KEYS: u64 = 1024;
        let alignment = self.metadata.require("general.alignment").unwrap_or(32);
        let data: u64 = self.tensors.iter().map(|tensor| tensor.byte_len() as u64).sum();
        Ok(self.file_bytes()? - data + self.tensors.len() as u64 * alignment + KEYS)
    }

    /// Writes the file and returns the path of each shard. `progress` is told of each piece's size in bytes.
    ///
    /// On failure nothing is left behind, and a file that was at `path` is still there.
    pub fn write(&self, path: &Path, mut progress: impl FnMut(usize)) -> Result<Vec<PathBuf>> {
        let mut writer = Writer::create_split(path, &self.metadata, &self.tensors, self.shard_bytes)?;
        writer.paths().try_for_each(|path| self.source.refuse_to_overwrite(path))?;
        let weights = self.source.weights.iter().map(|weight| self.finished.get(weight.info.name()).unwrap_or(weight));
        let weights = weights.zip(self.tensors.iter().map(TensorInfo::kind));
        self.encoder.stream(weights, |bytes| {
            progress(bytes.len());
            Ok(writer.write(bytes)?)
        })?;
        Ok(writer.finish()?)
    }
}

/// The type that most values have, given each tensor's type and count of values.
fn most_common_type(tensors: impl Iterator<Item = (TensorType, usize)>) -> Option<TensorType> {
    let mut shares = BTreeMap::<TensorType, usize>::new();
    tensors.for_each(|(kind, values)| *shares.entry(kind).or_default() += values);
    shares.into_iter().max_by_key(|&(_, values)| values).map(|(kind, _)| kind)
}

impl Source {
    /// Fails if `path` is one of the source's files, by any name or link.
    fn refuse_to_overwrite(&self, path: &Path) -> Result<()> {
        if self.files.iter().any(|file| packwise_files::is_same_file(path, file)) {
            return Err(Error::Overwrite(path.to_owned()));
        }
        Ok(())
    }
}
