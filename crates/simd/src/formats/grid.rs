//! Blocks of 256 whose values come, four or eight at a time, from a codebook: the IQ1, IQ2 and IQ3 families.
//!
//! A codebook point is a word of nibbles (see [`codebooks`]). The unpackers fetch one word for eight values, put each
//! value's sign (for IQ1, the sign of its small shift) in its nibble's top bit, and turn nibbles into codes with one
//! table look-up. Where bytes can be permuted, the points come from [`codebook_registers`](registers) instead.
#![allow(non_camel_case_types)]

use packwise_gguf::TensorType;

use super::codebook_registers as registers;
use super::nonlinear::{codes_of, split_nibbles};
use super::{Format, Sink, codebooks, f16_at, four, u16_at, u32_at, unroll, word};
use crate::isa::{Ints, Isa, Lookups, StridedRows};

/// The level of each nibble, given the eight that have no sign bit.
const fn signed(magnitudes: [i8; 8]) -> [i8; 16] {
    let (mut levels, mut i) = ([0; 16], 0);
    while i < 8 {
        (levels[i], levels[i + 8]) = (magnitudes[i], -magnitudes[i]);
        i += 1;
    }
    levels
}

/// Eight times -1, 0 and 1, shifted up by one, then down by one.
pub(super) const IQ1_LEVELS: [i8; 16] = [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0];
pub(crate) const IQ2_LEVELS: [i8; 16] = signed([8, 25, 43, 0, 0, 0, 0, 0]);
pub(crate) const IQ3_XXS_LEVELS: [i8; 16] = signed([4, 12, 20, 28, 36, 44, 52, 62]);
pub(crate) const IQ3_S_LEVELS: [i8; 16] = signed([1, 3, 5, 7, 9, 11, 13, 15]);

/// Expands the eight values of `point`. Bit `i` of `signs` picks the second half of `levels` for value `i`.
#[inline(always)]
fn expand_point(point: u32, signs: u8, levels: &[i8; 16], scale: f32, out: &mut [f32]) {
    for (i, out) in out.iter_mut().enumerate() {
        let index = (point >> (i % 4 * 8 + i / 4 * 4) & 7) as u8 | (signs >> i & 1) << 3;
        *out = scale * f32::from(levels[usize::from(index)]);
    }
}

/// Completes the low seven bits to a byte with an even number of signs.
fn even_signs(bits: u32) -> u8 {
    (bits & 127) as u8 | ((bits & 127).count_ones() as u8) << 7
}

/// The odd scale that nibble `index` of `bytes` stands for.
fn odd_scale(bytes: &[u8], index: usize) -> f32 {
    f32::from((bytes[index / 2] >> (index % 2 * 4) & 15) * 2 + 1)
}

/// [`even_signs`] for every byte, whose top bits are clear.
#[inline(always)]
pub(super) fn with_parity<V: Ints>(signs: V) -> V {
    const ODD: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    signs | (signs ^ signs >> 4).bits(0, 4, 0).lookup_16(ODD)
}

/// Four bytes of signs from the four seven-bit fields at the bottom of each lane.
#[inline(always)]
fn unpack_signs<V: Ints>(fields: V) -> V {
    let pairs = fields.mask(0x3FFF) | (fields << 2).mask(0x3FFF_0000);
    with_parity(pairs.mask(0x007F_007F) | (pairs << 1).mask(0x7F00_7F00))
}

/// Puts the eight bits of byte `index` of `signs` in the top bits of the nibbles of `point`.
#[inline(always)]
fn with_signs<V: Ints>(point: V, signs: V, index: usize) -> V {
    point | (signs.broadcast_byte(index).mask(0x8844_2211) + signs.splat(0x7777_7777)).mask(0x8888_8888)
}

/// `2 * byte + 1`.
#[inline(always)]
fn odd<V: Ints>(bytes: V) -> V {
    bytes + bytes + bytes.splat(0x0101_0101)
}

/// Four scales from the top nibbles of four words.
#[inline(always)]
pub(super) fn top_nibble_scales<V: Ints>([a, b, c, d]: [V; 4]) -> V {
    odd(a >> 28 | (b >> 20).mask(0x0F00) | (c >> 12).mask(0x000F_0000) | (d >> 4).mask(0x0F00_0000))
}

/// Sends a group of 32 values from four points.
#[inline(always)]
fn send<I: Isa>(points: [I::Ints; 4], table: [u8; 16], group: usize, sink: &mut impl Sink<I>) {
    unroll!(half in [0, 1] {
        sink.codes(2 * group + half, four!(|j| points[2 * half + j / 2].bits(j % 2 * 4, 4, 0).lookup_16(table)));
    });
}

/// Sends the `d` at the start of the block, times `factor`.
#[inline(always)]
pub(super) fn send_block_scale<I: Isa>(isa: I, block: StridedRows, factor: f32, sink: &mut impl Sink<I>) {
    sink.block_scales(0, [isa.load_transposed(block, 0)[0].unpack_f16()[0] * isa.floats(factor); 2]);
}

/// Four vectors whose lowest bytes are the four bytes of `word`.
#[inline(always)]
fn bytes_of<V: Ints>(word: V) -> [V; 4] {
    [word, word >> 8, word >> 16, word >> 24]
}

/// Byte `index` of `low`, under the bits of `high` from `from` on.
#[inline(always)]
fn wide_index<V: Ints>(low: V, index: usize, high: V, from: usize) -> V {
    (low >> (8 * index)).mask(0xFF) | high >> from << 8
}

#[inline(always)]
pub(super) fn eight_words<I: Isa>(isa: I, block: StridedRows, offset: usize) -> [I::Ints; 8] {
    let ([a, b, c, d], [e, f, g, h]) = (isa.load_transposed(block, offset), isa.load_transposed(block, offset + 16));
    [a, b, c, d, e, f, g, h]
}

/// Sends a block from its `COUNT` points, 32 of eight values or 64 of four, and a word of signs for each 32 values.
#[inline(always)]
fn send_signed<I: Isa, const N: usize, const COUNT: usize>(
    points: &Lookups<I::Ints, N, COUNT>,
    signs: [I::Ints; 8],
    table: [u8; 16],
    sink: &mut impl Sink<I>,
) {
    for (group, signs) in signs.into_iter().enumerate() {
        let points = four!(|n| {
            let at = 4 * group + n;
            let point =
                if const { COUNT == 32 } { points.get(at) } else { points.get(2 * at) | points.get(2 * at + 1) << 4 };
            with_signs(point, signs, n)
        });
        send(points, table, group, sink);
    }
}

/// The same, where each word holds four times seven signs and a scale.
#[inline(always)]
fn send_with_fields<I: Isa, const N: usize, const COUNT: usize>(
    points: &Lookups<I::Ints, N, COUNT>,
    mut fields: [I::Ints; 8],
    table: [u8; 16],
    sink: &mut impl Sink<I>,
) {
    for (quad, fields) in fields.as_chunks_mut().0.iter_mut().enumerate() {
        sink.scales(quad, top_nibble_scales(*fields));
        *fields = four!(|g| unpack_signs(fields[g]));
    }
    send_signed(points, fields, table, sink);
}

/// The scale `d`, then for each 32 values four index bytes and a word with four times seven signs and a scale.
pub struct IQ2_XXS;

impl Format for IQ2_XXS {
    const TYPE: TensorType = TensorType::IQ2_XXS;
    const MAX_CODE: usize = 86;
    const OFFSET: i16 = 43;

    fn dequantize(block: &[u8], out: &mut [f32]) {
        for (n, out) in out.chunks_exact_mut(8).enumerate() {
            let (point, fields) = (block[2 + n / 4 * 8 + n % 4], u32_at(block, 6 + n / 4 * 8));
            let scale = f16_at(block, 0) * (2 * (fields >> 28) + 1) as f32 / 8.0;
            let signs = even_signs(fields >> (n % 4 * 7));
            expand_point(codebooks::IQ2_XXS.get(usize::from(point)), signs, &IQ2_LEVELS, scale, out);
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        if const { I::PERMUTES_BYTES } {
            return registers::iq2_xxs(isa, block, sink);
        }
        let (mut points, mut fields) = (Lookups::<_, _, 32>::new(&codebooks::IQ2_XXS, isa.ints(0)), [isa.ints(0); 8]);
        for pair in 0..4 {
            let [first, first_fields, second, second_fields] = isa.load_transposed(block, 2 + 16 * pair);
            points.set(2 * pair, bytes_of(first));
            points.set(2 * pair + 1, bytes_of(second));
            [fields[2 * pair], fields[2 * pair + 1]] = [first_fields, second_fields];
        }
        send_with_fields(&points, fields, const { codes_of(IQ2_LEVELS, Self::OFFSET) }, sink);
        send_block_scale(isa, block, 0.125, sink);
    }
}

/// The scale `d`, 16 bits for each 8 values (nine of index, seven signs), then a nibble of scale for each 16.
pub struct IQ2_XS;

impl Format for IQ2_XS {
    const TYPE: TensorType = TensorType::IQ2_XS;
    const MAX_CODE: usize = 86;
    const OFFSET: i16 = 43;
    const GROUP: usize = 16;

    fn dequantize(block: &[u8], out: &mut [f32]) {
        for (n, out) in out.chunks_exact_mut(8).enumerate() {
            let fields = u16_at(block, 2 + 2 * n);
            let scale = f16_at(block, 0) * odd_scale(&block[66..], n / 2) / 8.0;
            let signs = even_signs(u32::from(fields >> 9));
            expand_point(codebooks::IQ2_XS.get(usize::from(fields & 511)), signs, &IQ2_LEVELS, scale, out);
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        if const { I::PERMUTES_BYTES } {
            return registers::iq2_xs(isa, block, sink);
        }
        send_trailing_scales::<Self, I>(isa, block, sink);
        let (mut points, mut signs) = (Lookups::<_, _, 32>::new(&codebooks::IQ2_XS, isa.ints(0)), [isa.ints(0); 8]);
        for pair in 0..4 {
            let words = isa.load_transposed(block, 2 + 16 * pair);
            unroll!(g in [0, 1] {
                let (group, [a, b]) = (2 * pair + g, [words[2 * g], words[2 * g + 1]]);
                points.set(group, [a, a >> 16, b, b >> 16]);
                let fields = (a >> 9).mask(0x7F) | (a >> 17).mask(0x7F00) | (b << 7).mask(0x007F_0000) | (b >> 1).mask(0x7F00_0000);
                signs[group] = with_parity(fields);
            });
        }
        send_signed(&points, signs, const { codes_of(IQ2_LEVELS, Self::OFFSET) }, sink);
        send_block_scale(isa, block, 0.125, sink);
    }
}

/// Sends the scales that end the block, a nibble for each group.
#[inline(always)]
pub(super) fn send_trailing_scales<F: Format, I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
    let (words, quads) = (isa.load_transposed(block, F::BYTES - 16), 64 / F::GROUP);
    for quad in 0..quads {
        sink.scales(quad, odd(split_nibbles(words[4 - quads / 2 + quad / 2], quad % 2)));
    }
}

/// The scale `d`; for each 8 values an index byte, then a byte of signs, then two more index bits; scales as in IQ2_XS.
pub struct IQ2_S;

impl Format for IQ2_S {
    const TYPE: TensorType = TensorType::IQ2_S;
    const MAX_CODE: usize = 86;
    const OFFSET: i16 = 43;
    const GROUP: usize = 16;

    fn dequantize(block: &[u8], out: &mut [f32]) {
        for (n, out) in out.chunks_exact_mut(8).enumerate() {
            let index = usize::from(block[2 + n]) | usize::from(block[66 + n / 4] >> (n % 4 * 2) & 3) << 8;
            let scale = f16_at(block, 0) * odd_scale(&block[74..], n / 2) / 8.0;
            expand_point(codebooks::IQ2_S.get(index), block[34 + n], &IQ2_LEVELS, scale, out);
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        if const { I::PERMUTES_BYTES } {
            return registers::iq2_s(isa, block, sink);
        }
        send_trailing_scales::<Self, I>(isa, block, sink);
        let (mut points, high) =
            (Lookups::<_, _, 32>::new(&codebooks::IQ2_S, isa.ints(0)), isa.load_transposed(block, 66));
        for (group, low) in eight_words(isa, block, 2).into_iter().enumerate() {
            let high = high[group / 4] >> (group % 4 * 8);
            points.set(group, four!(|n| wide_index(low, n, high, 2 * n)));
        }
        send_signed(&points, eight_words(isa, block, 34), const { codes_of(IQ2_LEVELS, Self::OFFSET) }, sink);
        send_block_scale(isa, block, 0.125, sink);
    }
}

/// The scale `d`, an index byte for each 4 values, then for each 32 a word of signs and scale as in IQ2_XXS.
pub struct IQ3_XXS;

impl Format for IQ3_XXS {
    const TYPE: TensorType = TensorType::IQ3_XXS;
    const MAX_CODE: usize = 124;
    const OFFSET: i16 = 62;

    fn dequantize(block: &[u8], out: &mut [f32]) {
        for (n, out) in out.chunks_exact_mut(8).enumerate() {
            let [first, second] = [0, 1].map(|i| codebooks::IQ3_XXS.get(usize::from(block[2 + 2 * n + i])));
            let fields = u32_at(block, 66 + n / 4 * 4);
            let scale = f16_at(block, 0) * (2 * (fields >> 28) + 1) as f32 / 4.0;
            expand_point(first | second << 4, even_signs(fields >> (n % 4 * 7)), &IQ3_XXS_LEVELS, scale, out);
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        if const { I::PERMUTES_BYTES } {
            return registers::iq3_xxs(isa, block, sink);
        }
        let mut quarters = Lookups::<_, _, 64>::new(&codebooks::IQ3_XXS, isa.ints(0));
        for pair in 0..4 {
            let words = isa.load_transposed(block, 2 + 16 * pair);
            unroll!(j in [0, 1, 2, 3] {
                quarters.set(4 * pair + j, bytes_of(words[j]));
            });
        }
        send_with_fields(
            &quarters,
            eight_words(isa, block, 66),
            const { codes_of(IQ3_XXS_LEVELS, Self::OFFSET) },
            sink,
        );
        send_block_scale(isa, block, 0.25, sink);
    }
}

/// The scale `d`; for each 4 values an index byte, then a ninth index bit; a sign for each; a nibble of scale for each
/// 32.
pub struct IQ3_S;

impl Format for IQ3_S {
    const TYPE: TensorType = TensorType::IQ3_S;
    const MAX_CODE: usize = 30;
    const OFFSET: i16 = 15;

    fn dequantize(block: &[u8], out: &mut [f32]) {
        for (n, out) in out.chunks_exact_mut(8).enumerate() {
            let index = |i: usize| usize::from(block[2 + i]) | usize::from(block[66 + i / 8] >> (i % 8) & 1) << 8;
            let point = codebooks::IQ3_S.get(index(2 * n)) | codebooks::IQ3_S.get(index(2 * n + 1)) << 4;
            expand_point(point, block[74 + n], &IQ3_S_LEVELS, f16_at(block, 0) * odd_scale(&block[106..], n / 4), out);
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        if const { I::PERMUTES_BYTES } {
            return registers::iq3_s(isa, block, sink);
        }
        send_trailing_scales::<Self, I>(isa, block, sink);
        let (mut quarters, ninth_bits) =
            (Lookups::<_, _, 64>::new(&codebooks::IQ3_S, isa.ints(0)), isa.load_transposed(block, 66));
        for pair in 0..4 {
            let (low, high) = (isa.load_transposed(block, 2 + 16 * pair), ninth_bits[pair / 2] >> (pair % 2 * 16));
            unroll!(j in [0, 1, 2, 3] {
                quarters.set(4 * pair + j, four!(|n| wide_index(low[j], n, high, 4 * j + n)));
            });
        }
        send_signed(&quarters, eight_words(isa, block, 74), const { codes_of(IQ3_S_LEVELS, Self::OFFSET) }, sink);
        send_block_scale(isa, block, 1.0, sink);
    }
}

/// Copies bit `from` of `flags` to the top bit of every nibble.
#[inline(always)]
fn flag_to_nibbles<V: Ints>(flags: V, from: usize) -> V {
    let bit = flags.splat(0x0101_0101 << (from % 8));
    (flags.broadcast_byte(from / 8) & bit).equal_bytes(bit).mask(0x8888_8888)
}

/// A block's points. The arguments are those of [`registers::send_iq1`].
#[inline(always)]
fn iq1_points<V: Ints>(low: [V; 8], fields: [V; 4], stride: usize) -> Lookups<'static, V, 2048, 32> {
    let mut points = Lookups::new(&codebooks::IQ1, low[0]);
    for (group, low) in low.into_iter().enumerate() {
        let fields = fields[group / 2] >> (group % 2 * 16);
        points.set(group, four!(|n| wide_index(low, n, fields, stride * n)));
    }
    points
}

/// The scale `d`, an index byte for each 8 values, then 16 bits for each 32: four times three index bits, a three-bit
/// scale, and the sign of the shift.
pub struct IQ1_S;

impl Format for IQ1_S {
    const TYPE: TensorType = TensorType::IQ1_S;
    const MAX_CODE: usize = 18;
    const OFFSET: i16 = 9;

    fn dequantize(block: &[u8], out: &mut [f32]) {
        for (n, out) in out.chunks_exact_mut(8).enumerate() {
            let fields = u16_at(block, 34 + n / 4 * 2);
            let index = usize::from(block[2 + n]) | usize::from(fields >> (n % 4 * 3) & 7) << 8;
            let scale = f16_at(block, 0) * f32::from(2 * (fields >> 12 & 7) + 1) / 8.0;
            expand_point(codebooks::IQ1.get(index), (fields >> 15) as u8 * 0xFF, &IQ1_LEVELS, scale, out);
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        let (low, words) = (eight_words(isa, block, 2), isa.load_transposed(block, 34));
        unroll!(quad in [0, 1] {
            let tops = four!(|g| words[2 * quad + g / 2] << (16 - g % 2 * 16));
            sink.scales(quad, top_nibble_scales(four!(|g| tops[g].mask(0x7000_0000))));
        });
        if const { I::PERMUTES_BYTES } {
            registers::send_iq1(low, words, 3, [15; 4], sink);
        } else {
            let points = iq1_points(low, words, 3);
            for (pair, fields) in words.into_iter().enumerate() {
                unroll!(g in [0, 1] {
                    let (group, shift) = (2 * pair + g, flag_to_nibbles(fields, 16 * g + 15));
                    send(four!(|n| points.get(4 * group + n) | shift), const { codes_of(IQ1_LEVELS, Self::OFFSET) }, group, sink);
                });
            }
        }
        send_block_scale(isa, block, 0.125, sink);
    }
}

/// For each 8 values an index byte, then a nibble (three index bits, the sign of the shift); then four times 16 bits,
/// each with four three-bit scales and a quarter of `d`.
pub struct IQ1_M;

impl Format for IQ1_M {
    const TYPE: TensorType = TensorType::IQ1_M;
    const MAX_CODE: usize = 18;
    const OFFSET: i16 = 9;
    const GROUP: usize = 16;

    fn dequantize(block: &[u8], out: &mut [f32]) {
        let d = (0..4).fold(0, |bits, i| bits | u16_at(block, 48 + 2 * i) >> 12 << (4 * i));
        for (n, out) in out.chunks_exact_mut(8).enumerate() {
            let fields = block[32 + n / 2] >> (n % 2 * 4) & 15;
            let index = usize::from(block[n]) | usize::from(fields & 7) << 8;
            let scale = 2 * (u16_at(block, 48 + n / 8 * 2) >> (n / 2 % 4 * 3) & 7) + 1;
            let scale = f16_at(&d.to_le_bytes(), 0) * f32::from(scale) / 8.0;
            expand_point(codebooks::IQ1.get(index), (fields >> 3) * 0xFF, &IQ1_LEVELS, scale, out);
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        let tail = [word::<Self, I>(isa, block, 48), word::<Self, I>(isa, block, 52)];
        unroll!(quad in [0, 1, 2, 3] {
            let packed = tail[quad / 2] >> (quad % 2 * 16);
            let pairs = packed.mask(0x3F) | (packed << 10).mask(0x003F_0000);
            sink.scales(quad, odd((pairs | pairs << 5).mask(0x0707_0707)));
        });
        let (low, words) = (eight_words(isa, block, 0), isa.load_transposed(block, 32));
        if const { I::PERMUTES_BYTES } {
            registers::send_iq1(low, words, 4, [3, 7, 11, 15], sink);
        } else {
            let points = iq1_points(low, words, 4);
            for (pair, fields) in words.into_iter().enumerate() {
                unroll!(g in [0, 1] {
                    let group = 2 * pair + g;
                    let points = four!(|n| points.get(4 * group + n) | flag_to_nibbles(fields, 16 * g + 4 * n + 3));
                    send(points, const { codes_of(IQ1_LEVELS, Self::OFFSET) }, group, sink);
                });
            }
        }
        let d = (tail[0] >> 12).mask(0x000F_000F) | (tail[1] >> 4).mask(0x0F00_0F00);
        sink.block_scales(0, [(d | d >> 12).unpack_f16()[0] * isa.floats(0.125); 2]);
    }
}
