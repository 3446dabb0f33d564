// The selective scan of Mamba-2: for each token, `S = exp(dt * A) * S + (dt * x) B;  out = S.C + D * x`.
//
// A workgroup keeps 16 rows of S in registers across all the tokens, each row spread over 8 lanes.

struct Parameters { heads: u32, head_dim: u32, groups: u32 }

var<immediate> p: Parameters;
// For each token: x, B and C.
@bind var<storage> inputs: array<f32>;
@bind var<storage> time_steps: array<f32>;
@bind var<storage> time_step_biases: array<f32>;
@bind var<storage> decay_rates: array<f32>;
@bind var<storage> skips: array<f32>;
@bind var<storage> spans: array<Span>;
@bind var<storage, read_write> states: array<f32>;
@bind var<storage, read_write> output: array<f32>;

const ROWS = 16u;
const SLICES = 8u;
const CELLS = STATE_SIZE / SLICES;

var<workgroup> partial: array<f32, ROWS * SLICES>;

@compute @workgroup_size(ROWS * SLICES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let span = spans[group.y];
    let width = p.heads * p.head_dim;
    let row = group.x * ROWS + lane / SLICES;
    let head = row / p.head_dim;
    let first_cell = (span.state * width + row) * STATE_SIZE + lane % SLICES;
    let first_b = width + head / (p.heads / p.groups) * STATE_SIZE + lane % SLICES;

    var cells: array<f32, CELLS>;
    for (var i = 0u; i < CELLS; i++) {
        cells[i] = states[first_cell + i * SLICES];
    }
    for (var token = span.first_row; token < span.first_row + span.rows; token++) {
        let start = token * (width + 2u * p.groups * STATE_SIZE);
        let x = inputs[start + row];
        let step = softplus(time_steps[token * p.heads + head] + time_step_biases[head]);
        let decay = exp(step * decay_rates[head]);
        var sum = 0.0;
        for (var i = 0u; i < CELLS; i++) {
            let b = start + first_b + i * SLICES;
            cells[i] = decay * cells[i] + step * x * inputs[b];
            sum += cells[i] * inputs[b + p.groups * STATE_SIZE];
        }
        partial[lane] = sum;
        workgroupBarrier();
        if lane % SLICES == 0u {
            for (var other = 1u; other < SLICES; other++) {
                sum += partial[lane + other];
            }
            output[token * width + row] = sum + skips[head] * x;
        }
        workgroupBarrier();
    }
    for (var i = 0u; i < CELLS; i++) {
        states[first_cell + i * SLICES] = cells[i];
    }
}
