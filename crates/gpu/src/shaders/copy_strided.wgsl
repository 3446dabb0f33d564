// Copies stretches of `width` values. Stretch `i` is read from `first + i / repeat * period`, and written to
// `to_first + i * to_period`.

struct Parameters { count: u32, width: u32, first: u32, period: u32, repeat: u32, to_first: u32, to_period: u32 }

var<immediate> p: Parameters;
@bind var<storage> input: array<u32>;
@bind var<storage, read_write> output: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at < p.count {
        let stretch = at / p.width;
        let value = input[p.first + stretch / p.repeat * p.period + at % p.width];
        output[p.to_first + stretch * p.to_period + at % p.width] = value;
    }
}
