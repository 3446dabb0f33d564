// A power of two, as an exponent byte, and 16 bytes of four-bit floats.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 2u * BLOCK_BYTES;
    let exponent = byte_at(block);
    let d = select((exponent - 1u) << 23u, 0x00200000u << exponent, exponent < 2u);
    return levels(FP4_LEVELS, block + 1u, run % 2u, bitcast<f32>(d));
}
