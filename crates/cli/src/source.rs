//! Turns the MODEL argument into an open file.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::Context;
use packwise_arch::Description;
use packwise_convert::{ConversionPlan, Encoder, Mix, REVISION, Source};
use packwise_gguf::Gguf;
use packwise_hub::{Hub, Located, OllamaModel, Pulled, Resolved};
use packwise_kernels::ThreadPool;
use packwise_text::Tokenizer;
use tempfile::{NamedTempFile, TempPath};
use tracing::subscriber::NoSubscriber;

use crate::output::Output;
use crate::progress::with_progress;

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

/// An open MODEL.
pub(crate) struct Opened {
    /// What to call it: a repository's full name, Ollama's name, or a file's or checkpoint folder's without its path.
    pub name: String,
    pub file: Gguf,
    /// Its layers, if it is Ollama's. The caller uses them, or names them with [`note_unused_layers`].
    pub ollama: Option<OllamaModel>,
}

/// Opens MODEL. If the cache lacks it, it is downloaded first, and a checkpoint is converted.
pub(crate) fn open(model: &str, needs: Needs) -> anyhow::Result<Gguf> {
    open_sparing(model, needs, None)
}

/// The same, with its name, for a command that can use more of an Ollama model than its GGUF file.
pub(crate) fn open_named(model: &str, needs: Needs) -> anyhow::Result<Opened> {
    let resolved = resolve(model, needs)?;
    note_choice(model, &resolved);
    Ok(Opened { file: Gguf::open(gguf_path(&resolved)?)?, name: resolved.name, ollama: resolved.ollama })
}

/// The same as [`open`], for a command whose `output` must not replace the model.
pub(crate) fn open_sparing(model: &str, needs: Needs, output: Option<&Output>) -> anyhow::Result<Gguf> {
    let path = gguf_path(&resolve_weights(model, needs, output)?)?;
    output.map_or(Ok(()), |output| output.spare(&path))?;
    Ok(Gguf::open(path)?)
}

/// The models in the cache and in Ollama's store. It makes no request.
pub(crate) fn pulled() -> anyhow::Result<Vec<Pulled>> {
    Ok(hub(Needs::Container).pulled()?)
}

/// A MODEL argument for each model in a folder.
pub(crate) fn models_in(folder: &Path) -> anyhow::Result<Vec<String>> {
    Ok(hub(Needs::Container).models_in(folder)?)
}

/// Finds MODEL, downloading it if need be. It converts nothing.
pub(crate) fn resolve(model: &str, needs: Needs) -> anyhow::Result<Resolved> {
    Ok(hub(needs).resolve(model)?)
}

/// The same, for a command that uses only the weights, and whose `output` must not replace them.
fn resolve_weights(model: &str, needs: Needs, output: Option<&Output>) -> anyhow::Result<Resolved> {
    let resolved = resolve(model, needs)?;
    output.map_or(Ok(()), |output| output.spare(resolved.located.path()))?;
    note_choice(model, &resolved);
    if let Some(ollama) = resolved.ollama.as_ref().filter(|_| !matches!(needs, Needs::Container)) {
        let layers = [("adapter", &ollama.adapter), ("system", &ollama.system), ("params", &ollama.params)];
        let present = layers.into_iter().filter(|(_, blob)| blob.is_some()).map(|(kind, _)| kind.to_owned());
        note_unused_layers(&resolved.name, &present.chain(ollama.other_layers.clone()).collect::<Vec<_>>());
    }
    Ok(resolved)
}

pub(crate) fn note_unused_layers(model: &str, unused: &[String]) {
    if !unused.is_empty() {
        let remark =
            if unused.iter().any(|part| part == "template") { "; any chat template is the GGUF file's" } else { "" };
        tracing::info!("note: these parts of Ollama's {model} are not used: {}{remark}", unused.join(", "));
    }
}

/// Says which of the GGUF files in a folder was taken.
fn note_choice(model: &str, resolved: &Resolved) {
    if let Located::Gguf(file) = &resolved.located
        && let count @ 2.. = models_in(Path::new(model)).map_or(0, |models| models.len())
    {
        tracing::info!("note: {model} holds {count} models; using {}", file.display());
    }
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
    Ok(Gguf::open(match resolve(name, Needs::Container)?.located {
        Located::Gguf(path) => path,
        Located::Checkpoint(folder) => converted_projector(&folder)?,
    })?)
}

/// The path of the projector of a checkpoint. It is converted on first use, and the result is cached.
pub(crate) fn converted_projector(folder: &Path) -> anyhow::Result<PathBuf> {
    let cached = hub(Needs::Container).conversion(folder, &Mix::Q8_0.to_string())?;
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
    let resolved = hub(Needs::Container).refresh().resolve(model)?;
    if resolved.ollama.is_some() {
        tracing::info!("note: {} is in Ollama's store, and only `ollama pull` updates it", resolved.name);
    }
    let path = gguf_path(&resolved)?;
    Gguf::open(&path)?;
    Ok(path)
}

/// Finds MODEL, downloading it if need be, and refuses an `output` that would replace one of its files. A checkpoint is
/// converted only if its name gives a type.
pub(crate) fn locate(model: &str, needs: Needs, output: Option<&Output>) -> anyhow::Result<Located> {
    let resolved = resolve_weights(model, needs, output)?;
    if resolved.convert_to.is_none() {
        return Ok(resolved.located);
    }
    let path = gguf_path(&resolved)?;
    output.map_or(Ok(()), |output| output.spare(&path))?;
    Ok(Located::Gguf(path))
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

/// Writes a planned file, showing its progress, and returns the path of each shard.
pub(crate) fn write(plan: &ConversionPlan, path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let (total, mut done) = (plan.tensors().iter().map(|tensor| tensor.byte_len()).sum(), 0);
    let written = with_progress("writing", |progress| {
        plan.write(path, |bytes| {
            done += bytes;
            progress(done, total);
        })
    });
    Ok(written?)
}

pub(crate) fn default_threads() -> NonZeroUsize {
    NonZeroUsize::new(ThreadPool::default_threads()).unwrap_or(NonZeroUsize::MIN)
}

pub(crate) fn hub(needs: Needs) -> Hub {
    let hub = Hub::from_env().converter(REVISION, |tag| Ok(tag.parse::<Mix>()?.to_string()));
    hub.check_config(check_config).check_header(move |header| needs.check(header))
}

/// Logs nothing, since the conversion that follows gives the same warnings.
fn check_config(folder: &Path) -> Result<(), String> {
    let checked = tracing::subscriber::with_default(NoSubscriber::new(), || packwise_convert::check_config(folder));
    checked.map_err(|error| error.to_string())
}

/// The path of a model's GGUF file. A checkpoint is converted on first use, and the result is cached.
fn gguf_path(model: &Resolved) -> anyhow::Result<PathBuf> {
    let folder = match &model.located {
        Located::Gguf(path) => return Ok(path.clone()),
        Located::Checkpoint(folder) => folder,
    };
    let mix = model.convert_to.as_deref().map_or(Ok(Mix::Q8_0), str::parse).map_err(anyhow::Error::msg)?;
    let cached = hub(Needs::Container).conversion(folder, &mix.to_string())?;
    if !cached.path().exists() {
        let (name, source) = (packwise_hub::model_name(folder), open_checkpoint(folder)?);
        let _lock = cached.lock()?;
        if !cached.path().exists() {
            let format = source.quantization().unwrap_or("safetensors");
            tracing::info!("converting {name} from {format} to {mix}, once, into {}", cached.path().display());
            write(&ConversionPlan::new(&source, Encoder::new(default_threads(), None), mix)?, cached.path())?;
            cached.remove_stale();
        }
    }
    Ok(cached.path().to_owned())
}
