// 64 bytes of two-bit codes, laid out as in Q2_K, then `d`.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 16u * BLOCK_BYTES;
    let group = run % 16u;
    let codes = bits(bytes_at(block + group / 8u * 32u + group % 2u * 16u), group / 2u % 4u * 2u, 2u, 0u);
    return centered(codes, f16_at(block + 64u), 1.0);
}
