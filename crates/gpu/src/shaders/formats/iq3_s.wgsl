// The scale `d`; for each 4 values an index byte, then a ninth index bit; a sign for each value; a nibble of scale for
// each 32.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 16u * BLOCK_BYTES;
    let group = run % 16u;
    let high = (vec4u(byte_at(block + 66u + group / 2u)) >> (vec4u(0u, 1u, 2u, 3u) + group % 2u * 4u)) & vec4u(1u);
    let indices = four_bytes(u32_at(block + 2u + 4u * group)) | (high << vec4u(8u));
    let scale = f16_at(block) * odd_scale(block + 106u, group / 2u);
    return with_signs(four_points(indices), u16_at(block + 74u + 2u * group), scale);
}
