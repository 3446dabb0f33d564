//! Importance matrices (imatrix): the mean square of the activations that each column of each weight is multiplied by.
//!
//! The file is llama.cpp's. It is a GGUF file with two tensors for each weight: `NAME.in_sum2`, the sums of squares
//! for each expert, and `NAME.counts`, the number of rows summed. The older `.dat` layout is read too.

use std::collections::BTreeMap;
use std::path::Path;

use packwise_arch::{fused_name, fused_parts};
use packwise_gguf::{Gguf, MappedFile, Metadata, Tensor, TensorInfo, Value, Writer};

use crate::checkpoint::from_floats;
use crate::{Error, Result, Source, floats};

#[derive(Clone, Debug, Default)]
pub struct Imatrix {
    entries: BTreeMap<String, Entry>,
    dataset: String,
    chunk_count: u32,
    chunk_size: u32,
}

#[derive(Clone, Debug, Default)]
struct Entry {
    /// `[experts, columns]`
    means: Vec<f32>,
    /// For each expert. A `.dat` file does not say how many there are, and has one count for all.
    counts: Vec<f32>,
    columns: usize,
}

impl Imatrix {
    /// An empty matrix, which records the text that it is measured on.
    pub fn new(dataset: &str, chunk_count: usize, chunk_size: usize) -> Self {
        let (chunk_count, chunk_size) = (chunk_count as u32, chunk_size as u32);
        Self { entries: BTreeMap::new(), dataset: dataset.to_owned(), chunk_count, chunk_size }
    }

    /// Sets a weight's entry from its sums of squares, `[experts, columns]`, and the rows that each expert saw.
    pub fn insert(&mut self, name: &str, mut sums: Vec<f32>, counts: Vec<f32>) {
        let columns = sums.len() / counts.len();
        for (row, count) in sums.chunks_exact_mut(columns).zip(&counts) {
            row.iter_mut().for_each(|sum| *sum /= count.max(1.0));
        }
        self.entries.insert(name.to_owned(), Entry { means: sums, counts, columns });
    }

    /// Takes from `other` the entries that this one lacks.
    pub fn fill_from(mut self, other: Self) -> Self {
        for (name, entry) in other.entries {
            self.entries.entry(name).or_insert(entry);
        }
        self
    }

    /// Adds what was measured on more text.
    #[doc(hidden)]
    pub fn merge(&mut self, other: Self) {
        self.chunk_count += other.chunk_count;
        for (name, added) in other.entries {
            let empty =
                || Entry { means: vec![0.0; added.means.len()], counts: vec![0.0; added.counts.len()], ..added };
            let Entry { means, counts, columns } = self.entries.entry(name).or_insert_with(empty);
            counts.iter_mut().zip(&added.counts).for_each(|(count, added)| *count += added);
            for (index, (mean, added_mean)) in means.iter_mut().zip(&added.means).enumerate() {
                let share = added.counts[index / *columns] / counts[index / *columns].max(1.0);
                *mean += share * (added_mean - *mean);
            }
        }
    }

    /// The tokens in each chunk of its text.
    #[doc(hidden)]
    pub fn chunk_size(&self) -> usize {
        self.chunk_size as usize
    }

    /// The number of tokens that the least used expert had.
    #[doc(hidden)]
    pub fn fewest_tokens(&self) -> f32 {
        let experts = self.entries.values().filter(|entry| entry.counts.len() > 1).flat_map(|entry| &entry.counts);
        experts.copied().fold(f32::INFINITY, f32::min)
    }

    /// The number of experts' matrices that the text never reached.
    pub fn unreached(&self) -> usize {
        self.entries.values().flat_map(|entry| &entry.counts).filter(|&&count| count == 0.0).count()
    }

    /// The mean squares for one matrix of a weight, or `None` if the text never reached it.
    pub(crate) fn columns(&self, name: &str, expert: usize) -> Option<&[f32]> {
        let entry = self.entries.get(name)?;
        entry.means.chunks_exact(entry.columns).nth(expert).filter(|means| means.iter().any(|&mean| mean > 0.0))
    }

    /// Reads a file that was made for `source`'s model.
    pub fn read(path: &Path, source: &Source) -> Result<Self> {
        let file = MappedFile::open(path)?;
        let mut imatrix = match Self::from_dat(file.bytes()) {
            Some(imatrix) => imatrix,
            None => Self::from_gguf(&Gguf::open(path)?)?,
        };
        let is_bad = |entry: &Entry| entry.means.iter().any(|mean| !mean.is_finite() || *mean < 0.0);
        if let Some((name, _)) = imatrix.entries.iter().find(|(_, entry)| is_bad(entry)) {
            return Err(Error::file(path, format!("its entry for {name} holds a negative or non-finite number")));
        }
        for weight in &source.weights {
            imatrix.borrow_entry(weight.info.name());
        }
        imatrix.check(source)?;
        for weight in &source.weights {
            if let Some(entry) = imatrix.entries.get_mut(weight.info.name()) {
                entry.columns = weight.info.row_len();
                entry.counts.resize(weight.matrices(), entry.counts[0]);
            }
        }
        Ok(imatrix)
    }

    /// A fused tensor and its parts have the same input, so an imatrix of either layout serves the other.
    fn borrow_entry(&mut self, name: &str) {
        let mut relatives = fused_parts(name).into_iter().chain(fused_name(name));
        if let Some(entry) = relatives.find_map(|relative| self.entries.get(&relative)).cloned() {
            self.entries.entry(name.to_owned()).or_insert(entry);
        }
    }

    #[doc(hidden)]
    pub fn from_gguf(file: &Gguf) -> Result<Self> {
        let number = |key| file.metadata().require(key).unwrap_or(0);
        let datasets: Vec<String> = file.metadata().require("imatrix.datasets").unwrap_or_default();
        let mut imatrix = Self::new(&datasets.join(", "), number("imatrix.chunk_count"), number("imatrix.chunk_size"));
        for sums in file.tensors() {
            let Some(name) = sums.name().strip_suffix(".in_sum2") else { continue };
            let counts = file.tensor(&format!("{name}.counts"));
            let counts = counts.filter(|counts| sums.values() > 0 && counts.values() == sums.rows());
            let counts =
                counts.ok_or_else(|| Error::file(file.path(), format!("its entry for {name} is incomplete")))?;
            imatrix.insert(name, floats(sums)?, floats(counts)?);
        }
        if imatrix.entries.is_empty() {
            return Err(Error::file(file.path(), "it is not an importance matrix; make one with `packwise imatrix`"));
        }
        Ok(imatrix)
    }

    /// A count of entries; each is a sized name, a count of calls, and a sized list of sums over the calls.
    fn from_dat(mut bytes: &[u8]) -> Option<Self> {
        fn number(bytes: &mut &[u8]) -> Option<usize> {
            Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?) as usize)
        }
        fn list<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
            let length = number(bytes)?.checked_mul(width)?;
            bytes.split_off(..length).filter(|list| !list.is_empty())
        }
        let mut imatrix = Self::default();
        for _ in 0..number(&mut bytes).filter(|count| (1..1 << 20).contains(count))? {
            let (name, calls) = (str::from_utf8(list(&mut bytes, 1)?).ok()?, number(&mut bytes)?);
            let sums = list(&mut bytes, 4)?.as_chunks().0.iter().copied().map(f32::from_le_bytes);
            imatrix.insert(name, sums.collect(), vec![calls as f32]);
        }
        Some(imatrix)
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let (metadata, tensors) = self.to_gguf()?;
        let infos: Vec<TensorInfo> = tensors.iter().map(|tensor| tensor.info().clone()).collect();
        let mut writer = Writer::create(path, &metadata, &infos)?;
        tensors.iter().try_for_each(|tensor| writer.write(tensor.data()))?;
        writer.finish()?;
        Ok(())
    }

    /// The contents of its file.
    #[doc(hidden)]
    pub fn to_gguf(&self) -> Result<(Metadata, Vec<Tensor>)> {
        let metadata = Metadata::from_iter([
            ("general.type", Value::from("imatrix")),
            ("imatrix.datasets", vec![self.dataset.clone()].into()),
            ("imatrix.chunk_count", self.chunk_count.into()),
            ("imatrix.chunk_size", self.chunk_size.into()),
        ]);
        let mut tensors = Vec::new();
        for (name, Entry { means, counts, columns }) in &self.entries {
            let sums = means.iter().enumerate().map(|(index, mean)| mean * counts[index / columns]).collect();
            tensors.push(from_floats(&format!("{name}.in_sum2"), &[*columns, counts.len()], sums)?);
            tensors.push(from_floats(&format!("{name}.counts"), &[1, counts.len()], counts.clone())?);
        }
        Ok((metadata, tensors))
    }

    /// Fails unless the entries fit the source's weights.
    pub(crate) fn check(&self, source: &Source) -> Result<()> {
        let mut matched = false;
        for weight in &source.weights {
            let (name, needed) = (weight.info.name(), weight.info.row_len() * weight.matrices());
            match self.entries.get(name).map(|entry| entry.means.len()) {
                Some(found) if found != needed => {
                    return Err(Error::Imatrix(format!("it has {found} values for {name}, which needs {needed}")));
                }
                found => matched |= found.is_some(),
            }
        }
        if matched { Ok(()) } else { Err(Error::Imatrix("it names none of this model's tensors".into())) }
    }

    /// The keys with which a quantized file records its importance matrix.
    pub(crate) fn provenance(&self) -> [(&'static str, Value); 3] {
        [
            ("quantize.imatrix.dataset", self.dataset.as_str().into()),
            ("quantize.imatrix.entries_count", (self.entries.len() as u32).into()),
            ("quantize.imatrix.chunks_count", self.chunk_count.into()),
        ]
    }
}
