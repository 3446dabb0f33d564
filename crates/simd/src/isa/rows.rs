//! A strided view of bytes whose bounds are checked once.

use std::marker::PhantomData;

/// `count` rows of `width` bytes each, `stride` bytes apart.
///
/// Reading compares against `count` and `width` alone. In an unrolled kernel these are constants, or the same for
/// every row, so the checks fold away where indexing one long slice would cost a branch for each load.
#[derive(Clone, Copy)]
pub struct StridedRows<'a> {
    start: *const u8,
    stride: usize,
    count: usize,
    width: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> StridedRows<'a> {
    #[inline(always)]
    pub(crate) fn new(data: &'a [u8], stride: usize, count: usize, width: usize) -> Self {
        let last = count.saturating_sub(1).saturating_mul(stride);
        assert!(last.saturating_add(width) <= data.len());
        Self { start: data.as_ptr(), stride, count, width, borrow: PhantomData }
    }

    /// The same, with `stride` and `width` counted in floats.
    #[inline(always)]
    pub(crate) fn of_floats(data: &'a [f32], stride: usize, count: usize, width: usize) -> Self {
        Self::new(bytemuck::cast_slice(data), stride * 4, count, width * 4)
    }

    /// The `width` bytes at `offset` in every row.
    #[inline(always)]
    pub fn columns(self, offset: usize, width: usize) -> Self {
        assert!(width <= self.width && offset <= self.width - width);
        Self { start: self.start.wrapping_add(offset), width, ..self }
    }

    #[inline(always)]
    pub(crate) fn width(self) -> usize {
        self.width
    }

    #[inline(always)]
    pub fn stride(self) -> usize {
        self.stride
    }

    #[inline(always)]
    pub fn row(self, index: usize) -> &'a [u8] {
        assert!(index < self.count);
        // SAFETY: `new` checked that every row lies in the borrowed slice, and `columns` only narrows rows.
        unsafe { std::slice::from_raw_parts(self.start.add(index * self.stride), self.width) }
    }
}
