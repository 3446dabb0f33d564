// Rotary position embedding (RoPE). The host computes the sines and cosines, since a device's own are inaccurate for
// large angles.

struct Parameters { count: u32, heads: u32, head_dim: u32, pairs: u32, adjacent: u32 }

var<immediate> p: Parameters;
// [token][pair], each a cosine and a sine.
@group(0) @binding(0) var<storage> angles: array<vec2f>;
@group(0) @binding(1) var<storage, read_write> values: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at >= p.count {
        return;
    }
    let head = at / p.pairs;
    let pair = at % p.pairs;
    let places = head * p.head_dim + select(pair + vec2u(0u, p.pairs), 2u * pair + vec2u(0u, 1u), p.adjacent != 0u);
    let angle = angles[head / p.heads * p.pairs + pair];
    let a = values[places.x];
    let b = values[places.y];
    values[places.x] = a * angle.x - b * angle.y;
    values[places.y] = b * angle.x + a * angle.y;
}
