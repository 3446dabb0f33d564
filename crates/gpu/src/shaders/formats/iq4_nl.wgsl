// A scale `d` and 16 bytes of nibbles.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 2u * BLOCK_BYTES;
    return levels(IQ4_LEVELS, block + 2u, run % 2u, f16_at(block));
}
