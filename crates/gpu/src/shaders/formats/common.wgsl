// Dequantization. A *run* is 16 consecutive values, and `d` and `dmin` are a block's scales, as in ggml. Each format
// defines `fn unpack(row: u32, run: u32) -> Run`, which gives values 16 * run and the 15 after it of the row that
// starts at the byte `row`. BLOCK_BYTES is the size of the format's block.

// From each of sixteen bytes, `count` bits starting at bit `first`, moved to bit `to`.
fn bits(bytes: vec4u, first: u32, count: u32, to: u32) -> vec4u {
    return ((bytes >> vec4u(first)) & vec4u(((1u << count) - 1u) * 0x01010101u)) << vec4u(to);
}

// Sixteen bytes, each 0 or 1, from sixteen bits.
fn spread_bits(flags: u32) -> vec4u {
    let nibbles = (vec4u(flags) >> vec4u(0u, 4u, 8u, 12u)) & vec4u(15u);
    // The product puts bit i of each four at the start of byte i.
    return (nibbles * 0x00204081u) & vec4u(0x01010101u);
}

fn four_bytes(word: u32) -> vec4u {
    return (vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(0xFFu);
}

// A run of activations, ready to be multiplied by several runs of weights.
struct Input {
    values: mat4x4f,
    sum: f32,
    // The values rounded to signed bytes, what one of those is worth, and their sum.
    bytes: vec4u,
    step: f32,
    byte_sum: f32,
}
