// Flash attention for one head of one token, over one split of the KV positions. For each 64 positions, a lane first
// scores one key, and then accumulates 16 dimensions of some of the values. `attention_merge.wgsl` joins the splits.

struct Parameters {
    count: u32,
    heads: u32,
    kv_heads: u32,
    runs: u32,
    row_bytes: u32,
    splits: u32,
    causal: u32,
    // These two are 0 if there is none.
    window: u32,
    cap: f32,
    scale: f32,
}

var<immediate> p: Parameters;
@group(0) @binding(2) var<storage> queries: array<mat4x4f>;
@group(0) @binding(3) var<storage> table: array<u32>;
// For each split, its weighted sum of values, its maximum score and its sum of weights.
@group(0) @binding(4) var<storage, read_write> splits: array<f32>;

const LANES = 64u;
const LOWEST = -1e30;

var<workgroup> scores: array<f32, LANES>;
var<workgroup> sums: array<mat4x4f, LANES>;
var<workgroup> totals: array<f32, LANES>;

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let query = workgroup_index(group);
    if query >= p.count {
        return;
    }
    let token = query / p.heads;
    let kv_head = query % p.heads / (p.heads / p.kv_heads);
    let next = position_of(token) + 1u;
    let window = select(p.window, sequence_length(token), p.window == 0u);
    let start = next - min(next, window);
    let end = next + select(min(sequence_length(token) - next, window - 1u), 0u, p.causal != 0u);
    // Lanes with the same `slice` add the same positions. The last few lanes may have no slice.
    let slices = LANES / p.runs;
    let slice = lane / p.runs;

    var max_score = LOWEST;
    var total = 0.0;
    var sum = mat4x4f();
    for (var first = start + group.y * LANES; first < end; first += p.splits * LANES) {
        let count = min(end - first, LANES);
        if lane < count {
            let key = row_at(token, first + lane, kv_head, 0u);
            var score = 0.0;
            for (var run = 0u; run < p.runs; run++) {
                score += dot16(values_of(unpack(key, run)), queries[query * p.runs + run]);
            }
            score *= p.scale;
            if p.cap != 0.0 {
                score = soft_cap(score, p.cap);
            }
            scores[lane] = score;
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
            sum += values_of(unpack(row_at(token, first + i, kv_head, 1u), lane % p.runs)) * weight;
        }
        workgroupBarrier();
    }

    sums[lane] = sum;
    totals[lane] = total;
    workgroupBarrier();
    let width = 16u * p.runs;
    let split = (query * p.splits + group.y) * (width + 2u);
    for (var i = lane; i < width; i += LANES) {
        var value = 0.0;
        for (var other = 0u; other < slices; other++) {
            value += sums[other * p.runs + i / 16u][i / 4u % 4u][i % 4u];
        }
        splits[split + i] = value;
    }
    if lane == 0u {
        for (var other = 1u; other < slices; other++) {
            total += totals[other * p.runs];
        }
        splits[split + width] = max_score;
        splits[split + width + 1u] = total;
    }
}
