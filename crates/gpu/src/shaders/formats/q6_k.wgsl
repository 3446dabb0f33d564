// 128 bytes of low nibbles, 64 of high bit pairs, a signed byte of scale for each run, and `d`.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 16u * BLOCK_BYTES;
    let group = run % 16u;
    let codes = bits(bytes_at(block + group / 8u * 64u + group % 4u * 16u), group / 4u % 2u * 4u, 4u, 0u)
        | bits(bytes_at(block + 128u + group / 8u * 32u + group % 2u * 16u), group / 2u % 4u * 2u, 2u, 4u);
    return centered(codes, f16_at(block + 208u) * (f32(byte_at(block + 192u + group) ^ 128u) - 128.0), 32.0);
}
