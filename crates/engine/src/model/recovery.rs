//! Loading a model again after its GPU has failed.

use super::Model;
use crate::cache::Cache;
use crate::{Device, Result, backend};

impl Model {
    /// Loads the model on a device that is opened anew or, failing that, on the CPU. Its sequences then belong to no
    /// model.
    pub(crate) fn reload_or_fall_back(&mut self, device: Device) -> Result<()> {
        self.reload(device).or_else(|error| {
            tracing::warn!("the GPU cannot be used again: {error}");
            self.reload(Device::Cpu)
        })
    }

    pub(crate) fn reload(&mut self, device: Device) -> Result<()> {
        self.cache = Cache::new(self.cache.layout.clone());
        // The old device's memory is freed before a new one needs it.
        self.open_backend(Device::Cpu)?;
        if device == Device::Cpu { Ok(()) } else { self.open_backend(device) }
    }

    fn open_backend(&mut self, device: Device) -> Result<()> {
        self.options.device = device;
        self.backend = backend::open(&self.program(), &self.options)?;
        if !self.backend.is_async() {
            self.options.device = Device::Cpu;
        }
        Ok(())
    }
}
