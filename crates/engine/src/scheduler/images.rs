//! Encodes the images that running jobs wait for. Each step gives that a share of time, so other jobs go on decoding.

use std::time::{Duration, Instant};

use super::running::Running;
use super::{Client, Scheduler};
use crate::Result;
use crate::vision::ImageEncoder;

/// How long a projector computes in one step.
const ENCODER_STEP: Duration = Duration::from_millis(50);

impl<C: Client> Scheduler<C> {
    /// Goes on with the image that is under way, or starts that of the oldest job. A job whose image fails ends with the
    /// error.
    pub(super) fn step_images(&mut self) -> Result<()> {
        if !self.running.iter().any(|running| running.awaited_image().is_some()) {
            self.image_encoder.iter_mut().for_each(ImageEncoder::cancel);
            return Ok(());
        }
        let encoder = match &mut self.image_encoder {
            Some(encoder) => encoder,
            None => self.image_encoder.insert(ImageEncoder::new(&self.model)?),
        };
        for running in &mut self.running {
            if let Some(embeddings) = running.awaited_image().and_then(|image| encoder.cached(image)) {
                running.job.images.set_next(running.sequence.len(), embeddings);
            }
        }

        let is_served = |running: &Running<C>| running.awaited_image().is_some_and(|image| encoder.is_encoding(image));
        let oldest = || self.running.iter().position(|running| running.awaited_image().is_some());
        let Some(place) = self.running.iter().position(is_served).or_else(oldest) else { return Ok(()) };
        let running = &mut self.running[place];
        match encoder.advance(running.awaited_image().expect("the job waits"), Instant::now() + ENCODER_STEP) {
            Ok(None) => {}
            Ok(Some(embeddings)) => running.job.images.set_next(running.sequence.len(), embeddings),
            Err(error) => self.finished.push((self.running.remove(place).job, Err(error))),
        }
        Ok(())
    }
}
