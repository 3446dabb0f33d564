// The causal convolution of recurrent layers. A lane takes one channel of one sequence, and then updates its history.

struct Parameters { channels: u32, taps: u32, silu: u32, state_size: u32 }

var<immediate> p: Parameters;
@group(0) @binding(0) var<storage> input: array<f32>;
// [channel][tap], with the current token's tap last.
@group(0) @binding(1) var<storage> filters: array<f32>;
// Each sequence's first row, number of rows and state.
@group(0) @binding(2) var<storage> spans: array<vec4u>;
@group(0) @binding(3) var<storage, read_write> states: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

// Input `index` of a channel, counting from the oldest in its history.
fn input_at(span: vec4u, channel: u32, index: u32) -> f32 {
    if index + 1u < p.taps {
        return states[span.z * p.state_size + index * p.channels + channel];
    }
    return input[(span.x + index + 1u - p.taps) * p.channels + channel];
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let channel = workgroup_index(group) * 64u + lane;
    if channel >= p.channels {
        return;
    }
    let span = spans[group.y];
    for (var token = 0u; token < span.y; token++) {
        var sum = 0.0;
        for (var tap = 0u; tap < p.taps; tap++) {
            sum += filters[channel * p.taps + tap] * input_at(span, channel, token + tap);
        }
        output[(span.x + token) * p.channels + channel] = select(sum, sum * sigmoid(sum), p.silu != 0u);
    }
    for (var index = 0u; index + 1u < p.taps; index++) {
        states[span.z * p.state_size + index * p.channels + channel] = input_at(span, channel, span.y + index);
    }
}
