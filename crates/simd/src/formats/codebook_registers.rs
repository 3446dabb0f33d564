//! Unpackers for IQ1 to IQ3 that look up 64 codebook points at once, with byte permutations.
//!
//! A point fits in 16 bits: eight values of two bits, or four of three. A codebook is stored as two planes, one with
//! every point's low byte and one with its high byte, each cut into tables of 64. The low six bits of an index pick
//! from every table, and the other bits select among the results. The block layouts are described in [`super::grid`].

use super::grid::{
    IQ1_LEVELS, IQ2_LEVELS, IQ3_S_LEVELS, IQ3_XXS_LEVELS, eight_words, send_block_scale, send_trailing_scales,
    top_nibble_scales, with_parity,
};
use super::{Format, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, Sink, codebooks};
use crate::isa::{Ints, Isa, StridedRows, Table};
use crate::{four, unroll};

/// A codebook of `256 * PARTS` points.
#[repr(align(64))]
struct Planes<const PARTS: usize>([[[[u8; 64]; 4]; PARTS]; 2]);

static IQ1_PLANES: Planes<8> = Planes::new(&codebooks::IQ1, 2);
static IQ2_XXS_PLANES: Planes<1> = Planes::new(&codebooks::IQ2_XXS, 2);
static IQ2_XS_PLANES: Planes<2> = Planes::new(&codebooks::IQ2_XS, 2);
static IQ2_S_PLANES: Planes<4> = Planes::new(&codebooks::IQ2_S, 2);
static IQ3_XXS_PLANES: Planes<1> = Planes::new(&codebooks::IQ3_XXS, 3);
static IQ3_S_PLANES: Planes<2> = Planes::new(&codebooks::IQ3_S, 3);

impl<const PARTS: usize> Planes<PARTS> {
    /// Gives each value of a point `width` bits, the first value the lowest.
    const fn new<const N: usize>(codebook: &Table<N>, width: usize) -> Self {
        assert!(N == 256 * PARTS);
        let (mut planes, mut index) = ([[[[0; 64]; 4]; PARTS]; 2], 0);
        while index < N {
            let (mut point, mut value) = (0, 0);
            while value < 8 {
                point |= (codebook.get(index) >> (value % 4 * 8 + value / 4 * 4) & 7) << (width * value);
                value += 1;
            }
            planes[0][index / 256][index / 64 % 4][index % 64] = point as u8;
            planes[1][index / 256][index / 64 % 4][index % 64] = (point >> 8) as u8;
            index += 1;
        }
        Self(planes)
    }

    /// The low and the high bytes of the points whose indices are the bytes of `low`, under the bottom bits of `high`.
    #[inline(always)]
    fn lookup<V: Ints>(&self, low: V, high: V) -> [V; 2] {
        let mut bytes = [low; 2];
        unroll!(plane in [0, 1] {
            let mut parts = [low; 8];
            unroll!(part in [0, 1, 2, 3, 4, 5, 6, 7] {
                if part < PARTS {
                    let found = four!(|table| low.lookup_64(&self.0[plane][part % PARTS][table]));
                    parts[part] = low.select_by_bit(7, low.select_by_bit(6, found[3], found[2]), low.select_by_bit(6, found[1], found[0]));
                }
            });
            unroll!(bit in [0, 1, 2] {
                for pair in 0..PARTS >> (bit + 1) {
                    parts[pair] = high.select_by_bit(bit, parts[2 * pair + 1], parts[2 * pair]);
                }
            });
            bytes[plane] = parts[0];
        });
        bytes
    }
}

/// The code for each index that has a value in its low `width` bits, then its sign, and then anything.
const fn code_table(levels: [i8; 16], width: usize, offset: i16) -> [u8; 64] {
    let (mut table, mut index) = ([0; 64], 0);
    while index < 64 {
        table[index] = (levels[index % (1 << width) + (index >> width & 1) * 8] as i16 + offset) as u8;
        index += 1;
    }
    table
}

/// The codes of the four values of `width` bits from bit `first` of `values` on, and of the bits `at` in `signs`.
#[inline(always)]
fn codes<V: Ints>(values: V, first: usize, width: usize, signs: V, at: [usize; 4], table: &[u8; 64]) -> V {
    let values = values.bit_fields(four!(|i| (first + width * i) as i8));
    let signs = signs.bit_fields(four!(|i| at[i] as i8 - width as i8));
    values.blend(((1 << width) - 1) * 0x0101_0101, signs).lookup_64(table)
}

/// Sends a block's codes. `low` has its index bytes, and `fields` 16 bits for each 32 values. There, point `n` has its
/// other three index bits from bit `n * stride` on, and the sign of its shift in bit `signs[n]`.
#[inline(always)]
pub(super) fn send_iq1<I: Isa>(
    low: [I::Ints; 8],
    fields: [I::Ints; 4],
    stride: usize,
    signs: [usize; 4],
    sink: &mut impl Sink<I>,
) {
    let table = &const { code_table(IQ1_LEVELS, 2, IQ1_S::OFFSET) };
    for (group, low) in low.into_iter().enumerate() {
        let fields = fields[group / 2] >> (group % 2 * 16);
        let planes = IQ1_PLANES.lookup(low, fields.bit_fields(four!(|n| (n * stride) as i8)));
        unroll!(half in [0, 1] {
            sink.codes(2 * group + half, four!(|j| {
                let point = 2 * half + j / 2;
                codes(planes[j % 2], 8 * point, 2, fields, [signs[point]; 4], table)
            }));
        });
    }
}

/// Sends 32 values from four points. Point `n` and its signs are in byte `order[n]` of `planes` and `signs`.
#[inline(always)]
fn send_iq2<I: Isa>(planes: [I::Ints; 2], signs: I::Ints, order: [usize; 4], group: usize, sink: &mut impl Sink<I>) {
    let table = &const { code_table(IQ2_LEVELS, 2, IQ2_S::OFFSET) };
    unroll!(half in [0, 1] {
        sink.codes(2 * group + half, four!(|j| {
            let byte = order[2 * half + j / 2];
            codes(planes[j % 2], 8 * byte, 2, signs, four!(|i| 8 * byte + j % 2 * 4 + i), table)
        }));
    });
}

/// The codes of 16 values from four points, with the signs in the low or high `half` of `signs`.
#[inline(always)]
fn iq3_codes<V: Ints>([low, high]: [V; 2], signs: V, half: usize, table: &[u8; 64]) -> [V; 4] {
    let even_and_odd = [low.blend(0x00FF_00FF, high << 8), high.blend(0xFF00_FF00, low >> 8)];
    four!(|j| codes(even_and_odd[j % 2], j / 2 * 16, 3, signs, four!(|i| 16 * half + 4 * j + i), table))
}

/// Four bytes of signs from the four seven-bit fields at the bottom of each lane.
#[inline(always)]
fn unpack_signs<V: Ints>(fields: V) -> V {
    with_parity(fields.bit_fields([0, 7, 14, 21]).mask(0x7F7F_7F7F))
}

#[inline(always)]
pub(super) fn iq2_xxs<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
    for quad in 0..2 {
        let words = eight_words(isa, block, 2 + 32 * quad);
        sink.scales(quad, top_nibble_scales(four!(|g| words[2 * g + 1])));
        unroll!(g in [0, 1, 2, 3] {
            let planes = IQ2_XXS_PLANES.lookup(words[2 * g], words[2 * g]);
            send_iq2(planes, unpack_signs(words[2 * g + 1]), [0, 1, 2, 3], 4 * quad + g, sink);
        });
    }
    const { assert!(IQ2_XXS::OFFSET == IQ2_S::OFFSET && IQ2_XS::OFFSET == IQ2_S::OFFSET) };
    send_block_scale(isa, block, 0.125, sink);
}

#[inline(always)]
pub(super) fn iq2_xs<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
    send_trailing_scales::<IQ2_XS, I>(isa, block, sink);
    for pair in 0..4 {
        let words = isa.load_transposed(block, 2 + 16 * pair);
        unroll!(g in [0, 1] {
            let [a, b] = [words[2 * g], words[2 * g + 1]];
            let (low, high) = (a.blend(0x00FF_00FF, b << 8), b.blend(0xFF00_FF00, a >> 8));
            let signs = with_parity(high.bits(1, 7, 0));
            send_iq2(IQ2_XS_PLANES.lookup(low, high), signs, [0, 2, 1, 3], 2 * pair + g, sink);
        });
    }
    send_block_scale(isa, block, 0.125, sink);
}

#[inline(always)]
pub(super) fn iq2_s<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
    send_trailing_scales::<IQ2_S, I>(isa, block, sink);
    let (low, signs, high) = (eight_words(isa, block, 2), eight_words(isa, block, 34), isa.load_transposed(block, 66));
    for pair in 0..4 {
        let high = high[pair / 2] >> (pair % 2 * 16);
        unroll!(g in [0, 1] {
            let (group, high) = (2 * pair + g, high.bit_fields(four!(|n| (8 * g + 2 * n) as i8)));
            send_iq2(IQ2_S_PLANES.lookup(low[group], high), signs[group], [0, 1, 2, 3], group, sink);
        });
    }
    send_block_scale(isa, block, 0.125, sink);
}

#[inline(always)]
pub(super) fn iq3_xxs<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
    let table = &const { code_table(IQ3_XXS_LEVELS, 3, IQ3_XXS::OFFSET) };
    let fields = eight_words(isa, block, 66);
    unroll!(quad in [0, 1] {
        sink.scales(quad, top_nibble_scales(four!(|g| fields[4 * quad + g])));
    });
    for pair in 0..4 {
        let indices = isa.load_transposed(block, 2 + 16 * pair);
        let signs = [unpack_signs(fields[2 * pair]), unpack_signs(fields[2 * pair + 1])];
        unroll!(j in [0, 1, 2, 3] {
            let planes = IQ3_XXS_PLANES.lookup(indices[j], indices[j]);
            sink.codes(4 * pair + j, iq3_codes(planes, signs[j / 2], j % 2, table));
        });
    }
    send_block_scale(isa, block, 0.25, sink);
}

#[inline(always)]
pub(super) fn iq3_s<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
    let table = &const { code_table(IQ3_S_LEVELS, 3, IQ3_S::OFFSET) };
    send_trailing_scales::<IQ3_S, I>(isa, block, sink);
    let (ninth_bits, signs) = (isa.load_transposed(block, 66), eight_words(isa, block, 74));
    for pair in 0..4 {
        let (low, high) = (isa.load_transposed(block, 2 + 16 * pair), ninth_bits[pair / 2] >> (pair % 2 * 16));
        unroll!(j in [0, 1, 2, 3] {
            let planes = IQ3_S_PLANES.lookup(low[j], high.bit_fields(four!(|n| (4 * j + n) as i8)));
            sink.codes(4 * pair + j, iq3_codes(planes, signs[2 * pair + j / 2], j % 2, table));
        });
    }
    send_block_scale(isa, block, 1.0, sink);
}
