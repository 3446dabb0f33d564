// The IQ1, IQ2 and IQ3 formats take four or eight values at a time from a codebook, which has a byte for each value.

@bind var<storage> codebook: array<u32>;

fn two_points(indices: vec2u) -> vec4u {
    let at = 2u * indices;
    return vec4u(codebook[at.x], codebook[at.x + 1u], codebook[at.y], codebook[at.y + 1u]);
}

fn four_points(indices: vec4u) -> vec4u {
    return vec4u(codebook[indices.x], codebook[indices.y], codebook[indices.z], codebook[indices.w]);
}

fn two_bytes(pair: u32) -> vec2u {
    return vec2u(pair & 0xFFu, pair >> 8u);
}

// No magnitude is zero, so negating a byte carries nothing into the next.
fn with_signs(magnitudes: vec4u, signs: u32, scale: f32) -> Run {
    let ones = spread_bits(signs);
    return Run((magnitudes ^ (ones * 0xFFu)) + ones, scale, 0.0);
}

// Sixteen signs from the low seven bits of two fields. Each eighth makes the number of signs even.
fn even_signs(fields: vec2u) -> u32 {
    let seven = fields & vec2u(127u);
    let eight = seven | ((countOneBits(seven) & vec2u(1u)) << vec2u(7u));
    return eight.x | (eight.y << 8u);
}

// The odd number that nibble `index` from `at` stands for.
fn odd_scale(at: u32, index: u32) -> f32 {
    return f32(((byte_at(at + index / 2u) >> (index % 2u * 4u)) & 15u) * 2u + 1u);
}

// IQ1's points hold 0, 8 and 16 for -1, 0 and 1. Each point is shifted up by an eighth, or down if its flag is set.
fn shifted_points(indices: vec2u, down: vec2u, scale: f32) -> Run {
    let shifts = (vec2u(1u) - down) * 0x02020202u;
    return centered(two_points(indices) + shifts.xxyy, scale * 0.125, 9.0);
}
