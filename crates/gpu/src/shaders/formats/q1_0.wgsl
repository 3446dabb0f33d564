// A scale `d`, then 128 bits. A set bit is `d`, and a clear one `-d`.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 8u * BLOCK_BYTES;
    return centered(2u * spread_bits(u16_at(block + 2u + run % 8u * 2u)), f16_at(block), 1.0);
}
