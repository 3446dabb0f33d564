// Multiplies products by their matrix's scale, or by their expert's or head's, and then adds the bias.

struct Parameters {
    values: u32,
    width: u32,
    first_row: u32,
    biased: u32,
    // The rows in each expert's matrix, or 0 if there is no routing.
    expert_rows: u32,
    // Without routing, consecutive rows take this many scales in turn.
    scales: u32,
}

var<immediate> p: Parameters;
@bind var<storage> scales: array<f32>;
@bind var<storage> bias: array<f32>;
@bind var<storage> routing: array<u32>;
@bind var<storage, read_write> products: array<f32>;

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
    var value = products[at] * scales[expert + at / p.width % p.scales];
    if p.biased != 0u {
        value += bias[expert * p.expert_rows + p.first_row + at % p.width];
    }
    products[at] = value;
}
