//! Compiling a kernel.

use crate::kernel::Kernel;

/// The kernel binds `inputs` buffers that it only reads, and then `outputs` others.
pub(crate) fn compile(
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
