// An unsigned eight-bit float scale for each run, then eight bytes of four-bit floats for each, low nibbles first.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 4u * BLOCK_BYTES;
    let at = block / 4u + 1u + run % 4u * 2u;
    let packed = vec2u(words[at], words[at + 1u]);
    let scale = byte_at(block + run % 4u);
    let exponent = (scale >> 3u) & 15u;
    let units = select((8u + (scale & 7u)) << (max(exponent, 1u) - 1u), scale & 7u, exponent == 0u);
    let nibbles = bits(vec4u(packed, packed >> vec2u(4u)), 0u, 4u, 0u);
    return look_up(FP4_LEVELS, nibbles, f32(select(units, 0u, scale == 0x7Fu)) * 0.0009765625);
}
