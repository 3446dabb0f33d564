// Writes all tokens' keys and values to the KV cache, in a type of BITS bits a value. Each lane makes one whole
// word, so that no two write to the same one.
//
// With `pairs`, the keys go through RoPE on their way, and so do the queries if they have `heads`. The grid has a row
// for the keys, one for the values and one for the queries.

struct Parameters {
    kv_heads: u32,
    key_bytes: u32,
    value_bytes: u32,
    ratio: u32,
    tokens: u32,
    head_dim: u32,
    value_dim: u32,
    heads: u32,
    pairs: u32,
    adjacent: u32,
}

var<immediate> p: Parameters;
@bind var<storage> keys: array<f32>;
@bind var<storage> values: array<f32>;
@bind var<storage, read_write> pages: array<u32>;

// Value `at` of a row, which is one head of one token.
fn source(is_value: bool, row: u32, at: u32) -> f32 {
    if at >= select(p.head_dim, p.value_dim, is_value) {
        return 0.0;
    }
    if is_value {
        return values[row * p.value_dim + at];
    }
    if at >= 2u * p.pairs {
        return keys[row * p.head_dim + at];
    }
    let pair = select(at % p.pairs, at / 2u, p.adjacent != 0u);
    let places = places_of(pair);
    let both = rotate(vec2f(keys[row * p.head_dim + places.x], keys[row * p.head_dim + places.y]), row / p.kv_heads, pair);
    return select(both.y, both.x, at == places.x);
}

// Some devices convert by truncating, so the value is first rounded to the nearest with eleven significant bits.
fn to_half(x: f32) -> u32 {
    let exact = bitcast<u32>(clamp(x, -65504.0, 65504.0));
    let rounded = (exact + 0xFFFu + ((exact >> 13u) & 1u)) & 0xFFFFE000u;
    return pack2x16float(vec2f(select(bitcast<f32>(rounded), x, abs(x) < 6.1035156e-5), 0.0));
}

fn byte_code(x: f32) -> u32 {
    return u32(i32(sign(x) * floor(abs(x) + 0.5))) & 0xFFu;
}

fn nibble_code(x: f32) -> u32 {
    return min(u32(x + 8.5), 15u);
}

// Two bytes of a row.
fn encode_u16(is_value: bool, row: u32, index: u32) -> u32 {
    if BITS == 16u {
        return to_half(source(is_value, row, index));
    }
    // Q8_0 and Q4_0: a scale `d`, and then 32 codes.
    let block_u16s = 1u + 2u * BITS;
    let block = index / block_u16s * 32u;
    let end = min(block + 32u, select(p.head_dim, p.value_dim, is_value));
    if block >= end {
        return 0u;
    }
    var extreme = 0.0;
    for (var at = block; at < end; at++) {
        let x = source(is_value, row, at);
        extreme = select(extreme, x, abs(x) > abs(extreme));
    }
    let d = select(extreme / -8.0, abs(extreme) / 127.0, BITS == 8u);
    if index % block_u16s == 0u {
        return to_half(d);
    }
    let inverse = select(1.0 / d, 0.0, d == 0.0);
    var bytes = 0u;
    for (var i = 0u; i < 2u; i++) {
        let at = block + 2u * (index % block_u16s - 1u) + i;
        let x = source(is_value, row, at) * inverse;
        if BITS == 8u {
            bytes |= byte_code(x) << (8u * i);
        } else {
            bytes |= (nibble_code(x) | (nibble_code(source(is_value, row, at + 16u) * inverse) << 4u)) << (8u * i);
        }
    }
    return bytes;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if group.y == 2u {
        if at < p.tokens * p.heads * p.pairs {
            rotate_in_place(at);
        }
        return;
    }
    let is_value = group.y == 1u;
    let row_words = select(p.key_bytes, p.value_bytes, is_value) / 4u;
    if at >= p.tokens * p.kv_heads * row_words {
        return;
    }
    let row = at / row_words;
    let word = at % row_words;
    let token = row / p.kv_heads;
    if (position_of(token) + 1u) % p.ratio != 0u {
        return;
    }
    let to = row_at(token, position_of(token), row % p.kv_heads, is_value) / 4u + word;
    if BITS == 32u {
        pages[to] = bitcast<u32>(source(is_value, row, word));
    } else {
        pages[to] = encode_u16(is_value, row, 2u * word) | (encode_u16(is_value, row, 2u * word + 1u) << 16u);
    }
}
