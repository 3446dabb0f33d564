// The scale `d`, then for each 32 values four index bytes and a word with four times seven signs and a scale.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 16u * BLOCK_BYTES;
    let group = block + 2u + run / 2u % 8u * 8u;
    let fields = u32_at(group + 4u);
    let signs = even_signs(vec2u(fields) >> (vec2u(0u, 7u) + run % 2u * 14u));
    let scale = f16_at(block) * f32(2u * (fields >> 28u) + 1u) * 0.125;
    return with_signs(two_points(two_bytes(u16_at(group + run % 2u * 2u))), signs, scale);
}
