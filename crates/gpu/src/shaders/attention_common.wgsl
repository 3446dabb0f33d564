// Shared by the attention kernels. They may split the KV positions, and `attention_merge.wgsl` then joins the splits.

struct Parameters {
    kv_heads: u32,
    key_bytes: u32,
    value_bytes: u32,
    ratio: u32,
    tokens: u32,
    heads: u32,
    // If a query is longer than a cached key, the cached value is the rest of the key.
    query_runs: u32,
    key_runs: u32,
    output_runs: u32,
    values_are_keys: u32,
    // This dispatch makes `splits` of all the splits, from `first_split` on.
    splits: u32,
    first_split: u32,
    all_splits: u32,
    causal: u32,
    // These two are 0 if there is none.
    window: u32,
    cap: f32,
    scale: f32,
    has_sinks: u32,
    // For sparse attention: which positions are seen, the size of a group, and how many a token selects, if any.
    visible: u32,
    group_size: u32,
    selected: u32,
    first_group: u32,
}

var<immediate> p: Parameters;
@bind var<storage> queries: array<mat4x4f>;
@bind var<storage> sinks: array<f32>;
// The result or, for each split, its weighted sum of values, its maximum score and its sum of weights.
@bind var<storage, read_write> output: array<f32>;

const LOWEST = -1e30;

// The first position that a token sees, and the one after the last.
fn window_of(token: u32) -> vec2u {
    let next = position_of(token) + 1u;
    let ahead = sequence_length(token) - next;
    let window = select(p.window, sequence_length(token), p.window == 0u);
    let reach = select(select(min(ahead, window - 1u), 0u, p.causal != 0u), ahead, sees_ahead(token));
    return vec2u(next - min(next, window), next + reach);
}

fn key_run(token: u32, position: u32, head: u32, run: u32) -> mat4x4f {
    let is_rest = run >= p.key_runs;
    return values_of(unpack(row_at(token, position, head, is_rest), select(run, run - p.key_runs, is_rest)));
}

fn value_run(token: u32, position: u32, head: u32, run: u32) -> mat4x4f {
    return values_of(unpack(row_at(token, position, head, p.values_are_keys == 0u), run));
}

fn score_of(product: f32) -> f32 {
    if p.cap != 0.0 {
        return soft_cap(product * p.scale, p.cap);
    }
    return product * p.scale;
}

fn store(query: u32, split: u32, at: u32, sum: f32, max_score: f32, total: f32) {
    let width = 16u * p.output_runs;
    if p.all_splits > 1u {
        let start = (query * p.all_splits + p.first_split + split) * (width + 2u);
        output[start + at] = sum;
        if at == 0u {
            output[start + width] = max_score;
            output[start + width + 1u] = total;
        }
        return;
    }
    var rescale = vec2f(1.0, 0.0);
    if p.has_sinks != 0u {
        let scores = vec2f(max_score, sinks[query % p.heads]);
        rescale = exp(max(scores - max(scores.x, scores.y), vec2f(-200.0)));
    }
    output[query * width + at] = sum * rescale.x / (total * rescale.x + rescale.y);
}
