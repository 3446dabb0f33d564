// Changes each value in place.

struct Parameters {
    count: u32,
    function: u32,
    // This many consecutive values meet the same one of `others`. It is 0 if there are none.
    repeat: u32,
    // After this many, `others` starts again.
    period: u32,
    a: f32,
    b: f32,
}

var<immediate> p: Parameters;
@bind var<storage> others: array<f32>;
@bind var<storage, read_write> values: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at >= p.count {
        return;
    }
    var other = 1.0;
    if p.repeat != 0u {
        other = others[at / p.repeat % p.period];
    }
    values[at] = apply(values[at], other, p.repeat != 0u);
}
