// Bytes with a sign, four bits of exponent with a bias of 7, and three of mantissa. A magnitude of 0x7F is NaN.

fn four_values(word: u32) -> vec4f {
    let bytes = four_bytes(word);
    let size = bytes & vec4u(0x7Fu);
    let normal = select((size + vec4u(120u << 3u)) << vec4u(20u), vec4u(0x7FC00000u), size == vec4u(0x7Fu));
    let magnitude = select(normal, bitcast<vec4u>(vec4f(size) * 0.001953125), size < vec4u(8u));
    return bitcast<vec4f>(magnitude | ((bytes ^ size) << vec4u(24u)));
}

fn unpack(row: u32, run: u32) -> Run {
    let bytes = quads[row / 16u + run];
    return mat4x4f(four_values(bytes.x), four_values(bytes.y), four_values(bytes.z), four_values(bytes.w));
}
