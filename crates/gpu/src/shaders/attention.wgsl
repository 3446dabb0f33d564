// Flash attention for one head of one token, over one split of the KV positions. For each 64 positions, a lane first
// scores one key, and then accumulates 16 dimensions of some of the values.

// For each token, the scores and indices of its selected groups.
@bind var<storage> selection: array<vec2u>;

const LANES = 64u;
// The values of `p.visible`: a window; the last position of each group; or whole groups, and the unfinished one.
const WINDOW = 0u;
const ENTRIES = 1u;

var<workgroup> scores: array<f32, LANES>;
var<workgroup> sums: array<mat4x4f, LANES>;
var<workgroup> totals: array<f32, LANES>;

fn seen_groups(token: u32) -> u32 {
    let whole = (position_of(token) + 1u) / p.group_size;
    return select(min(whole, p.selected), whole, p.selected == 0u);
}

fn seen_group(token: u32, index: u32) -> u32 {
    if p.selected == 0u {
        return index;
    }
    return selection[token * p.selected + index].y;
}

// The range of the indices that `seen_position` takes.
fn seen_range(token: u32) -> vec2u {
    if p.visible == WINDOW {
        return window_of(token);
    }
    let in_groups = seen_groups(token) * p.group_size + (position_of(token) + 1u) % p.group_size;
    return vec2u(0u, select(in_groups, seen_groups(token), p.visible == ENTRIES));
}

fn seen_position(token: u32, index: u32) -> u32 {
    if p.visible == WINDOW {
        return index;
    }
    if p.visible == ENTRIES {
        return (seen_group(token, index) + 1u) * p.group_size - 1u;
    }
    var group = (position_of(token) + 1u) / p.group_size;
    if index / p.group_size < seen_groups(token) {
        group = seen_group(token, index / p.group_size);
    }
    return group * p.group_size + index % p.group_size;
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let query = p.first_group + group.x;
    let token = query / p.heads;
    let kv_head = query % p.heads / (p.heads / p.kv_heads);
    let range = seen_range(token);
    // Lanes with the same `slice` add the same positions. The last few lanes may have no slice.
    let slices = LANES / p.output_runs;
    let slice = lane / p.output_runs;

    var max_score = LOWEST;
    var total = 0.0;
    var sum = mat4x4f();
    for (var first = range.x + group.y * LANES; first < range.y; first += p.splits * LANES) {
        let count = min(range.y - first, LANES);
        if lane < count {
            let position = seen_position(token, first + lane);
            var product = 0.0;
            for (var run = 0u; run < p.query_runs; run++) {
                product += dot16(key_run(token, position, kv_head, run), queries[query * p.query_runs + run]);
            }
            scores[lane] = score_of(product);
        }
        workgroupBarrier();
        let previous_max = max_score;
        for (var i = 0u; i < count; i++) {
            max_score = max(max_score, scores[i]);
        }
        let rescale = exp(max(previous_max - max_score, -200.0));
        total *= rescale;
        sum *= rescale;
        for (var i = slice; i < count && slice < slices; i += slices) {
            let weight = exp(scores[i] - max_score);
            total += weight;
            sum += value_run(token, seen_position(token, first + i), kv_head, lane % p.output_runs) * weight;
        }
        workgroupBarrier();
    }

    sums[lane] = sum;
    totals[lane] = total;
    workgroupBarrier();
    for (var i = lane; i < 16u * p.output_runs; i += LANES) {
        var merged = vec2f();
        for (var other = 0u; other < slices; other++) {
            merged += vec2f(sums[other * p.output_runs + i / 16u][i / 4u % 4u][i % 4u], totals[other * p.output_runs]);
        }
        store(query, group.y, i, merged.x, max_score, merged.y);
    }
}
