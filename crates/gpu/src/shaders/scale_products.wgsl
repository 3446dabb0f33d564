// Multiplies products by their matrix's scale, or by their expert's, and then adds the bias.

struct Parameters {
    values: u32,
    width: u32,
    first_row: u32,
    biased: u32,
    // The rows in each expert's matrix, or 0 if there is no routing.
    expert_rows: u32,
}

var<immediate> p: Parameters;
@group(0) @binding(0) var<storage> scales: array<f32>;
@group(0) @binding(1) var<storage> bias: array<f32>;
@group(0) @binding(2) var<storage> routing: array<u32>;
@group(0) @binding(3) var<storage, read_write> products: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at >= p.values {
        return;
    }
    var expert = 0u;
    if p.expert_rows != 0u {
        expert = routing[at / p.width];
    }
    var value = products[at] * scales[expert];
    if p.biased != 0u {
        value += bias[expert * p.expert_rows + p.first_row + at % p.width];
    }
    products[at] = value;
}
