// Copies stretches of `width` values, of which those from `filled` on are made zeros. Stretch `i` is read from
// `first + i / repeat * period`, or else from that of `indices[i]`, and is written to `to_first + i * to_period`.

struct Parameters {
    count: u32,
    width: u32,
    filled: u32,
    first: u32,
    period: u32,
    repeat: u32,
    indexed: u32,
    to_first: u32,
    to_period: u32,
}

var<immediate> p: Parameters;
@bind var<storage> input: array<u32>;
@bind var<storage> indices: array<u32>;
@bind var<storage, read_write> output: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at >= p.count {
        return;
    }
    let stretch = at / p.width;
    var source = stretch / p.repeat;
    if p.indexed != 0u {
        source = indices[stretch];
    }
    var value = 0u;
    if at % p.width < p.filled {
        value = input[p.first + source * p.period + at % p.width];
    }
    output[p.to_first + stretch * p.to_period + at % p.width] = value;
}
