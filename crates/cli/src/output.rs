//! The file that a command writes. It never replaces an input, and appears under its name only when it is complete.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use packwise_files::{is_same_file, is_standard_input, is_standard_output};
use packwise_gguf::{ShardName, StagedFile};

/// A place that can be written. GGUF files go there through `packwise_gguf::Writer`, which stages them in the same way.
pub(crate) struct Output {
    path: PathBuf,
}

impl Output {
    /// Refuses a path that cannot be written, or that is one of `inputs`. A command calls this before any work, and
    /// [`Self::spare`] for each model as soon as it knows where that is.
    pub(crate) fn new<'a>(path: &Path, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<Self> {
        // Renaming over `/dev/stdout` would replace that link, and not write to the stream.
        ensure!(!is_standard_output(path), "{} is standard output or error; name a file of its own", path.display());
        let output = Self { path: path.to_owned() };
        inputs.into_iter().try_for_each(|input| output.spare(input))?;
        output.stage()?;
        Ok(output)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Refuses to replace `input`, or any file that is read with it, by any name or link.
    pub(crate) fn spare(&self, input: &Path) -> Result<()> {
        refuse_to_replace(&self.path, input)
    }

    /// The same for every shard that splitting the output could replace, however many shards there turn out to be.
    pub(crate) fn spare_from_shards(&self, input: &Path) -> Result<()> {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        let stem = name.strip_suffix(".gguf").unwrap_or(&name);
        shards(&self.path, stem).iter().try_for_each(|shard| refuse_to_replace(shard, input))
    }

    pub(crate) fn stage(&self) -> Result<StagedFile> {
        Ok(StagedFile::create(&self.path)?)
    }

    pub(crate) fn write(&self, contents: &str) -> Result<()> {
        let mut file = self.stage()?;
        file.write_all(contents.as_bytes()).with_context(|| self.failure())?;
        Ok(file.commit()?)
    }

    /// The context for a failed write.
    pub(crate) fn failure(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}

fn refuse_to_replace(output: &Path, input: &Path) -> Result<()> {
    let is_input = match input == "-" {
        true => is_standard_input(output),
        false => files_read_with(input).iter().any(|file| is_same_file(output, file)),
    };
    ensure!(!is_input, "{} is one of the inputs; write the result under another name", output.display());
    Ok(())
}

/// `input` itself, with its other shards or with the files of its checkpoint or peft folder.
fn files_read_with(input: &Path) -> Vec<PathBuf> {
    let name = input.file_name().unwrap_or_default().to_string_lossy();
    let model_files = |folder: &Path| {
        packwise_hub::relevant_files(folder).unwrap_or_default().iter().map(|file| folder.join(file)).collect()
    };
    let mut files = if input.is_dir() {
        model_files(input)
    } else if name == "adapter_config.json" || name == "adapter_model.safetensors" {
        model_files(folder(input))
    } else if let Some(shard) = ShardName::parse(&name) {
        (1..=shard.count()).map(|number| input.with_file_name(shard.sibling(number))).collect()
    } else {
        Vec::new()
    };
    files.push(input.to_owned());
    files
}

/// The existing files beside `path` that are named as shards of `stem`.
fn shards(path: &Path, stem: &str) -> Vec<PathBuf> {
    let names = folder(path).read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    let is_shard = |name: &str| ShardName::parse(name).is_some_and(|shard| shard.stem() == stem);
    names.filter(|name| name.to_str().is_some_and(is_shard)).map(|name| path.with_file_name(name)).collect()
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
