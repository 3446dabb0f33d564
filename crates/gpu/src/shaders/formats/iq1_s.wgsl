// The scale `d`, an index byte for each 8 values, then 16 bits for each 32: four times three index bits, a three-bit
// scale, and the sign of the shift.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 16u * BLOCK_BYTES;
    let group = run % 16u;
    let fields = u16_at(block + 34u + group / 2u * 2u);
    let high = (vec2u(fields) >> (vec2u(0u, 3u) + group % 2u * 6u)) & vec2u(7u);
    let indices = two_bytes(u16_at(block + 2u + 2u * group)) | (high << vec2u(8u));
    return shifted_points(indices, vec2u(fields >> 15u), f16_at(block) * f32(2u * ((fields >> 12u) & 7u) + 1u));
}
