// 32 bytes of third bits, 64 of low bits, 12 that hold a six-bit scale (plus 32) for each run, and `d`.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 16u * BLOCK_BYTES;
    let group = run % 16u;
    let side = block + group % 2u * 16u;
    let codes = bits(bytes_at(side + 32u + group / 8u * 32u), group / 2u % 4u * 2u, 2u, 0u)
        | bits(bytes_at(side), group / 2u, 1u, 2u);
    let low = (byte_at(block + 96u + group % 8u) >> (group / 8u * 4u)) & 15u;
    let high = (byte_at(block + 104u + group % 4u) >> (group / 4u * 2u)) & 3u;
    return centered(codes, f16_at(block + 108u) * (f32(low | (high << 4u)) - 32.0), 4.0);
}
