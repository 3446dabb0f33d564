// MoE routing: each token's top-k experts, best first, and their weights. Of equal scores the earlier wins.

struct Parameters {
    tokens: u32,
    experts: u32,
    used: u32,
    renormalize: u32,
    scaled: u32,
    // Whether the scores are weights as they are, or after a square root. Otherwise they are logits.
    direct: u32,
    square_root: u32,
    // Whether `table` lists the experts for each token id.
    listed: u32,
    biased: u32,
    groups: u32,
    groups_used: u32,
    scale: f32,
}

var<immediate> p: Parameters;
@bind var<storage> scores: array<f32>;
@bind var<storage> scales: array<f32>;
@bind var<storage> biases: array<f32>;
@bind var<storage> table: array<u32>;
@bind var<storage> token_ids: array<u32>;
@bind var<storage, read_write> experts: array<u32>;
@bind var<storage, read_write> weights: array<f32>;

const LANES = 64u;
const LOWEST = -3e38;

var<workgroup> merits: array<i32, LANES>;
var<workgroup> group_ranks: array<u32, LANES>;
var<workgroup> chosen: array<u32, LANES>;

// An integer in the same order as the score. Even NaNs then have a rank, so every route gets an expert.
fn order(score: f32) -> i32 {
    let size = bitcast<i32>(score) & 0x7FFFFFFF;
    return select(size, -size, bitcast<i32>(score) < 0);
}

fn score_of(first: u32, expert: u32) -> f32 {
    if p.square_root != 0u {
        return sqrt(scores[first + expert]);
    }
    return scores[first + expert];
}

fn biased_score(first: u32, expert: u32) -> f32 {
    if p.biased != 0u {
        return score_of(first, expert) + biases[expert];
    }
    return score_of(first, expert);
}

// A group is as good as the sum of its two best sigmoid scores, or as its best logit.
fn merit(first: u32, group: u32) -> i32 {
    let size = p.experts / p.groups;
    var best = vec2f(LOWEST);
    for (var expert = group * size; expert < (group + 1u) * size; expert++) {
        let score = biased_score(first, expert);
        best = vec2f(max(best.x, score), max(best.y, min(best.x, score)));
    }
    return order(select(best.x, best.x + best.y, p.direct != 0u));
}

fn choice_order(first: u32, expert: u32) -> i32 {
    let is_open = group_ranks[expert / (p.experts / p.groups)] < p.groups_used;
    return select(-0x7FFFFFFF, order(biased_score(first, expert)), is_open);
}

// Before it is divided by the total.
fn weight_of(first: u32, expert: u32) -> f32 {
    let score = score_of(first, expert);
    return select(exp(score - scores[first + chosen[0]]), score, p.direct != 0u);
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let token = workgroup_index(group);
    if token >= p.tokens {
        return;
    }
    let first = token * p.experts;
    merits[lane] = 0;
    if p.groups > 1u && lane < p.groups {
        merits[lane] = merit(first, lane);
    }
    workgroupBarrier();
    var group_rank = 0u;
    for (var other = 0u; other < p.groups; other++) {
        group_rank += u32(merits[other] > merits[lane] || (merits[other] == merits[lane] && other < lane));
    }
    group_ranks[lane] = group_rank;
    workgroupBarrier();

    if p.listed != 0u && lane < p.used {
        chosen[lane] = table[token_ids[token] * p.used + lane];
    }
    for (var expert = lane; p.listed == 0u && expert < p.experts; expert += LANES) {
        let mine = choice_order(first, expert);
        var rank = 0u;
        for (var other = 0u; other < p.experts; other++) {
            let theirs = choice_order(first, other);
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
    var total = 1e-20;
    if p.renormalize != 0u {
        for (var rank = 0u; rank < p.used; rank++) {
            total += weight_of(first, chosen[rank]);
        }
    } else if p.direct == 0u {
        for (var expert = 0u; expert < p.experts; expert++) {
            total += weight_of(first, expert);
        }
    } else {
        total = 1.0;
    }
    var weight = weight_of(first, chosen[lane]) / total * p.scale;
    if p.scaled != 0u {
        weight *= scales[chosen[lane]];
    }
    experts[token * p.used + lane] = chosen[lane];
    weights[token * p.used + lane] = weight;
}
