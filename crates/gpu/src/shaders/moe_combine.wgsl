// Sums each token's weighted results from its experts.

struct Parameters { values: u32, width: u32, used: u32 }

var<immediate> p: Parameters;
@bind var<storage> results: array<f32>;
@bind var<storage> weights: array<f32>;
@bind var<storage, read_write> output: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at >= p.values {
        return;
    }
    let first = at / p.width * p.used;
    var sum = 0.0;
    for (var route = first; route < first + p.used; route++) {
        sum += weights[route] * results[route * p.width + at % p.width];
    }
    output[at] = sum;
}
