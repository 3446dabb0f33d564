//! Chooses where a model runs, by a trial of the GPU.
//!
//! Everything that loads a driver happens in a child process, until that has shown the driver to work.

pub(crate) mod child;
mod process;
mod protocol;
mod search;
mod store;
mod verdict;

use packwise_engine::trial::Trial;
use packwise_engine::{Device, Error, Options};
use packwise_gguf::Gguf;
use packwise_gpu::Settings;

use self::process::TrialProcess;
pub use self::process::set_launcher;
pub(crate) use self::protocol::Adapter;
use self::protocol::Failure;
pub(crate) use self::verdict::Verdict;

/// What was found, and what was made of it.
#[derive(Default)]
pub(crate) struct Choice {
    /// Why the model runs where it does, unless that is where it was asked to.
    pub reason: Option<String>,
    /// Whether the machine has a GPU, or may have one.
    pub is_notable: bool,
    pub adapter: Option<Adapter>,
    pub verdict: Option<Verdict>,
}

impl Choice {
    fn because(reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..Self::default() }
    }
}

/// Completes the options with the kernels to use, if the model is to run on the GPU.
///
/// A `report` ignores what is remembered and checks every variant.
pub(crate) fn choose(file: &Gguf, options: &mut Options, report: bool) -> Result<Choice, Error> {
    match options.device {
        Device::Gpu => choose_kernels(file, options, report),
        Device::Auto if options.exact => Ok(Choice::because("--exact does not use the GPU")),
        Device::Auto => Ok(choose_device(file, options, report)),
        _ => Ok(Choice::default()),
    }
}

fn choose_device(file: &Gguf, options: &mut Options, report: bool) -> Choice {
    let mut process = TrialProcess::new(file, options);
    let adapter = match find_adapter(&mut process, report) {
        Ok(Some(adapter)) => adapter,
        Ok(None) => return Choice::because("no GPU was found"),
        Err(failure) => {
            return Choice { is_notable: true, ..Choice::because(failure.cause) };
        }
    };
    if adapter.is_software {
        return Choice { adapter: Some(adapter), ..Choice::because("the only GPU is a software adapter") };
    }
    let (reason, verdict) = match find_verdict(&mut process, &adapter, report) {
        Ok(verdict) => {
            options.gpu_tuning = verdict.tuning().filter(|_| verdict.is_faster());
            (verdict.reason(&adapter.name), Some(verdict))
        }
        Err(failure) => (format!("{} could not be tried: {}", adapter.name, failure.cause), None),
    };
    Choice { reason: Some(reason), is_notable: true, adapter: Some(adapter), verdict }
}

/// For a GPU that was asked for. It may be slower, but is refused if it is wrong, or its driver crashes or hangs. Loading
/// reports any other fault.
fn choose_kernels(file: &Gguf, options: &mut Options, report: bool) -> Result<Choice, Error> {
    let is_pinned = Settings::from_env()?.tuning.is_some();
    if is_pinned && !report {
        return Ok(Choice::default());
    }
    let (mut process, mut choice) = (TrialProcess::new(file, options), Choice::default());
    match find_adapter(&mut process, report) {
        Ok(adapter) => choice.adapter = adapter,
        Err(failure) => choice.reason = failure.is_lasting.then_some(failure.cause),
    }
    if let Some(adapter) = choice.adapter.as_ref().filter(|adapter| report || !adapter.is_software)
        && let Ok(verdict) = find_verdict(&mut process, adapter, report)
    {
        match verdict.tuning() {
            Some(tuning) => options.gpu_tuning = (!is_pinned).then_some(tuning),
            None => choice.reason = Some(verdict.reason(&adapter.name)),
        }
        choice.verdict = Some(verdict);
    }
    match &choice.reason {
        // The report must still be printed.
        Some(_) if report => options.device = Device::Cpu,
        Some(fault) => return Err(Error::GpuTrial(fault.clone())),
        None => {}
    }
    Ok(choice)
}

fn find_adapter(process: &mut TrialProcess, report: bool) -> Result<Option<Adapter>, Failure> {
    if !report && store::has_hung_lately() {
        return Err(Failure::lasting("a GPU's driver hung when it was last loaded, and is left alone for a day"));
    }
    let adapter = process.adapter();
    store::set_has_hung(process.has_hung);
    adapter.map_err(|failure| Failure { cause: format!("looking for a GPU failed: {}", failure.cause), ..failure })
}

fn find_verdict(process: &mut TrialProcess, adapter: &Adapter, report: bool) -> Result<Verdict, Failure> {
    let model = Trial::key(&process.file, &process.options).map_err(Failure::passing)?;
    let key = format!("{} {} {} {model}", env!("CARGO_PKG_VERSION"), adapter.name, adapter.driver);
    if !report && let Some(verdict) = store::load(&key) {
        return Ok(verdict);
    }
    tracing::info!("trying {} against the CPU; the result is remembered", adapter.name);
    let verdict = search::run(process, report)?;
    if let Err(error) = store::save(&key, &verdict) {
        tracing::warn!("the trial will run again, since its result cannot be saved: {error:#}");
    }
    Ok(verdict)
}

/// Chooses for each model that the server loads.
#[derive(Debug)]
pub(crate) struct ForServer {
    pub has_disk_cache: bool,
}

impl packwise_server::DeviceChooser for ForServer {
    fn choose(&self, file: &Gguf, options: &mut Options) -> Result<Option<String>, Error> {
        if self.has_disk_cache && options.device == Device::Auto {
            return Ok(Some("--disk-cache does not work with a GPU".to_owned()));
        }
        Ok(choose(file, options, false)?.reason)
    }
}
