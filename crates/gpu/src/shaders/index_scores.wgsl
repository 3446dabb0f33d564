// An indexer's score of each group of positions, for each token: the weighted sum of its heads' positive products with
// the group's cached key. A group that is not complete by the token's position scores minus infinity.

struct Parameters {
    kv_heads: u32,
    key_bytes: u32,
    value_bytes: u32,
    ratio: u32,
    groups: u32,
    heads: u32,
    runs: u32,
    weighted: u32,
    first_group: u32,
}

var<immediate> p: Parameters;
@bind var<storage> queries: array<mat4x4f>;
@bind var<storage> head_weights: array<f32>;
@bind var<storage, read_write> scores: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let entry = (p.first_group + group.x) * 64u + lane;
    let token = group.y;
    if entry >= p.groups {
        return;
    }
    let position = (entry + 1u) * p.ratio - 1u;
    if position > position_of(token) {
        scores[token * p.groups + entry] = MINUS_INFINITY_BITS;
        return;
    }
    let key = row_at(token, position, 0u, false);
    var score = 0.0;
    for (var head = token * p.heads; head < (token + 1u) * p.heads; head++) {
        var product = 0.0;
        for (var run = 0u; run < p.runs; run++) {
            product += dot16(values_of(unpack(key, run)), queries[head * p.runs + run]);
        }
        score += max(product, 0.0) * select(1.0, head_weights[head], p.weighted != 0u);
    }
    scores[token * p.groups + entry] = bitcast<u32>(score);
}
