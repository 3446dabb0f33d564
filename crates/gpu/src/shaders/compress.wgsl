// Pools each group of `ratio` tokens by an online softmax. The result goes into the row of the group's last token, and
// the other rows are zeros. A lane takes one channel of one sequence.

struct Parameters {
    width: u32,
    // Where groups overlap, a channel has a pool for the next group and then one for the current group.
    pools: u32,
    ratio: u32,
    gated: u32,
}

var<immediate> p: Parameters;
@bind var<storage> values: array<f32>;
@bind var<storage> gates: array<f32>;
@bind var<storage> bias: array<f32>;
@bind var<storage> spans: array<Span>;
@bind var<storage, read_write> states: array<f32>;
@bind var<storage, read_write> output: array<f32>;

// A pool is the largest score so far, the sum of the weights, and the weighted sum of the values.
fn add_to(pool: vec3f, value: f32, score: f32) -> vec3f {
    if pool.y == 0.0 {
        return vec3f(score, 1.0, value);
    }
    let largest = max(pool.x, score);
    return vec3f(largest, pool.yz * exp(pool.x - largest) + vec2f(1.0, value) * exp(score - largest));
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let channel = workgroup_index(group) * 64u + lane;
    if channel >= p.width {
        return;
    }
    let span = spans[group.y];
    let first_cell = (span.state * p.width + channel) * p.pools * 3u;
    var pools: array<vec3f, 2>;
    for (var i = 0u; i < p.pools; i++) {
        let cell = first_cell + 3u * i;
        pools[i] = vec3f(states[cell], states[cell + 1u], states[cell + 2u]);
    }
    for (var token = 0u; token < span.rows; token++) {
        let row = span.first_row + token;
        let place = (span.first_slot + token) % p.ratio;
        for (var i = 0u; i < p.pools; i++) {
            let at = (row * p.pools + i) * p.width + channel;
            var score = 0.0;
            if p.gated != 0u {
                score = gates[at] + bias[(place * p.pools + i) * p.width + channel];
            }
            pools[i] = add_to(pools[i], values[at], score);
        }
        var entry = 0.0;
        if place + 1u == p.ratio {
            let finished = pools[p.pools - 1u];
            entry = finished.z / finished.y;
            pools[1] = pools[0];
            pools[0] = vec3f();
        }
        output[row * p.width + channel] = entry;
    }
    for (var i = 0u; i < 3u * p.pools; i++) {
        states[first_cell + i] = pools[i / 3u][i % 3u];
    }
}
