//! The codebooks of the IQ1, IQ2 and IQ3 formats, as `formats/codebook.wgsl` takes them.
//!
//! Each point is read from the CPU's kernels, by dequantizing a block that starts with it.

use packwise_gguf::TensorType::{self, *};

/// The half-precision number 1.
const ONE: [u8; 2] = 0x3C00_u16.to_le_bytes();

struct Layout {
    /// The type whose blocks are made.
    kind: TensorType,
    points: usize,
    values_per_point: usize,
    /// The low byte of a block's first index is its third byte. The other bits are in this one.
    high_byte: usize,
    /// With all other fields zero, a value is `(byte - offset) / divisor`.
    divisor: f32,
    offset: f32,
}

fn layout(kind: TensorType) -> Option<Layout> {
    let (kind, points, values_per_point, high_byte, divisor, offset) = match kind {
        IQ1_S | IQ1_M => (IQ1_S, 2048, 8, 34, 8.0, 7.0),
        IQ2_XXS => (kind, 256, 8, 3, 8.0, 0.0),
        IQ2_XS => (kind, 512, 8, 3, 8.0, 0.0),
        IQ2_S => (kind, 1024, 8, 66, 8.0, 0.0),
        IQ3_XXS => (kind, 256, 4, 3, 4.0, 0.0),
        IQ3_S => (kind, 512, 4, 66, 1.0, 0.0),
        _ => return None,
    };
    Some(Layout { kind, points, values_per_point, high_byte, divisor, offset })
}

pub(crate) fn is_needed(kind: TensorType) -> bool {
    layout(kind).is_some()
}

/// A byte for each value of each point, if the type has a codebook.
pub(crate) fn bytes(kind: TensorType) -> Option<Vec<u8>> {
    let Layout { kind, points, values_per_point, high_byte, divisor, offset } = layout(kind)?;
    let (mut block, mut values) = (vec![0; kind.block_bytes()], vec![0.0; kind.block_values()]);
    block[..2].copy_from_slice(&ONE);
    let mut codebook = Vec::with_capacity(points * values_per_point);
    for index in 0..points as u16 {
        [block[2], block[high_byte]] = index.to_le_bytes();
        packwise_kernels::dequantize(kind, &block, &mut values).expect("the CPU has every codebook type");
        codebook.extend(values[..values_per_point].iter().map(|value| (value * divisor + offset) as u8));
    }
    Some(codebook)
}
