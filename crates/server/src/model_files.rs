//! The files of a model that is about to be loaded.

use packwise_engine::Speculation;
use packwise_generation::ModelKind;
use packwise_gguf::Gguf;

use crate::catalog::CatalogEntry;
use crate::config::Config;
use crate::error::LoadFailure;
use crate::footprint::Footprint;

pub(crate) struct ModelFiles {
    pub model: Gguf,
    pub speculation: Speculation,
    /// Without the KV caches, whose size is not known yet.
    pub footprint: Footprint,
    /// Why the projector could not be opened to count it.
    pub projector_failure: Option<String>,
}

impl ModelFiles {
    /// Under [`Config::memory`], this fetches the projector to learn its size, and refuses weights that cannot fit.
    pub fn open(entry: &CatalogEntry, config: &Config) -> Result<Self, LoadFailure> {
        let (model, mut footprint) = (current(&entry.file())?, Footprint::default());
        footprint.add_file(&model);
        let speculation = match (&config.speculation, entry.mtp_file.as_ref().or(config.mtp_files.get(&entry.name))) {
            _ if entry.kind() != ModelKind::Generator => Speculation::Off,
            (Speculation::Draft(draft), _) | (Speculation::Mtp, Some(draft)) => Speculation::Draft(current(draft)?),
            (other, _) => other.clone(),
        };
        if let Speculation::Draft(draft) = &speculation {
            footprint.add_file(draft);
        }
        if let Some(adapter) = entry.settings.adapter.as_ref().or(config.options.adapter.as_ref()) {
            footprint.set_adapter(adapter);
        }
        let mut projector_failure = None;
        if let Some(bound) = config.memory {
            footprint.check_weights(bound)?;
            match entry.projector.as_ref().map(|open| open()) {
                Some(Ok(projector)) => footprint.add_file(&projector),
                Some(Err(cause)) => projector_failure = Some(cause),
                None => {}
            }
            footprint.check_weights(bound)?;
        }
        Ok(Self { model, speculation, footprint, projector_failure })
    }
}

/// The file, watched. It is opened again if it has been changed in place.
fn current(file: &Gguf) -> Result<Gguf, packwise_gguf::Error> {
    file.watch();
    file.check_unchanged().map(|()| file.clone()).or_else(|_| Gguf::open(file.path()).inspect(Gguf::watch))
}
