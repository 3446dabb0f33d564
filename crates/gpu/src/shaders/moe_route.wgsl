// MoE routing: each token's top-k experts, best first, and their softmax weights. Of equal scores the earlier wins.

struct Parameters { tokens: u32, experts: u32, used: u32, renormalize: u32, scaled: u32 }

var<immediate> p: Parameters;
@group(0) @binding(0) var<storage> scores: array<f32>;
@group(0) @binding(1) var<storage> scales: array<f32>;
@group(0) @binding(2) var<storage, read_write> experts: array<u32>;
@group(0) @binding(3) var<storage, read_write> weights: array<f32>;

const LANES = 64u;

var<workgroup> chosen: array<u32, LANES>;

// An integer in the same order as the score. Even NaNs then have a rank, so every route gets an expert.
fn order(score: f32) -> i32 {
    let size = bitcast<i32>(score) & 0x7FFFFFFF;
    return select(size, -size, bitcast<i32>(score) < 0);
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let token = workgroup_index(group);
    if token >= p.tokens {
        return;
    }
    let first = token * p.experts;
    for (var expert = lane; expert < p.experts; expert += LANES) {
        let mine = order(scores[first + expert]);
        var rank = 0u;
        for (var other = 0u; other < p.experts; other++) {
            let theirs = order(scores[first + other]);
            rank += u32(theirs > mine || (theirs == mine && other < expert));
        }
        if rank < p.used {
            chosen[rank] = expert;
        }
    }
    workgroupBarrier();
    if lane >= p.used {
        return;
    }
    let best = scores[first + chosen[0]];
    var total = 0.0;
    if p.renormalize != 0u {
        for (var rank = 0u; rank < p.used; rank++) {
            total += exp(scores[first + chosen[rank]] - best);
        }
    } else {
        for (var expert = 0u; expert < p.experts; expert++) {
            total += exp(scores[first + expert] - best);
        }
    }
    var weight = exp(scores[first + chosen[lane]] - best) / total;
    if p.scaled != 0u {
        weight *= scales[chosen[lane]];
    }
    experts[token * p.used + lane] = chosen[lane];
    weights[token * p.used + lane] = weight;
}
