// Writes all tokens' keys and values to the KV cache, in a type of BITS bits a value. Each lane makes one whole
// word, so that no two write to the same one.

struct Parameters { count: u32, kv_heads: u32, head_dim: u32, row_bytes: u32 }

var<immediate> p: Parameters;
@group(0) @binding(0) var<storage> keys: array<f32>;
@group(0) @binding(1) var<storage> values: array<f32>;
@group(0) @binding(2) var<storage> table: array<u32>;
@group(0) @binding(3) var<storage, read_write> pages: array<u32>;

fn source(is_value: u32, at: u32) -> f32 {
    if is_value == 0u {
        return keys[at];
    }
    return values[at];
}

fn to_half(x: f32) -> u32 {
    return pack2x16float(vec2f(clamp(x, -65504.0, 65504.0), 0.0));
}

fn byte_code(x: f32) -> u32 {
    return u32(i32(sign(x) * floor(abs(x) + 0.5))) & 0xFFu;
}

fn nibble_code(x: f32) -> u32 {
    return min(u32(x + 8.5), 15u);
}

// Two bytes of the row whose values start at `first`.
fn encode_u16(is_value: u32, first: u32, index: u32) -> u32 {
    if BITS == 16u {
        return to_half(source(is_value, first + index));
    }
    // Q8_0 and Q4_0: a scale `d`, and then 32 codes.
    let block_u16s = 1u + 2u * BITS;
    if index / block_u16s * 32u >= p.head_dim {
        return 0u;
    }
    let block = first + index / block_u16s * 32u;
    var extreme = 0.0;
    for (var i = 0u; i < 32u; i++) {
        let x = source(is_value, block + i);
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
        let x = source(is_value, at) * inverse;
        if BITS == 8u {
            bytes |= byte_code(x) << (8u * i);
        } else {
            bytes |= (nibble_code(x) | (nibble_code(source(is_value, at + 16u) * inverse) << 4u)) << (8u * i);
        }
    }
    return bytes;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at >= p.count {
        return;
    }
    let is_value = group.y;
    let row = at / (p.row_bytes / 4u);
    let word = at % (p.row_bytes / 4u);
    let token = row / p.kv_heads;
    let first = row * p.head_dim;
    let to = row_at(token, position_of(token), row % p.kv_heads, is_value) / 4u + word;
    if BITS == 32u {
        pages[to] = bitcast<u32>(source(is_value, first + word));
    } else {
        pages[to] = encode_u16(is_value, first, 2u * word) | (encode_u16(is_value, first, 2u * word + 1u) << 16u);
    }
}
