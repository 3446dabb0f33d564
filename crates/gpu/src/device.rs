//! An open device, and the dispatches recorded for it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use crate::adapter::{self, wait_for};
use crate::kernel::{Kernel, MAX_GRID_X};
use crate::memory::create;
use crate::{Activations, Buffer, Error, Result, Settings};

/// Kernels hold byte offsets in 32 bits, and some drivers treat them as signed.
const LARGEST_BUFFER: u64 = (1 << 31) - 256;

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
    pub(crate) bind_groups: HashMap<(Kernel, Vec<wgpu::Buffer>), wgpu::BindGroup>,
    pipelines: HashMap<Kernel, (wgpu::ComputePipeline, wgpu::BindGroupLayout)>,
    /// Bound in the place of an absent input.
    placeholder: wgpu::Buffer,
    recorded: Vec<Dispatch>,
    parameters: Vec<u32>,
    name: String,
    software: bool,
}

struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    buffers: Vec<wgpu::Buffer>,
    parameters: Range<usize>,
    grid: [usize; 2],
}

impl Gpu {
    pub fn open(settings: &Settings) -> Result<Self> {
        let adapter = adapter::choose(settings)?;
        let (name, limits) = (adapter::name(&adapter), adapter.limits());
        let largest_buffer = limits.max_buffer_size.min(limits.max_storage_buffer_binding_size).min(LARGEST_BUFFER);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: wgpu::Features::IMMEDIATES,
            required_limits: limits,
            ..Default::default()
        };
        let (device, queue) = wait_for(adapter.request_device(&descriptor))
            .map_err(|cause| Error::Open { adapter: name.clone(), cause: cause.to_string() })?;

        let (failure, used) = (Arc::new(OnceLock::new()), Arc::new(AtomicUsize::new(0)));
        keep_first_failure(&device, &failure, &used);
        Ok(Self {
            placeholder: create(&device, 256, wgpu::BufferUsages::STORAGE),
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
            bind_groups: HashMap::new(),
            pipelines: HashMap::new(),
            recorded: Vec::new(),
            parameters: Vec::new(),
            name,
            software: adapter.get_info().device_type == wgpu::DeviceType::Cpu,
        })
    }

    /// The adapter and the interface through which it is driven.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the adapter is an emulation on the CPU.
    pub fn is_software(&self) -> bool {
        self.software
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
        self.status()
    }

    pub(crate) fn status(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn fail(&self, error: Error) {
        self.failure.get_or_init(|| error);
    }

    pub(crate) fn has_recorded_use_of(&self, buffer: &wgpu::Buffer) -> bool {
        self.recorded.iter().any(|dispatch| dispatch.buffers.contains(buffer))
    }

    /// Submits the recorded dispatches, followed by whatever `then` encodes.
    pub(crate) fn submit_with(&mut self, then: impl FnOnce(&mut wgpu::CommandEncoder)) {
        if !self.recorded.is_empty() {
            self.record(Kernel::CountPasses, vec![self.pass_counter.clone()], 0, &[self.passes], [1, 1]);
            self.passes = self.passes.wrapping_add(1);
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
        let buffers = inputs.iter().chain(outputs).map(|buffer| buffer.raw().unwrap_or(&self.placeholder).clone());
        self.record(kernel, buffers.collect(), inputs.len(), parameters, grid);
    }

    /// The first `inputs` of the buffers are only read.
    fn record(&mut self, kernel: Kernel, buffers: Vec<wgpu::Buffer>, inputs: usize, words: &[u32], grid: [usize; 2]) {
        if self.failure.get().is_some() || grid.contains(&0) {
            return;
        }
        let Self { device, pipelines, bind_groups, .. } = self;
        let (pipeline, layout) = pipelines
            .entry(kernel)
            .or_insert_with(|| compile(device, kernel, inputs, buffers.len() - inputs, size_of_val(words)));
        let key = (kernel, buffers);
        let bind_group = bind_groups.get(&key).cloned().unwrap_or_else(|| {
            let entry =
                |(binding, buffer)| wgpu::BindGroupEntry { binding, resource: wgpu::Buffer::as_entire_binding(buffer) };
            let entries: Vec<_> = (0..).zip(&key.1).map(entry).collect();
            let group = device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries });
            bind_groups.insert(key.clone(), group.clone());
            group
        });
        let parameters = self.parameters.len()..self.parameters.len() + words.len();
        self.parameters.extend(words);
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

fn compile(
    device: &wgpu::Device,
    kernel: Kernel,
    inputs: usize,
    outputs: usize,
    parameter_bytes: usize,
) -> (wgpu::ComputePipeline, wgpu::BindGroupLayout) {
    let name = format!("{kernel:?}");
    let label = Some(name.as_str());
    let entry = |binding: usize| wgpu::BindGroupLayoutEntry {
        binding: binding as u32,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty: wgpu::BufferBindingType::Storage { read_only: binding < inputs },
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    };
    let entries: Vec<_> = (0..inputs + outputs).map(entry).collect();
    let bindings = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
    let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label,
        bind_group_layouts: &[Some(&bindings)],
        immediate_size: parameter_bytes as u32,
    });
    let source = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(kernel.source().into()) };
    // The counter that wgpu would add to each loop keeps drivers from unrolling it.
    let checks = wgpu::ShaderRuntimeChecks { force_loop_bounding: false, ..wgpu::ShaderRuntimeChecks::checked() };
    #[allow(unsafe_code)]
    // SAFETY: this asks only that every loop ends. Each of ours counts up to a bound, by a step that is not zero.
    let module = unsafe { device.create_shader_module_trusted(source, checks) };
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&layout),
        module: &module,
        entry_point: None,
        // Every kernel writes its shared memory before reading it.
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    });
    (pipeline, bindings)
}
