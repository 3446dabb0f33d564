//! The devices that run a graph's steps.
//!
//! A back end owns the weights, the memory of the KV cache and recurrent states, and the activation buffers. The rest of
//! the engine knows these by their ids only, so a device can keep them all in its own memory.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod rope;

use std::ops::Range;

use packwise_arch::Description;
use packwise_gguf::Gguf;
use packwise_graph::cpu::ExpertObserver;
use packwise_graph::{BufferId, Graph, Step};
use packwise_kernels::Cpu;

use self::cpu::CpuBackend;
pub(crate) use self::cpu::MappedWeights;
#[cfg(feature = "gpu")]
pub(crate) use self::gpu::check as check_for_gpu;
pub(crate) use self::rope::RopeTable;
use crate::batch::Batch;
use crate::cache::CacheLayout;
use crate::{Device, Options, Result};

/// What a back end is made to run.
pub(crate) struct Program<'a> {
    pub file: &'a Gguf,
    pub description: &'a Description,
    pub graph: &'a Graph,
    pub head: Option<&'a Graph>,
    pub layout: &'a CacheLayout,
    pub context: usize,
}

impl Program<'_> {
    /// The model's steps, and then its head's.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.graph.steps.iter().chain(self.head.iter().flat_map(|head| &head.steps))
    }

    fn buffers(&self) -> usize {
        self.head.unwrap_or(self.graph).buffers
    }
}

pub(crate) fn open(program: &Program, options: &Options) -> Result<Box<dyn Backend>> {
    match options.device {
        #[cfg(feature = "gpu")]
        Device::Gpu => gpu::open(program, options),
        #[cfg(not(feature = "gpu"))]
        Device::Gpu => Err(crate::Error::BuiltWithoutGpu),
        #[cfg(feature = "gpu")]
        Device::Auto if options.may_use_gpu() => gpu::open(program, options).or_else(|error| {
            tracing::warn!("the model runs on the CPU after all: {error}");
            Ok(Box::new(CpuBackend::new(program, options)?))
        }),
        Device::Auto | Device::Cpu => Ok(Box::new(CpuBackend::new(program, options)?)),
    }
}

pub(crate) trait Backend: Send {
    fn threads(&self) -> usize;
    /// The device, in words for the user.
    fn device(&self) -> String;
    /// The threads, scratch memory and tuning, if any step runs on the CPU.
    fn cpu(&mut self) -> Option<&mut Cpu>;
    #[cfg(feature = "gpu")]
    fn gpu(&mut self) -> Option<&mut packwise_gpu::Gpu> {
        None
    }
    /// Whether steps are only queued, so that the host is free until it reads their result.
    fn is_async(&self) -> bool;

    /// Makes a page ready for writing, as a copy of another or with any contents.
    fn prepare_page(&mut self, group: usize, page: usize, copy_of: Option<usize>);
    /// Makes a sequence's recurrent state ready, as a copy of another or as zeros.
    fn prepare_state(&mut self, state: usize, copy_of: Option<usize>);
    /// The contents of a page of a group, or with no group of a state. `None` unless all of it is in the host's memory.
    fn cache_bytes(&mut self, _group: Option<usize>, _id: usize) -> Option<&mut [u8]> {
        None
    }
    /// Frees the host's memory for a page or a state that is not in use.
    fn release(&mut self, _group: Option<usize>, _id: usize) {}

    /// Starts a batch. The calls up to [`end`](Self::end) are given the same one.
    fn begin(&mut self, batch: &Batch);
    /// Announces a layer, with the buffers whose contents it or later steps need.
    fn begin_layer(&mut self, _layer: usize, _live: &[BufferId]) {}
    /// Runs any step but a host step.
    fn run(&mut self, graph: &Graph, step: &Step, batch: &Batch, observer: Option<ExpertObserver>);
    /// Runs some of the first of these steps together, if it can, and returns how many. They are the rest of the graph.
    /// The values that pass between them may never be in their buffers.
    fn run_fused(&mut self, _graph: &Graph, _steps: &[Step]) -> Option<usize> {
        None
    }
    /// Starts the queued steps, without waiting for them.
    fn submit(&mut self) {}
    /// Ends a batch, and reports a failure of the device. After one, [`read`](Self::read) gives no rows.
    fn end(&mut self) -> Result<()> {
        Ok(())
    }

    fn copy_rows(&mut self, from: BufferId, rows: Range<usize>, to: BufferId);
    /// Drops all but the batch's output rows.
    fn keep_output_rows(&mut self, batch: &Batch, buffer: BufferId);
    /// Lets the next [`read`](Self::read) of a buffer give minus infinity for all but the `count` largest values of each
    /// row. NaN counts as the largest.
    fn keep_largest(&mut self, _buffer: BufferId, _count: usize) {}
    /// Fills a buffer from the host.
    fn write(&mut self, values: &[f32], width: usize, buffer: BufferId);
    /// Waits for a buffer and brings it to the host.
    fn read(&mut self, buffer: BufferId) -> &[f32];
    /// The number of values in each of a buffer's rows.
    fn width(&mut self, buffer: BufferId) -> usize;
}

/// The size of the difference between two devices' results, over the size of the first. If that is not finite, it is the
/// largest float.
pub(crate) fn relative_error(expected: &[f32], found: &[f32]) -> f32 {
    let square = |value: f32| f64::from(value) * f64::from(value);
    let difference: f64 = expected.iter().zip(found).map(|(expected, found)| square(expected - found)).sum();
    let size: f64 = expected.iter().map(|&value| square(value)).sum();
    let error = (difference / size.max(f64::MIN_POSITIVE)).sqrt() as f32;
    if error.is_finite() { error } else { f32::MAX }
}
