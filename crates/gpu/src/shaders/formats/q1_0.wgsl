// A scale `d`, then 128 bits. A set bit is `d`, and a clear one `-d`.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 8u * BLOCK_BYTES;
    let nibbles = (vec4u(u16_at(block + 2u + run % 8u * 2u)) >> vec4u(0u, 4u, 8u, 12u)) & vec4u(15u);
    // The product puts bit i of each four at the start of byte i.
    return centered(bits(nibbles * 0x00204081u, 0u, 1u, 1u), f16_at(block), 1.0);
}
