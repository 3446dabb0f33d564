// The gated delta net: for each token, `S = decay * S;  S += k (beta * (v - k.S));  out = q.S`.
//
// A workgroup keeps 16 columns of one head's S in registers across all the tokens, each column spread over 8 lanes.
// As `out` is also `decay * q.S + q.k * delta` with the old S, one exchange between lanes serves a token.

struct Parameters { key_heads: u32, value_heads: u32, value_dim: u32, tiled: u32, state_size: u32 }

var<immediate> p: Parameters;
@bind var<storage> qkv: array<f32>;
@bind var<storage> decays: array<f32>;
@bind var<storage> betas: array<f32>;
@bind var<storage> decay_rates: array<f32>;
@bind var<storage> decay_biases: array<f32>;
@bind var<storage> spans: array<Span>;
@bind var<storage, read_write> states: array<f32>;
@bind var<storage, read_write> output: array<f32>;

const COLUMNS = 16u;
const SLICES = 8u;
const KEYS_PER_LANE = KEY_DIM / SLICES;

// Each lane's part of k.S and q.S, and of k.k, q.q and q.k.
var<workgroup> state_dots: array<vec2f, COLUMNS * SLICES>;
var<workgroup> qk_dots: array<vec3f, COLUMNS * SLICES>;

@compute @workgroup_size(COLUMNS * SLICES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let span = spans[group.y];
    let output_column = workgroup_index(group) * COLUMNS + lane % COLUMNS;
    let head = output_column / p.value_dim;
    let first_key = lane / COLUMNS * KEYS_PER_LANE;
    let first_cell = span.state * p.state_size + (head * KEY_DIM + first_key) * p.value_dim + output_column % p.value_dim;
    let key_head = select(head / (p.value_heads / p.key_heads), head % p.key_heads, p.tiled != 0u);
    let keys = p.key_heads * KEY_DIM;
    let width = p.value_heads * p.value_dim;

    var cells: array<f32, KEYS_PER_LANE>;
    for (var i = 0u; i < KEYS_PER_LANE; i++) {
        cells[i] = states[first_cell + i * p.value_dim];
    }
    for (var token = span.first_row; token < span.first_row + span.rows; token++) {
        let row = token * (2u * keys + width);
        let query = row + key_head * KEY_DIM + first_key;
        var reads = vec2f();
        var products = vec3f();
        for (var i = 0u; i < KEYS_PER_LANE; i++) {
            let kq = vec2f(qkv[query + keys + i], qkv[query + i]);
            reads += kq * cells[i];
            products += kq.xyx * kq.xyy;
        }
        state_dots[lane] = reads;
        qk_dots[lane] = products;
        workgroupBarrier();
        reads = vec2f();
        products = vec3f();
        for (var other = lane % COLUMNS; other < COLUMNS * SLICES; other += COLUMNS) {
            reads += state_dots[other];
            products += qk_dots[other];
        }
        workgroupBarrier();

        // These scale the key to length 1, and the query to 1 / sqrt(KEY_DIM).
        let factors = inverseSqrt((products.xy + 1e-6) * vec2f(1.0, f32(KEY_DIM)));
        let gate = token * p.value_heads + head;
        let decay = exp(decay_rates[head] * softplus(decays[gate] + decay_biases[head]));
        let value = qkv[row + 2u * keys + output_column];
        let delta = sigmoid(betas[gate]) * (value - decay * factors.x * reads.x) * factors.x;
        for (var i = 0u; i < KEYS_PER_LANE; i++) {
            cells[i] = decay * cells[i] + qkv[query + keys + i] * delta;
        }
        if lane < COLUMNS {
            output[token * width + output_column] = factors.y * (decay * reads.y + products.z * delta);
        }
    }
    for (var i = 0u; i < KEYS_PER_LANE; i++) {
        states[first_cell + i * p.value_dim] = cells[i];
    }
}
