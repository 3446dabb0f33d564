// An RMS norm or, if `centered`, a layer norm of each `width` values. A workgroup normalizes one such row.
// A residual may first be added to the input, which keeps the sum.

struct Parameters {
    count: u32,
    width: u32,
    epsilon: f32,
    centered: u32,
    weighted: u32,
    biased: u32,
    in_place: u32,
    // 1 if the residual is in `addend`, and 2 if it is in `output`.
    adds: u32,
}

var<immediate> p: Parameters;
@bind var<storage> addend: array<f32>;
@bind var<storage> weight: array<f32>;
@bind var<storage> bias: array<f32>;
@bind var<storage, read_write> input: array<f32>;
@bind var<storage, read_write> output: array<f32>;

const LANES = 128u;

var<workgroup> partial: array<f32, LANES>;

fn value(at: u32) -> f32 {
    if p.in_place != 0u {
        return output[at];
    }
    return input[at];
}

// Every lane gets the sum of all lanes' terms.
fn sum_over_lanes(lane: u32, term: f32) -> f32 {
    partial[lane] = term;
    workgroupBarrier();
    if lane < 8u {
        var sum = term;
        for (var other = lane + 8u; other < LANES; other += 8u) {
            sum += partial[other];
        }
        partial[lane] = sum;
    }
    workgroupBarrier();
    var total = 0.0;
    for (var other = 0u; other < 8u; other++) {
        total += partial[other];
    }
    workgroupBarrier();
    return total;
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    if workgroup_index(group) >= p.count {
        return;
    }
    let first = workgroup_index(group) * p.width;
    // A lane reads only the values that it has written.
    for (var i = first + lane; p.adds != 0u && i < first + p.width; i += LANES) {
        if p.in_place != 0u {
            output[i] += addend[i];
        } else if p.adds == 1u {
            input[i] += addend[i];
        } else {
            input[i] += output[i];
        }
    }
    var mean = 0.0;
    if p.centered != 0u {
        for (var i = lane; i < p.width; i += LANES) {
            mean += value(first + i);
        }
        mean = sum_over_lanes(lane, mean) / f32(p.width);
    }
    var squares = 0.0;
    for (var i = lane; i < p.width; i += LANES) {
        let x = value(first + i) - mean;
        squares += x * x;
    }
    let factor = inverseSqrt(sum_over_lanes(lane, squares) / f32(p.width) + p.epsilon);
    for (var i = lane; i < p.width; i += LANES) {
        var x = (value(first + i) - mean) * factor;
        if p.weighted != 0u {
            x *= weight[i];
        }
        if p.biased != 0u {
            x += bias[i];
        }
        output[first + i] = x;
    }
}
