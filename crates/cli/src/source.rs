//! Turns the MODEL argument into an open file.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use packwise_arch::Description;
use packwise_convert::{ConversionPlan, Encoder, Mix, REVISION, Source};
use packwise_gguf::Gguf;
use packwise_hub::{CachedConversion, Hub, Located};
use packwise_kernels::ThreadPool;
use packwise_text::Tokenizer;
use tempfile::{NamedTempFile, TempPath};
use tracing::subscriber::NoSubscriber;

use crate::output::Output;

/// What `run` uses when it is given no model.
pub(crate) const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// What a command uses of a model. A download stops as soon as a GGUF file's header shows that this is unsupported.
#[derive(Clone, Copy)]
pub(crate) enum Needs {
    Container,
    Tokenizer,
    Weights,
    WeightsAndTokenizer,
}

impl Needs {
    /// A header has no tensors, and that of a later shard has no settings, so what is missing from it proves nothing.
    fn check(self, header: &Gguf) -> Result<(), String> {
        if matches!(self, Self::Weights | Self::WeightsAndTokenizer)
            && let Err(error @ packwise_arch::Error::UnknownArchitecture { .. }) = Description::from_gguf(header)
        {
            return Err(error.to_string());
        }
        if matches!(self, Self::Tokenizer | Self::WeightsAndTokenizer) && header.get("tokenizer.ggml.model").is_some() {
            Tokenizer::from_metadata(header.metadata()).map_err(|error| error.to_string())?;
        }
        Ok(())
    }
}

/// Opens MODEL. If the cache lacks it, it is downloaded first, and a checkpoint is converted to Q8_0.
pub(crate) fn open(model: &str, needs: Needs) -> anyhow::Result<Gguf> {
    open_sparing(model, needs, None)
}

/// The same, for a command whose `output` must not replace the model.
pub(crate) fn open_sparing(model: &str, needs: Needs, output: Option<&Output>) -> anyhow::Result<Gguf> {
    let path = gguf_path(locate(model, needs, output)?)?;
    output.map_or(Ok(()), |output| output.spare(&path))?;
    Ok(Gguf::open(path)?)
}

/// Opens the `mtp-*.gguf` beside MODEL, if there is one.
pub(crate) fn open_mtp(model: &str) -> anyhow::Result<Option<Gguf>> {
    Ok(hub(Needs::Weights).locate_mtp(model)?.map(Gguf::open).transpose()?)
}

/// The name of the projector beside a GGUF MODEL, if there is one.
pub(crate) fn find_projector(model: &str) -> anyhow::Result<Option<String>> {
    Ok(hub(Needs::Container).find_projector(model)?)
}

pub(crate) fn open_projector(name: &str) -> anyhow::Result<Gguf> {
    Ok(Gguf::open(match locate(name, Needs::Container, None)? {
        Located::Gguf(path) => path,
        Located::Checkpoint(folder) => converted_projector(&folder)?,
    })?)
}

/// The path of the projector of a checkpoint. It is converted on first use, and the result is cached.
pub(crate) fn converted_projector(folder: &Path) -> anyhow::Result<PathBuf> {
    let cached = cached_conversion(folder)?;
    let path = cached.projector_path();
    if !path.exists() {
        let source = open_tower(folder)?;
        let _lock = cached.lock()?;
        if !path.exists() {
            tracing::info!("converting its vision tower to Q8_0, once, into {}", path.display());
            write(&ConversionPlan::new(&source, Encoder::new(default_threads(), None), Mix::Q8_0)?, &path)?;
        }
    }
    Ok(path)
}

/// Opens the vision tower of a checkpoint as the source of a conversion.
pub(crate) fn open_tower(folder: &Path) -> anyhow::Result<Source> {
    // The language model is read again, and has given its warnings already.
    let open = || Source::projector_from_checkpoint(folder, &packwise_hub::model_name(folder));
    tracing::subscriber::with_default(NoSubscriber::new(), open).context("cannot convert the vision tower")
}

/// Fetches the latest version of MODEL, and returns the path of the file that [`open`] would open. A GGUF file may be
/// of any architecture, since transformers loads more of them than the binary does.
pub(crate) fn pull(model: &str) -> anyhow::Result<PathBuf> {
    let path = gguf_path(hub(Needs::Container).refresh().locate(model)?)?;
    Gguf::open(&path)?;
    Ok(path)
}

/// Finds MODEL, downloading it if need be, and refuses an `output` that would replace one of its files.
pub(crate) fn locate(model: &str, needs: Needs, output: Option<&Output>) -> anyhow::Result<Located> {
    let located = hub(needs).locate(model)?;
    output.map_or(Ok(()), |output| output.spare(located.path()))?;
    Ok(located)
}

/// Opens a model as the source of a conversion.
pub(crate) fn open_source(model: &Located) -> anyhow::Result<Source> {
    Ok(match model {
        Located::Gguf(path) => Source::from_gguf(&Gguf::open(path)?)?,
        Located::Checkpoint(folder) => open_checkpoint(folder)?,
    })
}

/// A runnable model with its weights at their original precision.
pub(crate) struct Original {
    pub file: Gguf,
    /// Deletes the temporary file on drop, for systems that cannot delete a file while it is mapped.
    _scratch: Option<TempPath>,
}

impl Original {
    /// A checkpoint is converted losslessly to a temporary file. That goes in the cache, as /tmp may be in memory.
    pub(crate) fn of(source: &Source) -> anyhow::Result<Self> {
        if let Some(file) = source.gguf() {
            return Ok(Self { file: file.clone(), _scratch: None });
        }
        let folder = Hub::from_env().scratch_folder()?;
        let path = NamedTempFile::new_in(&folder).with_context(|| format!("cannot write in {}", folder.display()))?;
        let path = path.into_temp_path();
        let _ = fs::remove_file(&path);
        write(&ConversionPlan::lossless(source, Encoder::new(default_threads(), None))?, &path)?;
        let file = Gguf::open(&path)?;
        // The mmap keeps the data alive, and a killed process then leaves no file behind.
        let _ = fs::remove_file(&path);
        Ok(Self { file, _scratch: Some(path) })
    }
}

/// Opens a model to be measured. Unlike [`open`], it does not quantize a checkpoint.
pub(crate) fn open_unquantized(model: &Located) -> anyhow::Result<Original> {
    match model {
        Located::Gguf(path) => Ok(Original { file: Gguf::open(path)?, _scratch: None }),
        Located::Checkpoint(folder) => Original::of(&open_checkpoint(folder)?),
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

fn hub(needs: Needs) -> Hub {
    Hub::from_env().check_config(check_config).check_header(move |header| needs.check(header))
}

/// Logs nothing, since the conversion that follows gives the same warnings.
fn check_config(folder: &Path) -> Result<(), String> {
    let checked = tracing::subscriber::with_default(NoSubscriber::new(), || packwise_convert::check_config(folder));
    checked.map_err(|error| error.to_string())
}

fn cached_conversion(folder: &Path) -> anyhow::Result<CachedConversion> {
    Ok(Hub::from_env().cached_conversion(folder, &format!("{} {REVISION}", Mix::Q8_0))?)
}

/// The path of a model's GGUF file. A checkpoint is converted on first use, and the result is cached.
fn gguf_path(model: Located) -> anyhow::Result<PathBuf> {
    let folder = match model {
        Located::Gguf(path) => return Ok(path),
        Located::Checkpoint(folder) => folder,
    };
    let cached = cached_conversion(&folder)?;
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
