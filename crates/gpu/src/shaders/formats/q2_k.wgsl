// 16 bytes with a scale and a min for each run, 64 bytes of codes, `d` and `dmin`.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 16u * BLOCK_BYTES;
    let group = run % 16u;
    let codes = bits(bytes_at(block + 16u + group / 8u * 32u + group % 2u * 16u), group / 2u % 4u * 2u, 2u, 0u);
    let scales = byte_at(block + group);
    return Run(codes, f16_at(block + 80u) * f32(scales & 15u), -f16_at(block + 82u) * f32(scales >> 4u));
}
