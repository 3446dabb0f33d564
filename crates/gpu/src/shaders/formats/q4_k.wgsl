// Q4_K and Q5_K: `d`, `dmin`, 12 bytes that hold a six-bit scale and min for each 32 values; if HAS_HIGH_BIT,
// 32 bytes of fifth bits; then 128 bytes of nibbles.

fn unpack(row: u32, run: u32) -> Run {
    let block = (row + run / 16u * BLOCK_BYTES) / 16u;
    let group = run / 2u % 8u;
    let side = block + run % 2u;
    var codes = bits(quads[side + BLOCK_BYTES / 16u - 8u + group / 2u * 2u], group % 2u * 4u, 4u, 0u);
    if HAS_HIGH_BIT {
        codes |= bits(quads[side + 1u], group, 1u, 4u);
    }
    let head = quads[block];
    let bytes = head.yzw >> vec3u(group % 4u * 8u);
    let early = bytes.xy & vec2u(63u);
    let late = (vec2u(bytes.z, bytes.z >> 4u) & vec2u(15u)) | ((bytes.xy >> vec2u(2u)) & vec2u(48u));
    let scales = unpack2x16float(head.x) * vec2f(select(late, early, group < 4u));
    return Run(codes, scales.x, -scales.y);
}
