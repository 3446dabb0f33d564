//! An open device, and the dispatches recorded for it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use packwise_gguf::{Tensor, TensorType};

use crate::adapter::{self, wait_for};
use crate::kernel::{Kernel, MAX_GRID_X};
use crate::memory::{Binding, create};
use crate::pipeline::compile;
use crate::tuning::Capabilities;
use crate::{Activations, AdapterInfo, Buffer, Error, Result, Settings, Tuning, Variant};

/// Kernels hold byte offsets in 32 bits, and some drivers treat them as signed.
const LARGEST_BUFFER: u64 = (1 << 31) - 256;
/// The most multiply-adds in one submission. Watchdogs allow about two seconds, in which this takes 9 G a second.
const SUBMISSION_COST: usize = 1 << 34;
/// An idle device is given this much, and then twice as much each time, so that it works while the host records.
const FIRST_SUBMISSION_COST: usize = 1 << 29;

pub struct Gpu {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    pub(crate) largest_buffer: usize,
    pub(crate) memory_limit: usize,
    pub(crate) used: Arc<AtomicUsize>,
    /// The bytes in buffers that larger ones have replaced, which are freed only once the device has caught up.
    pub(crate) retired_bytes: usize,
    /// The number of compute passes submitted, and the device's own count of those that it ran. wgpu does not report
    /// a command buffer that Metal gave up on, so without the two a read could give an earlier step's logits.
    pub(crate) passes: u32,
    pub(crate) pass_counter: wgpu::Buffer,
    pub(crate) failure: Arc<OnceLock<Error>>,
    pub(crate) read_back: Option<wgpu::Buffer>,
    /// Intermediate results between the kernels of one operation.
    pub(crate) scratch: Activations,
    pub(crate) padded_input: Activations,
    pub(crate) padded_output: Activations,
    pub(crate) row_factors: Buffer,
    pub(crate) candidates: Activations,
    pub(crate) codebooks: HashMap<TensorType, Arc<Buffer>>,
    pub(crate) capabilities: Capabilities,
    pub(crate) tuning: Tuning,
    pub(crate) work: Work,
    pub(crate) bind_groups: HashMap<(Kernel, Vec<Binding>), wgpu::BindGroup>,
    pipelines: HashMap<Kernel, (wgpu::ComputePipeline, wgpu::BindGroupLayout)>,
    /// Bound in the place of an absent input, and of an absent output.
    placeholders: [Binding; 2],
    recorded: Vec<Dispatch>,
    recorded_cost: usize,
    submission_cost: usize,
    next_submission_cost: usize,
    parameters: Vec<u32>,
    adapter: AdapterInfo,
    /// The tensors that the device reads in place. They are last, so that the device has finished when they are dropped.
    pub(crate) mapped: Vec<Tensor>,
}

/// What a device has been given to do so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Work {
    pub submissions: usize,
    pub dispatches: usize,
    /// The bytes of matrices that products have read, each as often as its kernel reads it.
    pub weight_bytes: usize,
}

struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    buffers: Vec<Binding>,
    parameters: Range<usize>,
    grid: [usize; 2],
}

impl Gpu {
    pub fn open(settings: &Settings) -> Result<Self> {
        let adapter = adapter::choose(settings)?;
        let (info, limits, capabilities) = (AdapterInfo::of(&adapter), adapter.limits(), Capabilities::of(&adapter));
        let tuning = settings.tuning.unwrap_or_default();
        if let Some(variant) = tuning.variants().find(|&variant| !capabilities.has(variant)) {
            return Err(Error::UnsupportedVariant { adapter: info.name, variant: variant.name() });
        }
        let largest_buffer = limits.max_buffer_size.min(limits.max_storage_buffer_binding_size).min(LARGEST_BUFFER);
        #[allow(unsafe_code)]
        // SAFETY: this accepts that wgpu's cooperative matrices may have bugs. Only a tuning that names them uses them.
        let experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
        let descriptor = wgpu::DeviceDescriptor {
            // No more than is used, since some drivers offer a feature and then refuse it.
            required_features: wgpu::Features::IMMEDIATES | tuning.features(),
            experimental_features,
            required_limits: limits,
            ..Default::default()
        };
        let (device, queue) = wait_for(adapter.request_device(&descriptor))
            .map_err(|cause| Error::Open { adapter: info.name.clone(), cause: cause.to_string() })?;

        let (failure, used) = (Arc::new(OnceLock::new()), Arc::new(AtomicUsize::new(0)));
        keep_first_failure(&device, &failure, &used);
        Ok(Self {
            placeholders: [(); 2].map(|()| create(&device, 256, wgpu::BufferUsages::STORAGE).into()),
            pass_counter: create(&device, 16, wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC),
            device,
            queue,
            largest_buffer: (largest_buffer as usize).min(settings.largest_buffer.unwrap_or(usize::MAX)) / 16 * 16,
            memory_limit: settings.memory.or_else(|| adapter::working_set(&adapter)).unwrap_or(usize::MAX),
            used,
            retired_bytes: 0,
            passes: 0,
            failure,
            read_back: None,
            scratch: Activations::default(),
            padded_input: Activations::default(),
            padded_output: Activations::default(),
            row_factors: Buffer::default(),
            candidates: Activations::default(),
            codebooks: HashMap::new(),
            capabilities,
            tuning,
            work: Work::default(),
            bind_groups: HashMap::new(),
            pipelines: HashMap::new(),
            recorded: Vec::new(),
            recorded_cost: 0,
            submission_cost: settings.submission_cost.unwrap_or(SUBMISSION_COST),
            next_submission_cost: FIRST_SUBMISSION_COST,
            parameters: Vec::new(),
            adapter: info,
            mapped: Vec::new(),
        })
    }

    pub fn adapter(&self) -> &AdapterInfo {
        &self.adapter
    }

    pub fn can_run(&self, variant: Variant) -> bool {
        self.capabilities.has(variant)
    }

    pub fn tuning(&self) -> Tuning {
        self.tuning
    }

    /// Changes the kernels of later operations, and returns true. It returns false if the device would have to be opened
    /// again, for a feature or to load the weights in another way.
    #[must_use]
    pub fn switch_to(&mut self, tuning: Tuning) -> bool {
        let can_switch = self.device.features().contains(tuning.features())
            && tuning.variants().all(|variant| self.can_run(variant))
            && tuning.has(Variant::Mapped) == self.tuning.has(Variant::Mapped);
        if can_switch {
            self.tuning = tuning;
        }
        can_switch
    }

    pub fn work(&self) -> Work {
        self.work
    }

    /// Starts all that has been recorded, as one compute pass, and does not wait for it.
    pub fn submit(&mut self) -> Result<()> {
        if !self.recorded.is_empty() {
            self.submit_with(|_| {});
        }
        self.status()
    }

    /// Waits for all that has been recorded.
    pub fn finish(&mut self) -> Result<()> {
        self.submit_with(|_| {});
        self.wait()
    }

    pub(crate) fn wait(&mut self) -> Result<()> {
        if let Err(error) = self.device.poll(wgpu::PollType::wait_indefinitely()) {
            self.fail(Error::Lost(error.to_string()));
        }
        self.retired_bytes = 0;
        self.next_submission_cost = FIRST_SUBMISSION_COST;
        self.status()
    }

    pub(crate) fn status(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn fail(&self, error: Error) {
        self.failure.get_or_init(|| error);
    }

    pub(crate) fn has_recorded_use_of(&self, buffer: &wgpu::Buffer) -> bool {
        self.recorded.iter().any(|dispatch| dispatch.buffers.iter().any(|binding| binding.raw == *buffer))
    }

    /// Submits the recorded dispatches, followed by whatever `then` encodes.
    pub(crate) fn submit_with(&mut self, then: impl FnOnce(&mut wgpu::CommandEncoder)) {
        if !self.recorded.is_empty() {
            self.record(Kernel::CountPasses, vec![self.pass_counter.clone().into()], 0, &[self.passes], [1, 1]);
            self.passes = self.passes.wrapping_add(1);
            self.work.submissions += 1;
        }
        if self.failure.get().is_none() {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            if !self.recorded.is_empty() {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                for Dispatch { pipeline, bind_group, parameters, grid: [long, short], .. } in &self.recorded {
                    pass.set_pipeline(pipeline);
                    pass.set_bind_group(0, bind_group, &[]);
                    pass.set_immediates(0, bytemuck::cast_slice(&self.parameters[parameters.clone()]));
                    pass.dispatch_workgroups(
                        *long.min(&MAX_GRID_X) as u32,
                        *short as u32,
                        long.div_ceil(MAX_GRID_X) as u32,
                    );
                }
            }
            then(&mut encoder);
            self.queue.submit([encoder.finish()]);
        }
        self.recorded.clear();
        self.recorded_cost = 0;
        self.parameters.clear();
    }

    /// Records a kernel. Its bindings are numbered through `inputs` and then `outputs`.
    pub(crate) fn dispatch(
        &mut self,
        kernel: Kernel,
        inputs: &[&Buffer],
        outputs: &[&Buffer],
        parameters: &[u32],
        grid: [usize; 2],
    ) {
        let [no_input, no_output] = &self.placeholders;
        let read = inputs.iter().map(|buffer| buffer.binding().unwrap_or(no_input));
        let written = outputs.iter().map(|buffer| buffer.binding().unwrap_or(no_output));
        self.record(kernel, read.chain(written).cloned().collect(), inputs.len(), parameters, grid);
    }

    /// For a kernel that may run long, at a `cost` in multiply-adds. Its grid is cut along x into as many dispatches as
    /// keep each submission short, and each has its first workgroup's index as one more parameter.
    pub(crate) fn dispatch_sliced(
        &mut self,
        kernel: Kernel,
        inputs: &[&Buffer],
        outputs: &[&Buffer],
        parameters: &[u32],
        [groups, grid_rows]: [usize; 2],
        cost: usize,
    ) {
        let group_cost = cost.div_ceil(groups.max(1)).max(1);
        let slice = (self.submission_cost / group_cost).clamp(1, MAX_GRID_X);
        for first in (0..groups).step_by(slice) {
            let count = slice.min(groups - first);
            self.charge(count * group_cost);
            self.dispatch(kernel, inputs, outputs, &[parameters, &[first as u32]].concat(), [count, grid_rows]);
        }
    }

    /// Announces a dispatch of this many multiply-adds. What has been recorded is submitted first, if the two together
    /// would be too much.
    pub(crate) fn charge(&mut self, cost: usize) {
        let limit = self.next_submission_cost.min(self.submission_cost);
        if self.recorded_cost > 0 && self.recorded_cost + cost > limit {
            self.submit_with(|_| {});
            self.next_submission_cost = limit.saturating_mul(2);
        }
        self.recorded_cost += cost;
    }

    /// The first `inputs` of the buffers are only read.
    fn record(&mut self, kernel: Kernel, buffers: Vec<Binding>, inputs: usize, words: &[u32], grid: [usize; 2]) {
        if self.failure.get().is_some() || grid.contains(&0) {
            return;
        }
        // A struct with vectors is padded to a whole number of them.
        let padded_words = words.len().next_multiple_of(4);
        let Self { device, pipelines, bind_groups, .. } = self;
        let (pipeline, layout) = pipelines
            .entry(kernel)
            .or_insert_with(|| compile(device, kernel, inputs, buffers.len() - inputs, 4 * padded_words));
        let key = (kernel, buffers);
        let bind_group = bind_groups.get(&key).cloned().unwrap_or_else(|| {
            let entry = |(binding, buffer)| wgpu::BindGroupEntry { binding, resource: Binding::resource(buffer) };
            let entries: Vec<_> = (0..).zip(&key.1).map(entry).collect();
            let group = device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries });
            bind_groups.insert(key.clone(), group.clone());
            group
        });
        let parameters = self.parameters.len()..self.parameters.len() + padded_words;
        self.parameters.extend(words);
        self.parameters.resize(parameters.end, 0);
        self.work.dispatches += 1;
        self.recorded.push(Dispatch { pipeline: pipeline.clone(), bind_group, buffers: key.1, parameters, grid });
    }
}

/// Stores the first error, where wgpu by default would panic.
fn keep_first_failure(device: &wgpu::Device, failure: &Arc<OnceLock<Error>>, used: &Arc<AtomicUsize>) {
    let used = used.clone();
    let out_of_memory = move || Error::OutOfMemory { used: used.load(Ordering::Relaxed) };
    let (on_loss, on_error, out_of_memory_on_loss) = (failure.clone(), failure.clone(), out_of_memory.clone());
    device.set_device_lost_callback(move |reason, message| {
        on_loss.get_or_init(|| match message.as_str() {
            "" => Error::Lost(format!("{reason:?}")),
            // wgpu gives the device up if there is no room for a buffer of its own.
            message if message == wgpu::hal::DeviceError::OutOfMemory.to_string() => out_of_memory_on_loss(),
            _ => Error::Lost(message),
        });
    });
    device.on_uncaptured_error(Arc::new(move |error| {
        on_error.get_or_init(|| match error {
            wgpu::Error::OutOfMemory { .. } => out_of_memory(),
            error => Error::Driver(error.to_string()),
        });
    }));
}
