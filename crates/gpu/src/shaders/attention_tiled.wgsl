// Flash attention for 32 queries that share a KV head: neighbouring tokens of one sequence, with all the heads of the
// group. Keys and values are unpacked into workgroup memory once for them all, 32 positions by 64 dimensions at a time.
//
// A lane has four queries, one in each component of its vectors. It scores two positions for them, and accumulates four
// of every 64 dimensions of their results, of which there are CHUNKS times 64.

const TILE = 32u;

// Keys and queries are [four dimensions][position or query], and values are [position][four dimensions].
var<workgroup> cached: array<vec4f, 16u * TILE>;
var<workgroup> query_tile: array<vec4f, 16u * TILE>;
// [four queries][position], first the scores and then the weights.
var<workgroup> weights: array<vec4f, 8u * TILE>;

// Where a workgroup's queries are. They are numbered through the group's heads, and then through the tokens.
struct Queries { first_token: u32, first: u32, count: u32, kv_head: u32 }

// A query that is past the end repeats the last.
fn query_of(tile: Queries, index: u32) -> u32 {
    let size = p.heads / p.kv_heads;
    let number = min(tile.first + index, tile.count - 1u);
    return (tile.first_token + number / size) * p.heads + tile.kv_head * size + number % size;
}

fn scores_of(products: vec4f) -> vec4f {
    return vec4f(score_of(products.x), score_of(products.y), score_of(products.z), score_of(products.w));
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let index = p.first_group + group.x;
    let split = index % p.splits;
    let sequence = 4u * p.tokens + 2u * group.y;
    let count = table[sequence + 1u] * (p.heads / p.kv_heads);
    let tile = Queries(table[sequence], index / p.splits / p.kv_heads * TILE, count, index / p.splits % p.kv_heads);
    if tile.first >= count {
        return;
    }
    let start = window_of(query_of(tile, 0u) / p.heads).x;
    let end = window_of(query_of(tile, TILE - 1u) / p.heads).y;
    let column = lane % 16u;
    let slot = lane / 16u;
    var starts: vec4u;
    var ends: vec4u;
    for (var i = 0u; i < 4u; i++) {
        let window = window_of(query_of(tile, slot + 8u * i) / p.heads);
        starts[i] = window.x;
        ends[i] = window.y;
    }

    var max_scores = vec4f(LOWEST);
    var totals = vec4f();
    var sums: array<mat4x4f, CHUNKS>;
    for (var first = start + split * TILE; first < end; first += p.splits * TILE) {
        var early = vec4f();
        var late = vec4f();
        for (var first_run = 0u; first_run < p.query_runs; first_run += 4u) {
            let run = min(first_run + lane / TILE, p.query_runs - 1u);
            let key = key_run(tile.first_token, min(first + lane % TILE, end - 1u), tile.kv_head, run);
            let query = queries[query_of(tile, lane % TILE) * p.query_runs + run];
            for (var i = 0u; i < 4u; i++) {
                cached[(lane / TILE * 4u + i) * TILE + lane % TILE] = key[i];
                query_tile[(lane / TILE * 4u + i) * TILE + lane % TILE] = query[i];
            }
            workgroupBarrier();
            for (var four = 0u; four < 4u * min(p.query_runs - first_run, 4u); four++) {
                let at = four * TILE + slot;
                let mine = mat4x4f(query_tile[at], query_tile[at + 8u], query_tile[at + 16u], query_tile[at + 24u]);
                early += cached[four * TILE + column] * mine;
                late += cached[four * TILE + column + 16u] * mine;
            }
            workgroupBarrier();
        }

        // The subtractions wrap around for a position before the window.
        let sees_early = vec4u(first + column) - starts < ends - starts;
        let sees_late = vec4u(first + column + 16u) - starts < ends - starts;
        early = select(vec4f(LOWEST), scores_of(early), sees_early);
        late = select(vec4f(LOWEST), scores_of(late), sees_late);
        weights[slot * TILE + column] = max(early, late);
        workgroupBarrier();
        let previous_max = max_scores;
        for (var other = 0u; other < 16u; other++) {
            max_scores = max(max_scores, weights[slot * TILE + other]);
        }
        workgroupBarrier();
        weights[slot * TILE + column] = select(vec4f(), exp(early - max_scores), sees_early);
        weights[slot * TILE + column + 16u] = select(vec4f(), exp(late - max_scores), sees_late);
        let rescale = exp(max(previous_max - max_scores, vec4f(-200.0)));
        totals *= rescale;

        for (var chunk = 0u; chunk < CHUNKS; chunk++) {
            let run = min(4u * chunk + lane % 4u, p.output_runs - 1u);
            let value = value_run(tile.first_token, min(first + lane / 4u, end - 1u), tile.kv_head, run);
            for (var i = 0u; i < 4u; i++) {
                cached[4u * lane + i] = value[i];
            }
            workgroupBarrier();
            var sum = sums[chunk];
            sum = mat4x4f(sum[0] * rescale.x, sum[1] * rescale.y, sum[2] * rescale.z, sum[3] * rescale.w);
            for (var position = 0u; position < min(end - first, TILE); position++) {
                let weight = weights[slot * TILE + position];
                let four = cached[16u * position + column];
                sum += mat4x4f(four * weight.x, four * weight.y, four * weight.z, four * weight.w);
                if chunk == 0u {
                    totals += weight;
                }
            }
            sums[chunk] = sum;
            workgroupBarrier();
        }
    }

    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        let at = 64u * chunk + 4u * column;
        for (var i = 0u; i < 4u; i++) {
            if at < 16u * p.output_runs && tile.first + slot + 8u * i < count {
                for (var j = 0u; j < 4u; j++) {
                    store(query_of(tile, slot + 8u * i), split, at + j, sums[chunk][i][j], max_scores[i], totals[i]);
                }
            }
        }
    }
}
