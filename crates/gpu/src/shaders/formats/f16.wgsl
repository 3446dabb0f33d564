// F16, or BF16 if IS_BF16.

fn two_values(word: u32) -> vec2f {
    if IS_BF16 {
        return bitcast<vec2f>(vec2u(word << 16u, word & 0xFFFF0000u));
    }
    return unpack2x16float(word);
}

fn four_values(pairs: vec2u) -> vec4f {
    return vec4f(two_values(pairs.x), two_values(pairs.y));
}

fn unpack(row: u32, run: u32) -> Run {
    let a = quads[row / 16u + 2u * run];
    let b = quads[row / 16u + 2u * run + 1u];
    return mat4x4f(four_values(a.xy), four_values(a.zw), four_values(b.xy), four_values(b.zw));
}
