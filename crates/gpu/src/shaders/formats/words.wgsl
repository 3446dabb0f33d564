// Reading blocks that may start at any address.

@bind var<storage> words: array<u32>;

fn byte_at(at: u32) -> u32 {
    return (words[at / 4u] >> (at % 4u * 8u)) & 0xFFu;
}

// Here and in the next two, `at` is even.
fn u16_at(at: u32) -> u32 {
    return (words[at / 4u] >> (at % 4u * 8u)) & 0xFFFFu;
}

fn u32_at(at: u32) -> u32 {
    return u16_at(at) | (u16_at(at + 2u) << 16u);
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
