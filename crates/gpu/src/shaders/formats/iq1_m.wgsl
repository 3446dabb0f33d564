// For each 8 values an index byte, then a nibble (three index bits, the sign of the shift); then four times 16 bits,
// each with four three-bit scales and a quarter of `d`.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 16u * BLOCK_BYTES;
    let group = run % 16u;
    let tail = vec2u(words[block / 4u + 12u], words[block / 4u + 13u]);
    let quarters = ((tail.xxyy >> vec4u(12u, 28u, 12u, 28u)) & vec4u(15u)) << vec4u(0u, 4u, 8u, 12u);
    let d = unpack2x16float(quarters.x | quarters.y | quarters.z | quarters.w).x;
    let scale = (u16_at(block + 48u + group / 4u * 2u) >> (group % 4u * 3u)) & 7u;
    let fields = (vec2u(byte_at(block + 32u + group)) >> vec2u(0u, 4u)) & vec2u(15u);
    let indices = two_bytes(u16_at(block + 2u * group)) | ((fields & vec2u(7u)) << vec2u(8u));
    return shifted_points(indices, fields >> vec2u(3u), d * f32(2u * scale + 1u));
}
