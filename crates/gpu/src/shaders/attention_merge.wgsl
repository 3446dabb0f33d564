// Merges the splits from `attention.wgsl`, and each head's attention sink, into one softmax.

struct Parameters { count: u32, heads: u32, head_dim: u32, splits: u32, has_sinks: u32 }

var<immediate> p: Parameters;
@bind var<storage> splits: array<f32>;
@bind var<storage> sinks: array<f32>;
@bind var<storage, read_write> output: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at >= p.count {
        return;
    }
    let query = at / p.head_dim;
    var max_score = -1e30;
    var total = 0.0;
    var sum = 0.0;
    if p.has_sinks != 0u {
        max_score = sinks[query % p.heads];
        total = 1.0;
    }
    for (var index = 0u; index < p.splits; index++) {
        let split = (query * p.splits + index) * (p.head_dim + 2u);
        let scores = vec2f(max_score, splits[split + p.head_dim]);
        max_score = max(scores.x, scores.y);
        let rescale = exp(max(scores - max_score, vec2f(-200.0)));
        total = dot(rescale, vec2f(total, splits[split + p.head_dim + 1u]));
        sum = dot(rescale, vec2f(sum, splits[split + at % p.head_dim]));
    }
    output[at] = sum / total;
}
