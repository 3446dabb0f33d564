"""Unpacking in Triton. The layouts are those of the GPU shaders, which also work on runs of 16 values.

An unpacker is given a pointer to each run's block, the run's number in its row, and the lanes 0 to 15.
They broadcast to `[rows, runs, 16]`, so a scale is loaded once for its run and codes are loaded side by side.
"""

# mypy: ignore-errors
# (Triton reads annotations as its own types, so these functions cannot have Python's.)

import triton
import triton.language as tl

RUN = 16
KINDS = (
    "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 Q1_0 Q2_0 F8_E4M3"
    " IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 NVFP4"
)


@triton.jit
def _byte(at):
    return tl.load(at).to(tl.int32)


@triton.jit
def _signed_byte(at):
    return tl.load(at).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def _short(at):
    return tl.load(at.to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def _half(at):
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _bits(at, first, COUNT: tl.constexpr):
    return (_byte(at) >> first) & ((1 << COUNT) - 1)


@triton.jit
def _nibbles(block, run, lane, FIVE: tl.constexpr, MIN: tl.constexpr, BLOCK_BYTES: tl.constexpr):
    codes = _bits(block + (BLOCK_BYTES - 16) + lane, run % 2 * 4, 4)
    if FIVE:
        codes |= _bits(block + (BLOCK_BYTES - 20) + run % 2 * 2 + lane // 8, lane % 8, 1) << 4
    if MIN:
        values = _half(block) * codes + _half(block + 2)
    elif FIVE:
        values = _half(block) * (codes - 16)
    else:
        values = _half(block) * (codes - 8)
    return values


@triton.jit
def _q2_k(block, group, lane):
    codes = _bits(block + 16 + group // 8 * 32 + group % 2 * 16 + lane, group // 2 % 4 * 2, 2)
    scales = _byte(block + group)
    return _half(block + 80) * (scales & 15) * codes - _half(block + 82) * (scales >> 4)


@triton.jit
def _q3_k(block, group, lane):
    side = block + group % 2 * 16 + lane
    codes = _bits(side + 32 + group // 8 * 32, group // 2 % 4 * 2, 2) | (_bits(side, group // 2, 1) << 2)
    scale = _bits(block + 96 + group % 8, group // 8 * 4, 4) | (_bits(block + 104 + group % 4, group // 4 * 2, 2) << 4)
    return _half(block + 108) * (scale - 32) * (codes - 4)


@triton.jit
def _q4_k(block, run, lane, FIVE: tl.constexpr, BLOCK_BYTES: tl.constexpr):
    group = run // 2 % 8
    side = block + run % 2 * 16 + lane
    codes = _bits(side + (BLOCK_BYTES - 128) + group // 2 * 32, group % 2 * 4, 4)
    if FIVE:
        codes |= _bits(side + 16, group, 1) << 4
    a, b, c = _byte(block + 4 + group % 4), _byte(block + 8 + group % 4), _byte(block + 12 + group % 4)
    scale = tl.where(group < 4, a & 63, (c & 15) | (a >> 6 << 4))
    minimum = tl.where(group < 4, b & 63, (c >> 4) | (b >> 6 << 4))
    return _half(block) * scale * codes - _half(block + 2) * minimum


@triton.jit
def _q6_k(block, group, lane):
    low = _bits(block + group // 8 * 64 + group % 4 * 16 + lane, group // 4 % 2 * 4, 4)
    high = _bits(block + 128 + group // 8 * 32 + group % 2 * 16 + lane, group // 2 % 4 * 2, 2)
    return _half(block + 208) * _signed_byte(block + 192 + group) * ((low | (high << 4)) - 32)


@triton.jit
def _iq4_levels(at, run):
    """The sixteen levels are the bytes of four words, each plus 128. The last two words are negative as int32."""
    codes = _bits(at, run % 2 * 4, 4)
    odd = (codes & 4) != 0
    word = tl.where(codes < 8, tl.where(odd, 0x766A5D4F, 0x3F2D1801), tl.where(odd, -0x0E263A4B, -0x5966727F))
    return ((word >> (codes % 4 * 8)) & 255) - 128


@triton.jit
def _iq4_xs(block, run, lane):
    group = run // 2 % 8
    scale = _bits(block + 4 + group // 2, group % 2 * 4, 4) | (_bits(block + 2 + group // 4, group % 4 * 2, 2) << 4)
    return _half(block) * (scale - 32) * _iq4_levels(block + 8 + 16 * group + lane, run)


@triton.jit
def _e2m1_doubled(codes):
    """Twice the values of a four-bit float: 0, 1, 2, 3, 4, 6, 8, 12 and their negatives."""
    size = codes & 7
    size = tl.where(size < 4, size, (4 + 2 * (size & 1)) * ((size >> 1) - 1))
    return tl.where(codes < 8, size, -size)


@triton.jit
def _mxfp4(block, run, lane):
    exponent = _byte(block)
    step = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23).to(tl.float32, bitcast=True)
    return step * _e2m1_doubled(_bits(block + 1 + lane, run % 2 * 4, 4))


@triton.jit
def _nvfp4(block, group, lane):
    step = _byte(block + group)
    exponent, mantissa = (step >> 3) & 15, step & 7
    units = tl.where(step == 0x7F, 0, tl.where(exponent == 0, mantissa, (8 + mantissa) << exponent >> 1))
    codes = _bits(block + 4 + 8 * group + lane % 8, lane // 8 * 4, 4)
    return units.to(tl.float32) * 0.0009765625 * _e2m1_doubled(codes)


@triton.jit
def _tq1_0(block, group, lane):
    """A byte is a fraction whose digits in base 3 are codes: five each in 32 and in 16 bytes, then four each in 4."""
    place = tl.where(group < 10, group % 2 * 16 + lane, tl.where(group < 15, 32 + lane, 48 + lane % 4))
    digit = tl.where(group < 10, group // 2, tl.where(group < 15, group - 10, lane // 4))
    power_of_three = (1 + 2 * (digit & 1)) * (1 + 4 * (digit & 2)) * (1 + 20 * (digit & 4))
    fraction = (_byte(block + place) * power_of_three) & 255
    return _half(block + 52) * ((fraction * 3 >> 8) - 1)


@triton.jit
def _tq2_0(block, group, lane):
    return _half(block + 64) * (_bits(block + group // 8 * 32 + group % 2 * 16 + lane, group // 2 % 4 * 2, 2) - 1)


# In the codebook formats, `octet` counts a block's sets of eight values. A point of the codebook is eight levels, or in
# the IQ3 formats four.


@triton.jit
def _signed(levels, signs, lane):
    return tl.where(((signs >> (lane % 8)) & 1) == 0, levels, -levels)


@triton.jit
def _even_signs(bits):
    """The low seven bits, and an eighth that makes the number of ones even."""
    seven = bits & 127
    parity = seven ^ (seven >> 4)
    parity ^= parity >> 2
    return seven | (((parity ^ (parity >> 1)) & 1) << 7)


@triton.jit
def _odd_scale(scales, index):
    return 2 * _bits(scales + index // 2, index % 2 * 4, 4) + 1


@triton.jit
def _xxs_values(levels, step, word, octet, lane):
    """`word` points at four times seven signs and a scale."""
    low, high = _short(word), _short(word + 2)
    signs = _even_signs((low | ((high & 0xFFF) << 16)) >> (octet % 4 * 7))
    return step * (2 * (high >> 12) + 1) * _signed(levels, signs, lane)


@triton.jit
def _iq2_xxs(block, codebook, group, lane):
    octet, part = 2 * group + lane // 8, block + 2 + group // 2 * 8
    levels = _signed_byte(codebook + _byte(part + octet % 4) * 8 + lane % 8)
    return _xxs_values(levels, _half(block) * 0.125, part + 4, octet, lane)


@triton.jit
def _iq2_xs(block, codebook, group, lane):
    fields = _short(block + 2 + 2 * (2 * group + lane // 8))
    levels = _signed_byte(codebook + (fields & 511) * 8 + lane % 8)
    return _half(block) * 0.125 * _odd_scale(block + 66, group) * _signed(levels, _even_signs(fields >> 9), lane)


@triton.jit
def _iq2_s(block, codebook, group, lane):
    octet = 2 * group + lane // 8
    point = _byte(block + 2 + octet) | (_bits(block + 66 + group // 2, octet % 4 * 2, 2) << 8)
    levels = _signed_byte(codebook + point * 8 + lane % 8)
    return _half(block) * 0.125 * _odd_scale(block + 74, group) * _signed(levels, _byte(block + 34 + octet), lane)


@triton.jit
def _iq3_xxs(block, codebook, group, lane):
    levels = _signed_byte(codebook + _byte(block + 2 + 4 * group + lane // 4) * 4 + lane % 4)
    return _xxs_values(levels, _half(block) * 0.25, block + 66 + group // 2 * 4, 2 * group + lane // 8, lane)


@triton.jit
def _iq3_s(block, codebook, group, lane):
    quartet = 4 * group + lane // 4
    point = _byte(block + 2 + quartet) | (_bits(block + 66 + group // 2, quartet % 8, 1) << 8)
    levels, signs = _signed_byte(codebook + point * 4 + lane % 4), _byte(block + 74 + 2 * group + lane // 8)
    return _half(block) * _odd_scale(block + 106, group // 2) * _signed(levels, signs, lane)


@triton.jit
def _iq1_values(codebook, point, is_lowered, step, scale, lane):
    """The codebook's levels are -8, 0 and 8, each raised by one. A point may have them lowered by one instead."""
    return step * 0.125 * (2 * (scale & 7) + 1) * (_signed_byte(codebook + point * 8 + lane % 8) - 2 * is_lowered)


@triton.jit
def _iq1_s(block, codebook, group, lane):
    octet, fields = 2 * group + lane // 8, _short(block + 34 + group // 2 * 2)
    point = _byte(block + 2 + octet) | (((fields >> (octet % 4 * 3)) & 7) << 8)
    return _iq1_values(codebook, point, fields >> 15, _half(block), fields >> 12, lane)


@triton.jit
def _iq1_m(block, codebook, group, lane):
    """The block's float16 step is spread over the top nibbles of its four words of scales."""
    low = (_byte(block + 49) >> 4) | (_byte(block + 51) & 0xF0)
    high = (_byte(block + 53) >> 4) | (_byte(block + 55) & 0xF0)
    step = (low | (high << 8)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    fields = _bits(block + 32 + group, lane // 8 * 4, 4)
    point = _byte(block + 2 * group + lane // 8) | ((fields & 7) << 8)
    return _iq1_values(codebook, point, fields >> 3, step, _short(block + 48 + group // 4 * 2) >> (group % 4 * 3), lane)


@triton.jit
def _q1_0(block, run, lane):
    return _half(block) * (2 * _bits(block + 2 + run % 8 * 2 + lane // 8, lane % 8, 1) - 1)


@triton.jit
def _q2_0(block, run, lane):
    return _half(block) * (_bits(block + 2 + run % 4 * 4 + lane // 4, lane % 4 * 2, 2) - 1)


@triton.jit
def _f8_e4m3(at):
    """From the bits, because Triton has this type only on newer cards."""
    code = _byte(at)
    size = code & 127
    normal = tl.where(size == 127, 0x7FC00000, (size + (120 << 3)) << 20).to(tl.float32, bitcast=True)
    magnitude = tl.where(size < 8, size.to(tl.float32) * 0.001953125, normal)
    return tl.where(code < 128, magnitude, -magnitude)


@triton.jit
def unpack(starts, codebook, runs, KIND: tl.constexpr, BLOCK_BYTES: tl.constexpr):
    """The float32 `[rows, runs, 16]` of some runs of the rows that start at these pointers."""
    row, run, lane = starts[:, None, None], runs[None, :, None], tl.arange(0, 16)[None, None, :]
    # The block, if blocks have 32 values and if they have 256.
    small, large = row + run // 2 * BLOCK_BYTES, row + run // 16 * BLOCK_BYTES
    if KIND == "F32":
        values = tl.load(row.to(tl.pointer_type(tl.float32)) + run * 16 + lane)
    elif KIND == "F16":
        values = tl.load(row.to(tl.pointer_type(tl.float16)) + run * 16 + lane).to(tl.float32)
    elif KIND == "BF16":
        upper = tl.load(row.to(tl.pointer_type(tl.int16)) + run * 16 + lane)
        values = (upper.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif KIND == "Q4_0":
        values = _nibbles(small, run, lane, False, False, BLOCK_BYTES)
    elif KIND == "Q4_1":
        values = _nibbles(small, run, lane, False, True, BLOCK_BYTES)
    elif KIND == "Q5_0":
        values = _nibbles(small, run, lane, True, False, BLOCK_BYTES)
    elif KIND == "Q5_1":
        values = _nibbles(small, run, lane, True, True, BLOCK_BYTES)
    elif KIND == "Q8_0":
        values = _half(small) * _signed_byte(small + 2 + run % 2 * 16 + lane)
    elif KIND == "Q2_K":
        values = _q2_k(large, run % 16, lane)
    elif KIND == "Q3_K":
        values = _q3_k(large, run % 16, lane)
    elif KIND == "Q4_K":
        values = _q4_k(large, run, lane, False, BLOCK_BYTES)
    elif KIND == "Q5_K":
        values = _q4_k(large, run, lane, True, BLOCK_BYTES)
    elif KIND == "Q6_K":
        values = _q6_k(large, run % 16, lane)
    elif KIND == "IQ4_NL":
        values = _half(small) * _iq4_levels(small + 2 + lane, run)
    elif KIND == "IQ4_XS":
        values = _iq4_xs(large, run, lane)
    elif KIND == "Q1_0":
        values = _q1_0(row + run // 8 * BLOCK_BYTES, run, lane)
    elif KIND == "Q2_0":
        values = _q2_0(row + run // 4 * BLOCK_BYTES, run, lane)
    elif KIND == "F8_E4M3":
        values = _f8_e4m3(row + run * 16 + lane)
    elif KIND == "IQ1_S":
        values = _iq1_s(large, codebook, run % 16, lane)
    elif KIND == "IQ1_M":
        values = _iq1_m(large, codebook, run % 16, lane)
    elif KIND == "IQ2_XXS":
        values = _iq2_xxs(large, codebook, run % 16, lane)
    elif KIND == "IQ2_XS":
        values = _iq2_xs(large, codebook, run % 16, lane)
    elif KIND == "IQ2_S":
        values = _iq2_s(large, codebook, run % 16, lane)
    elif KIND == "IQ3_XXS":
        values = _iq3_xxs(large, codebook, run % 16, lane)
    elif KIND == "IQ3_S":
        values = _iq3_s(large, codebook, run % 16, lane)
    elif KIND == "TQ1_0":
        values = _tq1_0(large, run % 16, lane)
    elif KIND == "TQ2_0":
        values = _tq2_0(large, run % 16, lane)
    elif KIND == "NVFP4":
        values = _nvfp4(row + run // 4 * BLOCK_BYTES, run % 4, lane)
    else:
        tl.static_assert(KIND == "MXFP4")
        values = _mxfp4(small, run, lane)
    return values
