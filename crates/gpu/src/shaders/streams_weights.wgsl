// Turns the outputs of a hyper-connection's projection into its weights, in place. A lane takes one token.
//
// A row has the weights of the block's input, and may go on with those of its output and a matrix that mixes the streams.
// Sinkhorn's iteration makes that matrix doubly stochastic.

struct Parameters { count: u32, width: u32, streams: u32, iterations: u32, epsilon: f32 }

var<immediate> p: Parameters;
@bind var<storage> scales: array<f32>;
@bind var<storage> bias: array<f32>;
@bind var<storage, read_write> values: array<f32>;

fn normalize_line(first: u32, step: u32, epsilon: f32) {
    var total = epsilon;
    for (var i = 0u; i < p.streams; i++) {
        total += values[first + i * step];
    }
    for (var i = 0u; i < p.streams; i++) {
        values[first + i * step] /= total;
    }
}

fn softmax(first: u32) {
    var largest = values[first];
    for (var at = first; at < first + p.streams; at++) {
        largest = max(largest, values[at]);
    }
    for (var at = first; at < first + p.streams; at++) {
        values[at] = exp(values[at] - largest);
    }
    normalize_line(first, 1u, 0.0);
    for (var at = first; at < first + p.streams; at++) {
        values[at] += p.epsilon;
    }
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let token = workgroup_index(group) * 64u + lane;
    if token >= p.count {
        return;
    }
    let first = token * p.width;
    for (var i = 0u; i < p.width; i++) {
        let part = min(i / p.streams, 2u);
        let logit = values[first + i] * scales[part] + bias[i];
        values[first + i] = select(select(logit, 2.0 * sigmoid(logit), part == 1u), sigmoid(logit) + p.epsilon, part == 0u);
    }
    if p.width == p.streams {
        return;
    }
    let matrix = first + 2u * p.streams;
    for (var row = 0u; row < p.streams; row++) {
        softmax(matrix + row * p.streams);
    }
    // Columns and rows take turns, beginning and ending with the columns.
    for (var turn = 0u; turn + 1u < 2u * p.iterations; turn++) {
        let steps = select(vec2u(p.streams, 1u), vec2u(1u, p.streams), turn % 2u == 0u);
        for (var line = 0u; line < p.streams; line++) {
            normalize_line(matrix + line * steps.x, steps.y, p.epsilon);
        }
    }
}
