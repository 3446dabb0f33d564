//! Lets a GPU that shares the host's memory read weights from the mapped file, with no copy.
//!
//! Only Metal on Apple silicon does this. wgpu does not import host memory, but it takes a buffer that Metal has made.

pub(crate) use self::platform::{is_possible, wrap};

#[cfg(all(target_vendor = "apple", target_arch = "aarch64"))]
#[allow(unsafe_code)]
mod platform {
    use std::ptr::NonNull;

    use objc2_metal::{MTLDevice, MTLResourceOptions};
    use packwise_gguf::Tensor;
    use wgpu::hal::api::Metal;

    const PAGE_BYTES: usize = 16 << 10;

    pub(crate) fn is_possible(adapter: &wgpu::Adapter) -> bool {
        // SAFETY: the adapter is only asked a question, and is neither changed nor destroyed.
        unsafe { adapter.as_hal::<Metal>() }.is_some_and(|metal| metal.raw_device().hasUnifiedMemory())
    }

    /// A buffer of the pages that hold the tensor, and the tensor's offset in it. The caller keeps the tensor for as
    /// long as the device may read the buffer.
    pub(crate) fn wrap(device: &wgpu::Device, tensor: &Tensor) -> Option<(wgpu::Buffer, u64)> {
        let (data, limits) = (tensor.data(), device.limits());
        let offset = data.as_ptr().addr() % PAGE_BYTES;
        let length = (offset + data.len()).next_multiple_of(PAGE_BYTES);
        let is_mapped = tensor.path().is_file() && offset == tensor.offset() % PAGE_BYTES;
        let is_aligned = offset.is_multiple_of(limits.min_storage_buffer_offset_alignment as usize);
        if !is_mapped || !is_aligned || length as u64 > limits.max_storage_buffer_binding_size {
            return None;
        }
        let start = NonNull::new(data.as_ptr().wrapping_sub(offset).cast_mut())?.cast();
        let descriptor = wgpu::BufferDescriptor {
            label: None,
            size: length as u64,
            usage: wgpu::BufferUsages::STORAGE,
            mapped_at_creation: false,
        };
        // SAFETY: a mapping consists of whole pages, so all of these are in the file's. Kernels bind weights only for
        // reading, and the caller keeps the mapping. The buffer is this device's own, and has the size described.
        let buffer = unsafe {
            let options = MTLResourceOptions::StorageModeShared;
            let raw = device
                .as_hal::<Metal>()?
                .raw_device()
                .newBufferWithBytesNoCopy_length_options_deallocator(start, length, options, None)?;
            device.create_buffer_from_hal::<Metal>(wgpu::hal::metal::Device::buffer_from_raw(raw), &descriptor)
        };
        Some((buffer, offset as u64))
    }
}

#[cfg(not(all(target_vendor = "apple", target_arch = "aarch64")))]
mod platform {
    pub(crate) fn is_possible(_: &wgpu::Adapter) -> bool {
        false
    }

    pub(crate) fn wrap(_: &wgpu::Device, _: &packwise_gguf::Tensor) -> Option<(wgpu::Buffer, u64)> {
        None
    }
}
