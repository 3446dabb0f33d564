//! Goes on with all jobs after a GPU has failed.

use super::{Client, Scheduler};
use crate::vision::ImageEncoder;
use crate::{Device, Error, PAGE_TOKENS, Result};

/// After a GPU has run out of memory, the KV cache may take this share of what it had.
const MEMORY_SHARE: f64 = 0.7;

/// What a scheduler has learned from its GPU's failures.
pub(super) struct GpuHistory {
    has_been_lost: bool,
    /// The most cache memory that the GPU is given.
    pub memory: usize,
}

impl Default for GpuHistory {
    fn default() -> Self {
        Self { has_been_lost: false, memory: usize::MAX }
    }
}

#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
enum GpuFailure {
    Lost,
    OutOfMemory,
    Driver,
}

impl GpuFailure {
    fn of(error: &Error) -> Option<Self> {
        #[cfg(feature = "gpu")]
        use packwise_gpu::Error::{BufferSize, Driver, Lost, OutOfMemory};
        match error {
            #[cfg(feature = "gpu")]
            Error::Gpu(Lost(_)) => Some(Self::Lost),
            #[cfg(feature = "gpu")]
            Error::Gpu(OutOfMemory { .. } | BufferSize { .. }) => Some(Self::OutOfMemory),
            #[cfg(feature = "gpu")]
            Error::Gpu(Driver(_)) => Some(Self::Driver),
            _ => None,
        }
    }
}

impl<C: Client> Scheduler<C> {
    /// If `error` is a failure of the GPU, loads the model again and preempts every job, since the KV cache is gone. Any
    /// other error is returned.
    pub(super) fn recover_from(&mut self, error: Error) -> Result<()> {
        let Some(failure) = GpuFailure::of(&error) else { return Err(error) };
        let cause = match failure {
            GpuFailure::Lost => "the GPU was lost".to_owned(),
            GpuFailure::OutOfMemory => "the GPU ran out of memory".to_owned(),
            GpuFailure::Driver => error.to_string(),
        };
        let device = self.device_after(failure).ok_or(error)?;
        self.image_encoder.iter_mut().for_each(ImageEncoder::leave_gpu);
        self.model.reload_or_fall_back(device)?;
        if !self.model.is_async() {
            self.gpu_history.memory = usize::MAX;
        }
        self.set_memory_limit(self.memory_allowed);
        tracing::warn!("the model has been loaded again on {}, because {cause}", self.model.device());

        if let Some(speculator) = &mut self.speculator {
            speculator.follow(&self.model)?;
        }
        while let Some(mut running) = self.running.pop().or_else(|| self.paused.pop()) {
            if running.job.tokens.len() > self.context {
                running.check_stop();
                self.finished.push((running.job, Ok(())));
            } else {
                self.preempt(running);
            }
        }
        while self.prefix_cache.evict() {}
        self.embeddings.restart(&self.model);
        Ok(())
    }

    /// The GPU is tried again after its first loss, and with a smaller KV cache while that holds each job by itself. A
    /// GPU that was asked for is not given up for want of memory, since the user can remedy that.
    fn device_after(&mut self, failure: GpuFailure) -> Option<Device> {
        let device = self.model.options.device;
        match failure {
            GpuFailure::Lost if !std::mem::replace(&mut self.gpu_history.has_been_lost, true) => Some(device),
            GpuFailure::Lost | GpuFailure::Driver => Some(Device::Cpu),
            GpuFailure::OutOfMemory => {
                let memory = (MEMORY_SHARE * self.model.usage().bytes.min(self.gpu_history.memory) as f64) as usize;
                let longest = self.running.iter().map(|running| running.job.tokens.len()).max().unwrap_or(0);
                let needed = self.model.sequence().bytes_to_extend(longest + PAGE_TOKENS);
                if needed.max(self.embeddings.reserved_bytes()) < memory {
                    self.gpu_history.memory = memory;
                    return Some(device);
                }
                (device != Device::Gpu).then_some(Device::Cpu)
            }
        }
    }
}
