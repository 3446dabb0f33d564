// Gathers each row's columns in an order, if there is one, and multiplies each by its sign.

struct Parameters { values: u32, width: u32, reordered: u32 }

var<immediate> p: Parameters;
@group(0) @binding(0) var<storage> input: array<f32>;
@group(0) @binding(1) var<storage> order: array<u32>;
@group(0) @binding(2) var<storage> signs: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at >= p.values {
        return;
    }
    let column = at % p.width;
    var source = at;
    if p.reordered != 0u {
        source = at - column + order[column];
    }
    output[at] = input[source] * signs[column];
}
