//! How a model is to be run.

use packwise_arch::Adapter;
use packwise_gguf::TensorType;

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// By default, the physical cores that the process may use.
    pub threads: Option<usize>,
    /// Compute with the precision of float32 throughout, instead of quantizing activations to eight bits.
    pub exact: bool,
    /// By default float16, or float32 when `exact`.
    pub kv_type: Option<KvType>,
    /// The most tokens in one sequence. By default, the model's own. It reserves no memory.
    pub context: Option<usize>,
    pub device: Device,
    /// A LoRA adapter to apply, as `packwise_convert::read_adapter` gives it for this model's file.
    pub adapter: Option<Adapter>,
    /// The kernels that a [trial](crate::trial) has chosen for this machine's GPU. With these, [`Device::Auto`] uses it.
    #[cfg(feature = "gpu")]
    #[doc(hidden)]
    pub gpu_tuning: Option<packwise_gpu::Tuning>,
}

/// Where a model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The CPU. The `packwise` command also tries the GPU, which takes a process of its own.
    #[default]
    Auto,
    Cpu,
    /// The best adapter, even if it is a software one. Layers that do not fit in its memory stay on the CPU.
    Gpu,
}

/// The type of the KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KvType {
    F32,
    F16,
    Q8_0,
    Q4_0,
}

impl Options {
    pub(crate) fn may_use_gpu(&self) -> bool {
        #[cfg(feature = "gpu")]
        if self.device == Device::Auto {
            return self.gpu_tuning.is_some() && !self.exact;
        }
        self.device == Device::Gpu
    }

    pub(crate) fn cache_type(&self) -> TensorType {
        match self.kv_type.unwrap_or(if self.exact { KvType::F32 } else { KvType::F16 }) {
            KvType::F32 => TensorType::F32,
            KvType::F16 => TensorType::F16,
            KvType::Q8_0 => TensorType::Q8_0,
            KvType::Q4_0 => TensorType::Q4_0,
        }
    }
}
