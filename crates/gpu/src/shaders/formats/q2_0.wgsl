// A scale `d`, then 64 two-bit codes in order, for -1, 0, 1 and 2 times `d`.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 4u * BLOCK_BYTES;
    let bytes = four_bytes(u32_at(block + 2u + run % 4u * 4u));
    let nibbles = bytes | (bytes << vec4u(12u));
    return centered(bits(nibbles | (nibbles << vec4u(6u)), 0u, 2u, 0u), f16_at(block), 1.0);
}
