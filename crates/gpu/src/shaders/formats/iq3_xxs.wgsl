// The scale `d`, an index byte for each 4 values, then for each 32 a word of signs and scale as in IQ2_XXS.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 16u * BLOCK_BYTES;
    let fields = u32_at(block + 66u + run / 2u % 8u * 4u);
    let signs = even_signs(vec2u(fields) >> (vec2u(0u, 7u) + run % 2u * 14u));
    let scale = f16_at(block) * f32(2u * (fields >> 28u) + 1u) * 0.25;
    return with_signs(four_points(four_bytes(u32_at(block + 2u + run % 16u * 4u))), signs, scale);
}
