// The scale `d`, the high two and then the low four bits of a scale (plus 32) for each 32 values, and their nibbles.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 16u * BLOCK_BYTES;
    let group = run / 2u % 8u;
    let low = (words[block / 4u + 1u] >> (4u * group)) & 15u;
    let high = (u16_at(block + 2u) >> (2u * group)) & 3u;
    return levels(IQ4_LEVELS, block + 8u + 16u * group, run % 2u, f16_at(block) * (f32(low | (high << 4u)) - 32.0));
}
