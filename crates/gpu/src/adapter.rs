//! Choosing a GPU.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use wgpu::DeviceType;

use crate::{Error, Result, Tuning};

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// Part of the name of the adapter to use.
    pub adapter: Option<String>,
    /// The most bytes to allocate.
    pub memory: Option<usize>,
    /// Lowers the adapter's limit on one buffer.
    pub largest_buffer: Option<usize>,
    /// Replaces the usual limit on the multiply-adds in one submission.
    pub submission_cost: Option<usize>,
    /// By default, the basic kernels.
    pub tuning: Option<Tuning>,
}

/// What tells one adapter and driver from another.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdapterInfo {
    /// The adapter and the interface through which it is driven.
    pub name: String,
    /// The driver's name and version, and the adapter's PCI ids.
    pub driver: String,
    /// Whether the adapter is an emulation on the CPU.
    pub is_software: bool,
}

impl AdapterInfo {
    /// Of the adapter that [`Gpu::open`](crate::Gpu::open) would take. This loads the drivers.
    pub fn find(settings: &Settings) -> Result<Self> {
        choose(settings).map(|adapter| Self::of(&adapter))
    }

    pub(crate) fn of(adapter: &wgpu::Adapter) -> Self {
        let info = adapter.get_info();
        let is_software = info.device_type == DeviceType::Cpu;
        let software = if is_software { ", a software adapter" } else { "" };
        let driver = format!("{} {} [{:04x}:{:04x}]", info.driver, info.driver_info, info.vendor, info.device);
        Self {
            name: format!("{} through {:?}{software}", info.name, info.backend),
            driver: (system_version() + &driver).trim().to_owned(),
            is_software,
        }
    }
}

impl Settings {
    /// Reads `PACKWISE_GPU`, `PACKWISE_GPU_MEMORY` and `PACKWISE_GPU_TUNING`.
    pub fn from_env() -> Result<Self> {
        let variable = |name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()).filter(|v| !v.is_empty());
        let memory = variable("PACKWISE_GPU_MEMORY").map(|text| match packwise_size::parse_size(&text) {
            Ok(bytes) => Ok(usize::try_from(bytes).unwrap_or(usize::MAX)),
            Err(_) => Err(Error::MemorySetting(text)),
        });
        let tuning = variable("PACKWISE_GPU_TUNING").map(|text| text.parse()).transpose()?;
        Ok(Self { adapter: variable("PACKWISE_GPU"), memory: memory.transpose()?, tuning, ..Self::default() })
    }
}

/// The adapter that the settings name, or else the best. This is where the driver is first loaded.
pub(crate) fn choose(settings: &Settings) -> Result<wgpu::Adapter> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.flags = wgpu::InstanceFlags::empty();
    // Otherwise some drivers accept any allocation, and then page it in and out for every token.
    descriptor.memory_budget_thresholds.for_resource_creation = Some(95);
    let descriptor = descriptor.with_env();
    let backends = descriptor.backends;
    let mut adapters = wait_for(wgpu::Instance::new(descriptor).enumerate_adapters(backends));
    adapters.sort_by_key(|adapter| rank(adapter.get_info().device_type));
    match &settings.adapter {
        Some(wanted) if !adapters.is_empty() => {
            let names: Vec<String> = adapters.iter().map(|adapter| AdapterInfo::of(adapter).name).collect();
            let index = names.iter().position(|name| name.to_lowercase().contains(&wanted.to_lowercase()));
            let unknown = || Error::AdapterName { wanted: wanted.clone(), found: names.join("; ") };
            Ok(adapters.swap_remove(index.ok_or_else(unknown)?))
        }
        _ => adapters.into_iter().next().ok_or(Error::NoAdapter),
    }
}

/// Metal is part of the system, and reports no version of its own.
#[cfg(target_vendor = "apple")]
fn system_version() -> String {
    objc2_foundation::NSProcessInfo::processInfo().operatingSystemVersionString().to_string()
}

#[cfg(not(target_vendor = "apple"))]
fn system_version() -> String {
    String::new()
}

/// The bytes that Metal can keep resident. It grants more, and then fails the work that uses them.
#[cfg(target_vendor = "apple")]
#[allow(unsafe_code)]
pub(crate) fn working_set(adapter: &wgpu::Adapter) -> Option<usize> {
    use objc2_metal::MTLDevice;
    // SAFETY: the adapter is only asked for a number, and is neither changed nor destroyed.
    let metal = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
    usize::try_from(metal.raw_device().recommendedMaxWorkingSetSize()).ok()
}

/// Vulkan and DX12 refuse an allocation beyond their budget.
#[cfg(not(target_vendor = "apple"))]
pub(crate) fn working_set(_: &wgpu::Adapter) -> Option<usize> {
    None
}

fn rank(kind: DeviceType) -> u8 {
    match kind {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu => 2,
        DeviceType::Other => 3,
        DeviceType::Cpu => 4,
    }
}

/// Outside a browser wgpu's futures are ready at once, so they need no executor.
pub(crate) fn wait_for<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(value) => return value,
            Poll::Pending => std::thread::yield_now(),
        }
    }
}
