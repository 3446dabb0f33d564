// For each stream, the sigmoid of the signed square root of the scaled dot product of its key and its query.

struct Parameters { count: u32, width: u32 }

var<immediate> p: Parameters;
@bind var<storage> keys: array<f32>;
@bind var<storage> queries: array<f32>;
@bind var<storage, read_write> gates: array<f32>;

const LANES = 64u;

var<workgroup> partial: array<f32, LANES>;

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let stream = workgroup_index(group);
    if stream >= p.count {
        return;
    }
    var sum = 0.0;
    for (var i = stream * p.width + lane; i < (stream + 1u) * p.width; i += LANES) {
        sum += keys[i] * queries[i];
    }
    partial[lane] = sum;
    workgroupBarrier();
    if lane == 0u {
        for (var other = 1u; other < LANES; other++) {
            sum += partial[other];
        }
        let product = sum * inverseSqrt(f32(p.width));
        gates[stream] = sigmoid(sign(product) * sqrt(max(abs(product), 1e-6)));
    }
}
