//! A folder of finished steps, from which interrupted work resumes.
//!
//! Each entry is a GGUF file, which appears only when it is whole. It records a hash of everything that it depends on,
//! and is ignored if that has changed.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use packwise_convert::{REVISION, Source, floats};
use packwise_engine::StageValues;
use packwise_gguf::{Gguf, Metadata, Tensor, TensorInfo, TensorType, Writer};

use crate::{Corpus, Error, Result};

const INPUTS_KEY: &str = "packwise.journal.inputs";
const EXTENSION: &str = "step";
const SHARED_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone)]
pub struct Journal {
    folder: PathBuf,
    inputs: blake3::Hasher,
}

impl Journal {
    /// For work on `source`. The folder is made when the first entry is.
    pub fn new(folder: &Path, source: &Source) -> Result<Self> {
        let mut journal = Self { folder: folder.to_owned(), inputs: blake3::Hasher::new() }.depending_on(REVISION);
        for path in source.files() {
            let status = path.metadata().map_err(Error::io(path))?;
            journal = journal.depending_on((path.canonicalize().ok(), status.len(), status.modified().ok()));
        }
        Ok(journal)
    }

    /// The same in a folder within this one, which is named for the source. Other sources' old folders are deleted.
    pub fn in_own_folder(mut self) -> Self {
        let own = self.folder.join(&self.hash()[..16]);
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten().filter(|entry| entry.path() != own) {
            let age = entry.metadata().and_then(|status| status.modified()).ok().and_then(|time| time.elapsed().ok());
            if age > Some(SHARED_LIFETIME) {
                Self { folder: entry.path(), ..self.clone() }.remove();
            }
        }
        self.folder = own;
        self
    }

    /// The same folder, for entries that depend on this too.
    pub(crate) fn depending_on(&self, input: impl std::fmt::Debug) -> Self {
        let mut journal = self.clone();
        journal.inputs.update(format!("{input:?}\n").as_bytes());
        journal
    }

    pub(crate) fn depending_on_corpus(&self, corpus: &Corpus) -> Self {
        self.depending_on(&corpus.chunks)
    }

    pub(crate) fn get(&self, name: &str) -> Option<Gguf> {
        let entry = Gguf::open(self.path(name)).ok()?;
        (entry.metadata().require::<&str>(INPUTS_KEY).ok()? == self.hash()).then_some(entry)
    }

    /// Writes an entry, and returns it mapped.
    pub(crate) fn put(&self, name: &str, metadata: Metadata, tensors: &[Tensor]) -> Result<Gguf> {
        let infos: Vec<TensorInfo> = tensors.iter().map(|tensor| tensor.info().clone()).collect();
        self.write(name, metadata, &infos, tensors.iter().map(Tensor::data))?;
        Ok(Gguf::open(self.path(name))?)
    }

    /// Records texts that are about to enter `stage`, with whatever else the work has found so far.
    pub(crate) fn put_texts(
        &self,
        name: &str,
        stage: usize,
        texts: &[StageValues],
        mut metadata: Metadata,
    ) -> Result<()> {
        metadata.set("stage", stage as u32);
        metadata.set("buffers", texts.iter().map(|text| text.len() as u32).collect::<Vec<_>>());
        let info =
            |(index, values): (usize, &Vec<f32>)| TensorInfo::new(index.to_string(), TensorType::F32, &[values.len()]);
        let infos = texts.iter().flatten().enumerate().map(info).collect::<std::result::Result<Vec<_>, _>>()?;
        self.write(name, metadata, &infos, texts.iter().flatten().map(|values| bytemuck::cast_slice(values)))
    }

    fn write<'a>(
        &self,
        name: &str,
        mut metadata: Metadata,
        infos: &[TensorInfo],
        mut data: impl Iterator<Item = &'a [u8]>,
    ) -> Result<()> {
        fs::create_dir_all(&self.folder).map_err(Error::io(&self.folder))?;
        metadata.set(INPUTS_KEY, self.hash());
        let mut writer = Writer::create(self.path(name), &metadata, infos)?;
        data.try_for_each(|bytes| writer.write(bytes))?;
        writer.finish()?;
        Ok(())
    }

    /// What [`Self::put_texts`] recorded.
    pub(crate) fn get_texts(&self, name: &str) -> Option<(usize, Vec<StageValues>, Metadata)> {
        let entry = self.get(name)?;
        let (stage, counts): (u32, Vec<u32>) =
            (entry.metadata().require("stage").ok()?, entry.metadata().require("buffers").ok()?);
        let mut buffers = entry.tensors().iter().map(|tensor| floats(tensor).ok());
        let texts = counts.into_iter().map(|count| buffers.by_ref().take(count as usize).collect());
        Some((stage as usize, texts.collect::<Option<_>>()?, entry.metadata().clone()))
    }

    /// Deletes the entries, and then the folder if nothing else is in it.
    pub fn remove(&self) {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        for file in files.filter(|file| file.extension().is_some_and(|extension| extension == EXTENSION)) {
            let _ = fs::remove_file(file);
        }
        let _ = fs::remove_dir(&self.folder);
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.{EXTENSION}"))
    }

    fn hash(&self) -> String {
        self.inputs.finalize().to_hex().to_string()
    }
}
