// A scale `d`, then 32 signed bytes.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 2u * BLOCK_BYTES;
    return Run(bytes_at(block + 2u + run % 2u * 16u), f16_at(block), 0.0);
}
