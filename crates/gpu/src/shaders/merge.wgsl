// Joins the shares from `attend.wgsl`, and each head's sink, into one softmax.

struct Parameters { count: u32, heads: u32, head_dim: u32, shares: u32, has_sinks: u32 }

var<immediate> p: Parameters;
@group(0) @binding(0) var<storage> shares: array<f32>;
@group(0) @binding(1) var<storage> sinks: array<f32>;
@group(0) @binding(2) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = unfold(group) * 64u + lane;
    if at >= p.count {
        return;
    }
    let query = at / p.head_dim;
    var highest = -1e30;
    var total = 0.0;
    var sum = 0.0;
    if p.has_sinks != 0u {
        highest = sinks[query % p.heads];
        total = 1.0;
    }
    for (var index = 0u; index < p.shares; index++) {
        let share = (query * p.shares + index) * (p.head_dim + 2u);
        let scores = vec2f(highest, shares[share + p.head_dim]);
        highest = max(scores.x, scores.y);
        let fades = exp(max(scores - highest, vec2f(-200.0)));
        total = dot(fades, vec2f(total, shares[share + p.head_dim + 1u]));
        sum = dot(fades, vec2f(sum, shares[share + at % p.head_dim]));
    }
    output[at] = sum / total;
}
