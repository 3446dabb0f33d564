// Dequantization. A *run* is 16 consecutive values, and `d` and `dmin` are a block's scales, as in ggml. Each format
// defines `fn unpack(row: u32, run: u32) -> Run`, which gives values 16 * run and the 15 after it of the row that
// starts at the byte `row`. BLOCK_BYTES is the size of the format's block.

// Two views of one buffer. The second gives a wide load to the formats whose blocks are aligned for it.
@group(0) @binding(0) var<storage> words: array<u32>;
@group(0) @binding(1) var<storage> quads: array<vec4u>;

// Sixteen values, each `scale * code + offset`.
struct Run {
    codes: mat4x4f,
    scale: f32,
    offset: f32,
}

fn values_of(run: Run) -> mat4x4f {
    let offset = vec4f(run.offset);
    return run.codes * run.scale + mat4x4f(offset, offset, offset, offset);
}

fn byte_at(at: u32) -> u32 {
    return (words[at / 4u] >> (at % 4u * 8u)) & 0xFFu;
}

// `at` is even.
fn u16_at(at: u32) -> u32 {
    return (words[at / 4u] >> (at % 4u * 8u)) & 0xFFFFu;
}

fn f16_at(at: u32) -> f32 {
    return unpack2x16float(u16_at(at)).x;
}

// Sixteen bytes from any address. It reads one word past them, for which buffers leave room.
fn bytes_at(at: u32) -> vec4u {
    let first = at / 4u;
    let low = vec4u(words[first], words[first + 1u], words[first + 2u], words[first + 3u]);
    let high = vec4u(low.yzw, words[first + 4u]);
    let shift = at % 4u * 8u;
    // In two steps, because a shift by 32 does nothing.
    return (low >> vec4u(shift)) | ((high << vec4u(31u - shift)) << vec4u(1u));
}

// From each of sixteen bytes, `count` bits starting at bit `first`, moved to bit `to`.
fn bits(bytes: vec4u, first: u32, count: u32, to: u32) -> vec4u {
    return ((bytes >> vec4u(first)) & vec4u(((1u << count) - 1u) * 0x01010101u)) << vec4u(to);
}

fn four_bytes(word: u32) -> vec4u {
    return (vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(0xFFu);
}

fn floats(bytes: vec4u) -> mat4x4f {
    return mat4x4f(
        vec4f(four_bytes(bytes.x)), vec4f(four_bytes(bytes.y)), vec4f(four_bytes(bytes.z)), vec4f(four_bytes(bytes.w)),
    );
}

// The run whose values are `scale * (code - middle)`.
fn centered(codes: vec4u, scale: f32, middle: f32) -> Run {
    return Run(floats(codes), scale, -middle * scale);
}
