//! Device memory: allocating it, and moving bytes in and out.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use packwise_gguf::Tensor;
use wgpu::BufferUsages;

use crate::adapter::wait_for;
use crate::kernel::{Kernel, lanes, parameters};
use crate::{Activations, Error, Gpu, Result, Variant, mapping};

/// Unaligned loads read a word past the bytes they want.
pub(crate) const PADDING_BYTES: usize = 16;
/// Uploads go through a copy on the host, of which at most this much exists at once.
const UPLOAD_BYTES: usize = 32 << 20;
/// Once replaced buffers hold this much, the host waits for them to be freed, so that a long KV cache is not held
/// twice.
const MAX_RETIRED_BYTES: usize = 64 << 20;

/// Bandwidth is measured on buffers that no cache can hold, with enough copies to hide the wait for the last.
const COPY_BYTES: usize = 256 << 20;
const COPIES: usize = 16;

/// Bytes on the device. The default is no buffer at all.
#[derive(Default)]
pub struct Buffer(Option<Allocation>);

struct Allocation {
    binding: Binding,
    used: Arc<AtomicUsize>,
    /// The tensor whose own memory this is, if it is no copy.
    mapped: Option<Tensor>,
}

/// A buffer from an offset on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Binding {
    pub raw: wgpu::Buffer,
    offset: u64,
}

impl Binding {
    pub fn resource(&self) -> wgpu::BindingResource<'_> {
        wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer: &self.raw, offset: self.offset, size: None })
    }
}

impl From<wgpu::Buffer> for Binding {
    fn from(raw: wgpu::Buffer) -> Self {
        Self { raw, offset: 0 }
    }
}

/// Numbered slots of one size, such as one layer's pages. The buffer grows with the highest number in use.
pub struct Slots {
    pub(crate) buffer: Buffer,
    pub(crate) words: usize,
}

impl Buffer {
    pub(crate) fn binding(&self) -> Option<&Binding> {
        self.0.as_ref().map(|allocation| &allocation.binding)
    }

    pub(crate) fn is_mapped(&self) -> bool {
        self.0.as_ref().is_some_and(|allocation| allocation.mapped.is_some())
    }

    fn raw(&self) -> Option<&wgpu::Buffer> {
        self.binding().map(|binding| &binding.raw)
    }

    fn holds(&self, bytes: usize) -> bool {
        self.size() >= bytes + PADDING_BYTES
    }

    fn size(&self) -> usize {
        self.raw().map_or(0, |raw| raw.size() as usize)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.used.fetch_sub(self.binding.raw.size() as usize, Ordering::Relaxed);
    }
}

impl Slots {
    /// Slots of this many four-byte values. No memory is taken yet.
    pub fn new(words: usize) -> Self {
        Self { buffer: Buffer::default(), words }
    }
}

/// Stands for a buffer that a kernel is told not to use.
pub(crate) fn or_placeholder(buffer: Option<&Buffer>) -> &Buffer {
    static NONE: Buffer = Buffer(None);
    buffer.unwrap_or(&NONE)
}

pub(crate) fn create(device: &wgpu::Device, size: usize, usage: BufferUsages) -> wgpu::Buffer {
    device.create_buffer(&wgpu::BufferDescriptor { label: None, size: size as u64, usage, mapped_at_creation: false })
}

impl Gpu {
    /// The bytes in all live buffers.
    pub fn memory_used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    /// Holds back up to `bytes`, but no more than a quarter of a set limit, until the result is dropped.
    pub fn set_aside(&mut self, bytes: usize) -> Result<Buffer> {
        self.allocate(bytes.min(self.memory_limit / 4).min(self.largest_buffer - PADDING_BYTES))
    }

    /// A buffer with these contents.
    pub fn upload(&mut self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = self.allocate(bytes.len())?;
        self.fill(&buffer, bytes).map(|()| buffer)
    }

    /// Gives a buffer its first contents. They go through a staging buffer, and if that cannot be allocated the device
    /// is lost. So to learn how much fits, [`allocate`](Self::allocate) everything before filling anything.
    pub fn fill(&mut self, buffer: &Buffer, bytes: &[u8]) -> Result<()> {
        let raw = buffer.raw().expect("the buffer was allocated");
        let (words, rest) = bytes.split_at(bytes.len() / 4 * 4);
        for (index, piece) in words.chunks(UPLOAD_BYTES).enumerate() {
            self.queue.write_buffer(raw, (index * UPLOAD_BYTES) as u64, piece);
            self.finish()?;
        }
        if !rest.is_empty() {
            let mut last = [0; 4];
            last[..rest.len()].copy_from_slice(rest);
            self.queue.write_buffer(raw, words.len() as u64, &last);
        }
        self.status()
    }

    /// Replaces a buffer's contents, after all that has been recorded.
    pub fn write(&mut self, buffer: &mut Buffer, words: &[u32]) {
        self.reserve(buffer, size_of_val(words));
        if let (Ok(()), Some(raw)) = (self.status(), buffer.raw()) {
            // A write takes effect before the next submission.
            if self.has_recorded_use_of(raw) {
                self.submit_with(|_| {});
            }
            self.queue.write_buffer(raw, 0, bytemuck::cast_slice(words));
        }
    }

    /// Runs all that has been recorded, and brings these rows to the host.
    pub fn read(&mut self, rows: &Activations, values: &mut Vec<f32>) -> Result<()> {
        self.read_words(&rows.buffer, rows.len(), values)
    }

    /// Makes a slot exist, as a copy of another if one is named, or else as zeros.
    pub fn prepare_slot(&mut self, slots: &mut Slots, slot: usize, copy_of: Option<usize>) {
        self.grow(slots, slot + 1);
        let parameters = parameters![slots.words, slot, copy_of.is_some(), copy_of.unwrap_or(slot)];
        self.dispatch(Kernel::InitSlot, &[], &[&slots.buffer], parameters, lanes(slots.words));
    }

    /// The driver's own copy of as much as both buffers hold.
    fn copy(&mut self, from: &Buffer, to: &Buffer) {
        if let (Some(from), Some(to)) = (from.raw(), to.raw()) {
            self.submit_with(|encoder| encoder.copy_buffer_to_buffer(from, 0, to, 0, from.size().min(to.size())));
        }
    }

    /// The bytes that the device's own copy reads and writes in a second.
    pub fn copy_bandwidth(&mut self) -> Result<f64> {
        let bytes = if self.adapter().is_software { 1 << 20 } else { COPY_BYTES };
        let (from, to) = (self.set_aside(bytes)?, self.set_aside(bytes)?);
        let mut best = f64::INFINITY;
        for _ in 0..4 {
            let start = Instant::now();
            (0..COPIES).for_each(|_| self.copy(&from, &to));
            self.finish()?;
            best = best.min(start.elapsed().as_secs_f64());
        }
        Ok((2 * COPIES * from.size()) as f64 / best)
    }

    /// Grows the buffer to `count` slots, keeping its contents.
    pub(crate) fn grow(&mut self, slots: &mut Slots, count: usize) {
        if !slots.buffer.holds(4 * count * slots.words) {
            let old = std::mem::take(&mut slots.buffer);
            slots.buffer = self.allocate_with_headroom(4 * count * slots.words, old.size());
            self.copy(&old, &slots.buffer);
            self.retired_bytes += old.size();
            drop(old);
            if self.retired_bytes > MAX_RETIRED_BYTES {
                // A failure is stored, and reported by the next `submit` or `read`.
                let _ = self.wait();
            }
        }
    }

    /// Makes a buffer hold at least `bytes`. Its contents are then not defined.
    pub(crate) fn reserve(&mut self, buffer: &mut Buffer, bytes: usize) {
        if !buffer.holds(bytes) {
            let size = std::mem::take(buffer).size();
            *buffer = self.allocate_with_headroom(bytes, size);
        }
    }

    pub(crate) fn read_words<T: bytemuck::Pod>(&mut self, from: &Buffer, count: usize, to: &mut Vec<T>) -> Result<()> {
        to.clear();
        let Some(from) = from.raw().filter(|_| count > 0) else { return self.submit() };
        let data = (count * size_of::<T>()) as u64;
        let (bytes, pass_counter) = (data + 4, self.pass_counter.clone());
        let staging = self.read_back.take().filter(|staging| staging.size() >= bytes);
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let staging = staging.unwrap_or_else(|| create(&self.device, bytes as usize, usage));
        self.submit_with(|encoder| {
            encoder.copy_buffer_to_buffer(from, 0, &staging, 0, data);
            encoder.copy_buffer_to_buffer(&pass_counter, 0, &staging, data, 4);
        });
        self.status()?;
        staging.map_async(wgpu::MapMode::Read, ..bytes, |_| {});
        self.wait()?;
        match staging.get_mapped_range(..bytes) {
            Ok(view) if view[data as usize..] == self.passes.to_le_bytes() => {
                to.extend_from_slice(bytemuck::cast_slice(&view[..data as usize]));
            }
            Ok(_) => self.fail(Error::Lost("it dropped some of its work, perhaps for want of memory".to_owned())),
            Err(error) => self.fail(Error::Lost(error.to_string())),
        }
        staging.unmap();
        self.read_back = Some(staging);
        self.status()
    }

    /// Replaces a buffer of `old` bytes, with room to spare if there is some, so that growth is rare.
    fn allocate_with_headroom(&mut self, bytes: usize, old: usize) -> Buffer {
        let roomy = (old + old / 2).min(self.largest_buffer - PADDING_BYTES).max(bytes);
        self.allocate(roomy).or_else(|_| self.allocate(bytes)).unwrap_or_else(|error| {
            self.fail(error);
            Buffer::default()
        })
    }

    /// A buffer for [`fill`](Self::fill). If there is no room, the device can still be used.
    pub fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        self.status()?;
        let (size, used) = (bytes.next_multiple_of(16) + PADDING_BYTES, self.memory_used());
        if size > self.largest_buffer {
            return Err(Error::BufferSize { bytes: size, limit: self.largest_buffer });
        }
        if used + size > self.memory_limit {
            return Err(Error::OutOfMemory { used });
        }
        // Bind groups keep the buffers that this one replaces alive.
        self.bind_groups.clear();
        let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let raw = create(&self.device, size, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST);
        if wait_for(scope.pop()).is_some() {
            return Err(Error::OutOfMemory { used });
        }
        self.used.fetch_add(size, Ordering::Relaxed);
        Ok(Buffer(Some(Allocation { binding: raw.into(), used: self.used.clone(), mapped: None })))
    }

    /// A buffer for a tensor: its own memory if the tuning and the tensor allow that, and otherwise one to fill.
    pub(crate) fn allocate_for(&mut self, tensor: &Tensor) -> Result<Buffer> {
        let can_map = self.tuning.has(Variant::Mapped) && self.memory_used() + tensor.byte_len() <= self.memory_limit;
        let Some((raw, offset)) = can_map.then(|| mapping::wrap(&self.device, tensor)).flatten() else {
            return self.allocate(tensor.byte_len());
        };
        self.mapped.push(tensor.clone());
        self.used.fetch_add(raw.size() as usize, Ordering::Relaxed);
        let (binding, used) = (Binding { raw, offset }, self.used.clone());
        Ok(Buffer(Some(Allocation { binding, used, mapped: Some(tensor.clone()) })))
    }
}
