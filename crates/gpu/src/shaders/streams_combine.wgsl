// Weighted sums of each token's streams. The weights are [stream][sum], and without them the one sum is the mean.

struct Parameters { count: u32, width: u32, streams: u32, sums: u32, weighted: u32 }

var<immediate> p: Parameters;
@bind var<storage> input: array<f32>;
@bind var<storage> weights: array<f32>;
@bind var<storage, read_write> output: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at >= p.count {
        return;
    }
    let first = at / p.width / p.sums * p.streams;
    var sum = 0.0;
    for (var stream = first; stream < first + p.streams; stream++) {
        let weight = select(1.0 / f32(p.streams), weights[stream * p.sums + at / p.width % p.sums], p.weighted != 0u);
        sum += weight * input[stream * p.width + at % p.width];
    }
    output[at] = sum;
}
