// The scale `d`; for each 8 values an index byte, then a byte of signs, then two more index bits; scales as in IQ2_XS.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 16u * BLOCK_BYTES;
    let group = run % 16u;
    let high = (vec2u(byte_at(block + 66u + group / 2u)) >> (vec2u(0u, 2u) + group % 2u * 4u)) & vec2u(3u);
    let indices = two_bytes(u16_at(block + 2u + 2u * group)) | (high << vec2u(8u));
    let scale = f16_at(block) * odd_scale(block + 74u, group) * 0.125;
    return with_signs(two_points(indices), u16_at(block + 34u + 2u * group), scale);
}
