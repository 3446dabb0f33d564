// Changes each value in place. The numbers of the functions are those of `Function::encode`.

struct Parameters {
    count: u32,
    function: u32,
    // This many consecutive values meet the same one of `others`. It is 0 if there are none.
    repeat: u32,
    a: f32,
    b: f32,
}

var<immediate> p: Parameters;
@group(0) @binding(0) var<storage> others: array<f32>;
@group(0) @binding(1) var<storage, read_write> values: array<f32>;

// Formula 7.1.26 of Abramowitz and Stegun.
fn normal_cdf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * 0.70710678 * abs(x));
    let series = t * (0.2548296 + t * (-0.28449672 + t * (1.4214138 + t * (-1.453152 + t * 1.0614054))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    return select(1.0 - tail, tail, x < 0.0);
}

fn apply(x: f32, other: f32) -> f32 {
    switch p.function {
        case 0u { return x + other; }
        case 1u { return x * p.a * other; }
        case 2u { return x * sigmoid(other); }
        case 3u { return soft_cap(x, p.a); }
        case 4u { return x * sigmoid(x) * other; }
        case 5u { return x * sigmoid(1.5957692 * x * (1.0 + 0.044715 * x * x)) * other; }
        case 6u { return x * normal_cdf(x) * other; }
        case 7u { return sigmoid(x) * other; }
        case 8u { return max(x, 0.0) * other; }
        case 9u { return softplus(x) * other; }
        default {
            let gate = min(x, p.b);
            return gate * sigmoid(p.a * gate) * select(clamp(other, -p.b, p.b) + 1.0, 1.0, p.repeat == 0u);
        }
    }
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at >= p.count {
        return;
    }
    var other = 1.0;
    if p.repeat != 0u {
        other = others[at / p.repeat];
    }
    values[at] = apply(values[at], other);
}
