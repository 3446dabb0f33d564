// The causal convolution of recurrent layers. A lane takes one channel of one sequence, and then updates its history.

struct Parameters { channels: u32, taps: u32, dilation: u32, history: u32, biased: u32, silu: u32 }

var<immediate> p: Parameters;
@bind var<storage> input: array<f32>;
// [channel][tap], with the current token's tap last.
@bind var<storage> filters: array<f32>;
@bind var<storage> bias: array<f32>;
@bind var<storage> spans: array<Span>;
@bind var<storage, read_write> states: array<f32>;
@bind var<storage, read_write> output: array<f32>;

// Input `index` of a channel, counting from the oldest in its history.
fn input_at(span: Span, channel: u32, index: u32) -> f32 {
    if index < p.history {
        return states[(span.state * p.history + index) * p.channels + channel];
    }
    return input[(span.first_row + index - p.history) * p.channels + channel];
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let channel = workgroup_index(group) * 64u + lane;
    if channel >= p.channels {
        return;
    }
    let span = spans[group.y];
    for (var token = 0u; token < span.rows; token++) {
        var sum = select(0.0, bias[channel], p.biased != 0u);
        for (var tap = 0u; tap < p.taps; tap++) {
            sum += filters[channel * p.taps + tap] * input_at(span, channel, token + tap * p.dilation);
        }
        output[(span.first_row + token) * p.channels + channel] = select(sum, sum * sigmoid(sum), p.silu != 0u);
    }
    for (var index = 0u; index < p.history; index++) {
        states[(span.state * p.history + index) * p.channels + channel] = input_at(span, channel, span.rows + index);
    }
}
