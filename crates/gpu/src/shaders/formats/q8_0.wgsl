// A scale `d`, then 32 signed bytes.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 2u * BLOCK_BYTES;
    return centered(bytes_at(block + 2u + run % 2u * 16u) ^ vec4u(0x80808080u), f16_at(block), 128.0);
}
