//! Loading a model again after its GPU has failed.

use super::Model;
use crate::backend;
use crate::cache::Cache;
use crate::{Device, Error, Result};

impl Model {
    /// If `error` is a failure of the GPU, loads the model again: after the first loss of the device on a new one, and
    /// otherwise on the CPU. Its sequences then belong to no model. Any other error is returned.
    ///
    /// A GPU that was asked for by name is not given up for want of memory, since the user can remedy that.
    pub(crate) fn recover_from(&mut self, error: Error) -> Result<()> {
        let Some(failure) = Failure::of(&error) else { return Err(error) };
        if failure == Failure::OutOfMemory && self.options.device == Device::Gpu {
            return Err(error);
        }
        let device = self.options.device;
        let is_tried_again = failure == Failure::Lost && !std::mem::replace(&mut self.has_lost_device, true);
        if !is_tried_again || self.reload(device).is_err() {
            self.reload(Device::Cpu)?;
        }
        tracing::warn!("the model has been loaded again on {}, and goes on, after this: {error}", self.device());
        Ok(())
    }

    /// Its sequences then belong to no model.
    pub(crate) fn reload(&mut self, device: Device) -> Result<()> {
        self.cache = Cache::new(self.cache.layout.clone());
        // The old device's memory is freed before a new one needs it.
        self.open_backend(Device::Cpu)?;
        if device == Device::Cpu { Ok(()) } else { self.open_backend(device) }
    }

    fn open_backend(&mut self, device: Device) -> Result<()> {
        self.options.device = device;
        self.backend = backend::open(&self.program(), &self.options)?;
        Ok(())
    }
}

#[derive(PartialEq)]
#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
enum Failure {
    Lost,
    OutOfMemory,
    Driver,
}

impl Failure {
    #[cfg(feature = "gpu")]
    fn of(error: &Error) -> Option<Self> {
        use packwise_gpu::Error::{BufferSize, Driver, Lost, OutOfMemory};
        match error {
            Error::Gpu(Lost(_)) => Some(Self::Lost),
            Error::Gpu(OutOfMemory { .. } | BufferSize { .. }) => Some(Self::OutOfMemory),
            Error::Gpu(Driver(_)) => Some(Self::Driver),
            _ => None,
        }
    }

    #[cfg(not(feature = "gpu"))]
    fn of(_: &Error) -> Option<Self> {
        None
    }
}
