// Gathers each row's columns in an order, if there is one, and multiplies each by its sign.

struct Parameters { values: u32, width: u32, reordered: u32 }

var<immediate> p: Parameters;
@bind var<storage> input: array<f32>;
@bind var<storage> order: array<u32>;
@bind var<storage> signs: array<f32>;
@bind var<storage, read_write> output: array<f32>;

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
