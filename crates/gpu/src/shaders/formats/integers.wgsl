// The run of a quantized format: sixteen signed bytes, each standing for `scale * code + offset`.

struct Run {
    codes: vec4u,
    scale: f32,
    offset: f32,
}

fn signed_bytes(word: u32) -> vec4f {
    return vec4f(bitcast<vec4i>(vec4u(word) << vec4u(24u, 16u, 8u, 0u)) >> vec4u(24u));
}

fn codes_of(run: Run) -> mat4x4f {
    let codes = run.codes;
    return mat4x4f(signed_bytes(codes.x), signed_bytes(codes.y), signed_bytes(codes.z), signed_bytes(codes.w));
}

fn values_of(run: Run) -> mat4x4f {
    let offset = vec4f(run.offset);
    return codes_of(run) * run.scale + mat4x4f(offset, offset, offset, offset);
}

// The run whose values are `scale * (code - middle)`.
fn centered(codes: vec4u, scale: f32, middle: f32) -> Run {
    return Run(codes, scale, -middle * scale);
}
