//! The flags shared by every command that runs a model.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Context;
use packwise_arch::Adapter;
use packwise_engine::{Device, KvType, Model, Options};
use packwise_gguf::Gguf;

use crate::device::{self, Choice};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Running the model")]
pub(crate) struct RuntimeArgs {
    /// Threads to compute with [default: the physical cores that this process may use, without slow efficiency cores]
    #[arg(short = 't', long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,

    /// Compute with the precision of float32, instead of rounding activations to 8 bits (slower prefill)
    #[arg(long)]
    pub exact: bool,

    /// The type of the KV cache [default: f16, or f32 with --exact]
    #[arg(long, value_name = "TYPE", ignore_case = true)]
    kv_type: Option<KvTypeArg>,

    /// Where to compute [default: auto]
    #[arg(long, ignore_case = true, env = "PACKWISE_DEVICE")]
    device: Option<DeviceArg>,

    /// Apply a LoRA adapter: an adapter GGUF, or a folder that peft saved
    #[arg(long, value_name = "ADAPTER")]
    pub lora: Option<PathBuf>,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum DeviceArg {
    /// Gives the same logits, to the bit, on every machine
    Cpu,
    /// Through Metal, Vulkan or DX12. Never yet run on real hardware
    Gpu,
    /// The GPU if a short trial finds it right and faster, and otherwise the CPU
    // An empty PACKWISE_DEVICE is as good as none.
    #[value(alias = "")]
    Auto,
}

#[derive(clap::ValueEnum, Clone, Copy)]
#[value(rename_all = "lower")]
enum KvTypeArg {
    F32,
    F16,
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_0")]
    Q4_0,
}

impl RuntimeArgs {
    /// The engine's options, without the LoRA adapter, which depends on the model.
    ///
    /// `context` is the most tokens in one sequence; by default, the model's own.
    pub(crate) fn options(&self, context: Option<usize>) -> Options {
        let mut options = Options::default();
        options.threads = self.threads.map(NonZeroUsize::get);
        options.exact = self.exact;
        options.context = context;
        options.device = match self.device {
            Some(DeviceArg::Cpu) => Device::Cpu,
            Some(DeviceArg::Gpu) => Device::Gpu,
            Some(DeviceArg::Auto) | None => Device::Auto,
        };
        options.kv_type = self.kv_type.map(|kind| match kind {
            KvTypeArg::F32 => KvType::F32,
            KvTypeArg::F16 => KvType::F16,
            KvTypeArg::Q8_0 => KvType::Q8_0,
            KvTypeArg::Q4_0 => KvType::Q4_0,
        });
        options
    }

    /// The options for the model in `file`, with the LoRA adapter if there is one.
    pub(crate) fn options_for(&self, file: &Gguf, context: Option<usize>) -> anyhow::Result<Options> {
        let mut options = self.options(context);
        if let Some(path) = &self.lora {
            let failure = || format!("cannot apply {} to {}", path.display(), file.path().display());
            options.adapter = Some(packwise_convert::read_adapter(path, file).with_context(failure)?);
        }
        Ok(options)
    }

    pub(crate) fn load(&self, file: &Gguf, context: Option<usize>) -> anyhow::Result<Model> {
        self.load_or_adapt(file, context, None)
    }

    /// For work that reads every layer's activations. That is on the CPU, unless the GPU is asked for.
    pub(crate) fn load_without_trial(&self, file: &Gguf, context: Option<usize>) -> anyhow::Result<Model> {
        self.load_as_chosen(file, &self.options_for(file, context)?, &Choice::default())
    }

    /// Like [`load`](Self::load), with an adapter for when `--lora` gives none.
    pub(crate) fn load_or_adapt(
        &self,
        file: &Gguf,
        context: Option<usize>,
        adapter: Option<Adapter>,
    ) -> anyhow::Result<Model> {
        let mut options = self.options_for(file, context)?;
        options.adapter = options.adapter.or(adapter);
        let choice = device::choose(file, &mut options, false)?;
        self.load_as_chosen(file, &options, &choice)
    }

    /// Loads the model, and says where it runs unless that is the CPU for want of any GPU.
    pub(crate) fn load_as_chosen(&self, file: &Gguf, options: &Options, choice: &Choice) -> anyhow::Result<Model> {
        let mut model = Model::load(file, options).with_context(|| format!("cannot run {}", file.path().display()))?;
        // If the GPU that was chosen could not be loaded, the engine has said so.
        let is_as_chosen = options.gpu_tuning.is_none() || model.gpu().is_some();
        match (&choice.reason, self.device) {
            (Some(reason), asked) if is_as_chosen && (choice.is_notable || asked.is_some()) => {
                tracing::info!("running on {}: {reason}", model.device());
            }
            (_, Some(DeviceArg::Gpu)) => tracing::info!("running on {}", model.device()),
            _ => {}
        }
        let (requested, trained) = (model.context(), model.description().blueprint().context);
        if requested > trained {
            tracing::warn!(
                "this model was made for a context of {trained} tokens, and may write nonsense before {requested}"
            );
        }
        Ok(model)
    }
}
