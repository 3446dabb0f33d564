//! Lays out one block's `d`, `dmin`, group scales and codes. Each layout is described beside its unpacker, in
//! `formats`.

use half::f16;
use packwise_gguf::TensorType::{self, *};

/// One block, with a multiplier for each group and a code for each value.
pub(super) struct Block<'a> {
    pub d: f32,
    pub dmin: f32,
    pub scales: &'a [f32],
    pub mins: &'a [f32],
    pub codes: &'a [u8],
}

/// Writes `block` to `out`, which must be zeroed.
#[inline(always)]
pub(super) fn pack(kind: TensorType, block: Block, out: &mut [u8]) {
    let Block { d, dmin, scales, mins, codes } = block;
    let end = out.len();
    match kind {
        Q4_0 | Q4_1 | Q5_0 | Q5_1 | IQ4_NL => {
            put_half(d, out);
            if matches!(kind, Q4_1 | Q5_1) {
                put_half(dmin, &mut out[2..]);
            }
            if matches!(kind, Q5_0 | Q5_1) {
                for (byte, eight) in out[end - 20..].iter_mut().zip(codes.as_chunks().0) {
                    // The product gathers one bit from each byte into the top byte.
                    let fifth_bits = u64::from_le_bytes(*eight) >> 4 & 0x0101_0101_0101_0101;
                    *byte = (fifth_bits.wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
                }
            }
            pack_bits::<4, 16>(codes, 0, &mut out[end - 16..]);
        }
        Q2_K => {
            for group in 0..16 {
                out[group] = scales[group] as u8 | (mins[group] as u8) << 4;
            }
            pack_bits::<2, 32>(codes, 0, &mut out[16..80]);
            put_half(d, &mut out[80..]);
            put_half(-dmin, &mut out[82..]);
        }
        Q3_K => {
            pack_bits::<1, 32>(codes, 2, &mut out[..32]);
            pack_bits::<2, 32>(codes, 0, &mut out[32..96]);
            let biased: [u8; 16] = std::array::from_fn(|group| (scales[group] + 32.0) as u8);
            pack_bits::<4, 8>(&biased, 0, &mut out[96..104]);
            pack_bits::<2, 4>(&biased, 4, &mut out[104..108]);
            put_half(d, &mut out[108..]);
        }
        Q4_K | Q5_K => {
            put_half(d, out);
            put_half(-dmin, &mut out[2..]);
            for group in 0..4 {
                let (late_scale, late_min) = (scales[group + 4] as u8, mins[group + 4] as u8);
                out[4 + group] = scales[group] as u8 | late_scale >> 4 << 6;
                out[8 + group] = mins[group] as u8 | late_min >> 4 << 6;
                out[12 + group] = late_scale & 15 | late_min << 4;
            }
            if kind == Q5_K {
                pack_bits::<1, 32>(codes, 4, &mut out[16..48]);
            }
            pack_bits::<4, 32>(codes, 0, &mut out[end - 128..]);
        }
        Q6_K => {
            pack_bits::<4, 64>(codes, 0, &mut out[..128]);
            pack_bits::<2, 32>(codes, 4, &mut out[128..192]);
            for (byte, &scale) in out[192..208].iter_mut().zip(scales) {
                *byte = scale as i8 as u8;
            }
            put_half(d, &mut out[208..]);
        }
        IQ4_XS => {
            put_half(d, out);
            let biased: [u8; 8] = std::array::from_fn(|group| (scales[group] + 32.0) as u8);
            pack_bits::<2, 1>(&biased, 4, &mut out[2..4]);
            pack_bits::<4, 1>(&biased, 0, &mut out[4..8]);
            pack_bits::<4, 16>(codes, 0, &mut out[8..]);
        }
        _ => unreachable!("{kind} has no search"),
    }
}

#[inline(always)]
pub(super) fn put_half(value: f32, out: &mut [u8]) {
    out[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
}

/// Takes `BITS` bits of each code, from bit `from` up. Each `RUN` bytes hold consecutive runs of codes, lowest first.
#[inline(always)]
fn pack_bits<const BITS: usize, const RUN: usize>(codes: &[u8], from: usize, out: &mut [u8]) {
    for (codes, out) in codes.chunks_exact(RUN * 8 / BITS).zip(out.as_chunks_mut::<RUN>().0) {
        for (layer, run) in codes.as_chunks::<RUN>().0.iter().enumerate() {
            for (byte, code) in out.iter_mut().zip(run) {
                *byte |= (code >> from & ((1 << BITS) - 1)) << (layer * BITS);
            }
        }
    }
}
