//! Turns the MODEL argument into an open file.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use packwise_convert::{ConversionPlan, Encoder, Mix, REVISION, Source};
use packwise_gguf::Gguf;
use packwise_hub::{Hub, Located};
use packwise_kernels::ThreadPool;
use tempfile::{NamedTempFile, TempPath};

/// What `run` uses when it is given no model.
pub(crate) const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Opens MODEL. If the cache lacks it, it is downloaded first, and a checkpoint is converted to Q8_0.
pub(crate) fn open(model: &str) -> anyhow::Result<Gguf> {
    Ok(Gguf::open(gguf_path(&hub(), model)?)?)
}

/// Fetches the latest version of MODEL, and returns the path of the file that [`open`] would open.
pub(crate) fn pull(model: &str) -> anyhow::Result<PathBuf> {
    let path = gguf_path(&hub().refresh(), model)?;
    Gguf::open(&path)?;
    Ok(path)
}

/// Opens MODEL as the source of a conversion.
pub(crate) fn open_source(model: &str) -> anyhow::Result<Source> {
    Ok(match hub().locate(model)? {
        Located::Gguf(path) => Source::from_gguf(&Gguf::open(path)?)?,
        Located::Checkpoint(folder) => open_checkpoint(&folder)?,
    })
}

/// A runnable model with its weights at their original precision.
pub(crate) struct Original {
    pub file: Gguf,
    inputs: Vec<PathBuf>,
    /// Deletes the temporary file on drop, for systems that cannot delete a file while it is mapped.
    _scratch: Option<TempPath>,
}

impl Original {
    /// A checkpoint is converted losslessly to a temporary file. That goes in the cache, as /tmp may be in memory.
    pub(crate) fn of(source: &Source) -> anyhow::Result<Self> {
        let inputs = source.files().to_vec();
        if let Some(file) = source.gguf() {
            return Ok(Self { file: file.clone(), inputs, _scratch: None });
        }
        let folder = hub().scratch_folder()?;
        let path = NamedTempFile::new_in(&folder).with_context(|| format!("cannot write in {}", folder.display()))?;
        let path = path.into_temp_path();
        let _ = fs::remove_file(&path);
        write(&ConversionPlan::lossless(source, Encoder::new(default_threads(), None))?, &path)?;
        let file = Gguf::open(&path)?;
        // The mmap keeps the data alive, and a killed process then leaves no file behind.
        let _ = fs::remove_file(&path);
        Ok(Self { file, inputs, _scratch: Some(path) })
    }

    pub(crate) fn inputs(&self) -> impl Iterator<Item = &Path> {
        self.inputs.iter().map(PathBuf::as_path)
    }
}

/// Opens MODEL to be measured. Unlike [`open`], it does not quantize a checkpoint.
pub(crate) fn open_unquantized(model: &str) -> anyhow::Result<Original> {
    match hub().locate(model)? {
        Located::Gguf(path) => {
            let file = Gguf::open(path)?;
            Ok(Original { inputs: file.paths().map(Path::to_owned).collect(), file, _scratch: None })
        }
        Located::Checkpoint(folder) => Original::of(&open_checkpoint(&folder)?),
    }
}

fn open_checkpoint(folder: &Path) -> anyhow::Result<Source> {
    Ok(Source::from_checkpoint(folder, &packwise_hub::model_name(folder))?)
}

/// Writes a planned file, with a progress bar, and returns the path of each shard.
pub(crate) fn write(plan: &ConversionPlan, path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let bar = progress(plan.tensors().iter().map(|tensor| tensor.byte_len() as u64).sum());
    Ok(plan.write(path, |bytes| bar.inc(bytes as u64))?)
}

/// A bar on stderr, if that is a terminal. It clears itself when it is dropped.
pub(crate) fn progress(total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {percent:>3}% {eta:>4}").expect("a valid template");
    ProgressBar::new(total).with_style(style)
}

pub(crate) fn default_threads() -> NonZeroUsize {
    NonZeroUsize::new(ThreadPool::default_threads()).unwrap_or(NonZeroUsize::MIN)
}

fn hub() -> Hub {
    Hub::from_env().check_config(|folder| packwise_convert::check_config(folder).map_err(|error| error.to_string()))
}

/// The path of MODEL's GGUF file. A checkpoint is converted on first use, and the result is cached.
fn gguf_path(hub: &Hub, model: &str) -> anyhow::Result<PathBuf> {
    let folder = match hub.locate(model)? {
        Located::Gguf(path) => return Ok(path),
        Located::Checkpoint(folder) => folder,
    };
    let cached = hub.cached_conversion(&folder, &format!("{} {REVISION}", Mix::Q8_0))?;
    if !cached.path().exists() {
        let (name, source) = (packwise_hub::model_name(&folder), open_checkpoint(&folder)?);
        let _lock = cached.lock()?;
        if !cached.path().exists() {
            let format = source.quantization().unwrap_or("safetensors");
            tracing::info!("converting {name} from {format} to Q8_0, once, into {}", cached.path().display());
            write(&ConversionPlan::new(&source, Encoder::new(default_threads(), None), Mix::Q8_0)?, cached.path())?;
            cached.remove_stale();
        }
    }
    Ok(cached.path().to_owned())
}
