//! Lays out a block of an IQ2 or IQ3 type. Each layout is described beside its unpacker, in `formats::grid`.

use packwise_gguf::TensorType::{self, *};

use super::codebook::{Codebook, VECTOR};
use super::pack::put_half;

/// Writes a block's `d`, odd `multipliers` and signed `levels` to `out`, which must be zeroed.
pub(super) fn pack_points(
    kind: TensorType,
    codebook: &Codebook,
    d: f32,
    multipliers: &[f32],
    levels: &[f32; 256],
    out: &mut [u8],
) {
    put_half(d, out);
    let indices = levels.chunks_exact(codebook.point_len).map(|point| codebook.index(point)).enumerate();
    let signs_of = |vector: &[f32]| vector.iter().rev().fold(0, |bits, &level| bits << 1 | u8::from(level < 0.0));
    let signs: [u8; 32] = std::array::from_fn(|n| signs_of(&levels[n * VECTOR..][..VECTOR]));
    let nibble = |group: usize| multipliers[group] as u8 / 2;
    let signs_and_scale = |group: usize| {
        let fields = signs[4 * group..][..4].iter().rev();
        fields.fold(u32::from(nibble(group)), |word, &signs| word << 7 | u32::from(signs & 127)).to_le_bytes()
    };
    match kind {
        IQ2_XXS => {
            indices.for_each(|(n, index)| out[2 + n / 4 * 8 + n % 4] = index as u8);
            (0..8).for_each(|group| out[6 + 8 * group..][..4].copy_from_slice(&signs_and_scale(group)));
        }
        IQ3_XXS => {
            indices.for_each(|(n, index)| out[2 + n] = index as u8);
            (0..8).for_each(|group| out[66 + 4 * group..][..4].copy_from_slice(&signs_and_scale(group)));
        }
        IQ2_XS => {
            for (n, index) in indices {
                out[2 + 2 * n..][..2].copy_from_slice(&(index | u16::from(signs[n] & 127) << 9).to_le_bytes());
            }
        }
        IQ2_S => {
            for (n, index) in indices {
                out[2 + n] = index as u8;
                out[66 + n / 4] |= ((index >> 8) as u8) << (n % 4 * 2);
            }
            out[34..66].copy_from_slice(&signs);
        }
        IQ3_S => {
            for (n, index) in indices {
                out[2 + n] = index as u8;
                out[66 + n / 8] |= ((index >> 8) as u8) << (n % 8);
            }
            out[74..106].copy_from_slice(&signs);
        }
        _ => unreachable!("{kind} has no codebook"),
    }
    if matches!(kind, IQ2_XS | IQ2_S | IQ3_S) {
        let first = out.len() - 128 / codebook.group;
        for (pair, byte) in out[first..].iter_mut().enumerate() {
            *byte = nibble(2 * pair) | nibble(2 * pair + 1) << 4;
        }
    }
}
