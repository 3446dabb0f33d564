// Q4_0, Q4_1, Q5_0 and Q5_1: a scale `d`; if HAS_MIN, a minimum; if HAS_HIGH_BIT, 32 fifth bits; then 16 bytes of
// nibbles.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 2u * BLOCK_BYTES;
    let side = run % 2u;
    var codes = bits(bytes_at(block + BLOCK_BYTES - 16u), 4u * side, 4u, 0u);
    if HAS_HIGH_BIT {
        codes |= spread_bits(u16_at(block + BLOCK_BYTES - 20u + 2u * side)) << vec4u(4u);
    }
    if HAS_MIN {
        return Run(codes, f16_at(block), f16_at(block + 2u));
    }
    return centered(codes, f16_at(block), select(8.0, 16.0, HAS_HIGH_BIT));
}
