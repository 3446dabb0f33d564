//! Gathers: table lookups with a different index in each lane.
//!
//! Gather instructions are slow on AMD processors and, with current microcode, on Intel's, and inserting lanes one by
//! one is no better. Here a table's entries are padded with zeros, so a 16-byte load that starts a little before an
//! entry has that entry in the wanted lane and nothing else: each lane costs one scalar load and one `or`.

use super::{Ints, MAX_LANES};

/// `N` words, a power of two.
#[repr(C, align(64))]
pub(crate) struct Table<const N: usize> {
    before: [u32; 4],
    entries: [[u32; 4]; N],
}

impl<const N: usize> Table<N> {
    pub(crate) const fn new(words: [u32; N]) -> Self {
        assert!(N.is_power_of_two());
        let (mut entries, mut index) = ([[0; 4]; N], 0);
        while index < N {
            entries[index][0] = words[index];
            index += 1;
        }
        Self { before: [0; 4], entries }
    }

    pub(crate) const fn get(&self, index: usize) -> u32 {
        self.entries[index][0]
    }
}

/// `COUNT` vectors of indices into a table. They are all set before the first is read, because a scalar load that
/// closely follows the vector store of its word has to wait.
pub(crate) struct Lookups<'a, V, const N: usize, const COUNT: usize> {
    table: &'a Table<N>,
    /// Twice each index: an address can scale it by eight but not by sixteen.
    doubled: [V; COUNT],
}

impl<'a, V: Ints, const N: usize, const COUNT: usize> Lookups<'a, V, N, COUNT> {
    #[inline(always)]
    pub(crate) fn new(table: &'a Table<N>, any: V) -> Self {
        Self { table, doubled: [any.splat(0); COUNT] }
    }

    /// Sets vectors `4 * quad` to `4 * quad + 3`. Indices count modulo `N`.
    #[inline(always)]
    pub(crate) fn set(&mut self, quad: usize, indices: [V; 4]) {
        self.doubled.as_chunks_mut().0[quad] = crate::four!(|j| (indices[j] << 1).mask(2 * N as u32 - 2));
    }

    #[inline(always)]
    pub(crate) fn get(&self, at: usize) -> V {
        let doubled = std::ptr::from_ref(&self.doubled[at]).cast::<u32>();
        let entries = std::ptr::from_ref(self.table).cast::<u32>().wrapping_add(self.table.before.len());
        let mut quarters = [Quarter::default(); MAX_LANES / 4];
        crate::unroll!(lane in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
            if lane < size_of::<V>() / 4 {
                // SAFETY: vectors consist of their lanes, and `set` kept each index under `N`, so the 16 bytes lie in
                // the table. The index is read as volatile so that it is not extracted from a register instead.
                let entry = unsafe { entries.add(2 * doubled.add(lane).read_volatile() as usize).sub(lane % 4).cast::<Quarter>().read_unaligned() };
                quarters[lane / 4] = quarters[lane / 4].or(entry);
            }
        });
        // SAFETY: no vector is larger than `quarters`, and `doubled` proves that the instruction set exists.
        unsafe { quarters.as_ptr().cast::<V>().read_unaligned() }
    }
}

/// Four lanes, as a vector type that every processor of the target has, if there is one.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Quarter(Bits);

#[cfg(target_arch = "x86_64")]
type Bits = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Bits = std::arch::aarch64::uint32x4_t;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
type Bits = u128;

impl Default for Quarter {
    #[inline(always)]
    fn default() -> Self {
        Self(bytemuck::Zeroable::zeroed())
    }
}

impl Quarter {
    #[inline(always)]
    fn or(self, other: Self) -> Self {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: SSE2 is part of x86-64.
        return Self(unsafe { std::arch::x86_64::_mm_or_si128(self.0, other.0) });
        #[cfg(target_arch = "aarch64")]
        // SAFETY: NEON is part of AArch64.
        return Self(unsafe { std::arch::aarch64::vorrq_u32(self.0, other.0) });
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        return Self(self.0 | other.0);
    }
}
