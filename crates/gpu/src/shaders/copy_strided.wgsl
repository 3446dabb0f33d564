// Copies `width` values out of every `period`, starting at `first`.

struct Parameters { count: u32, first: u32, width: u32, period: u32 }

var<immediate> p: Parameters;
@group(0) @binding(0) var<storage> input: array<u32>;
@group(0) @binding(1) var<storage, read_write> output: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at < p.count {
        output[at] = input[p.first + at / p.width * p.period + at % p.width];
    }
}
