// Multiplies each head by its own matrix, which has a row for each input. A lane computes one run of outputs.

struct Parameters { count: u32, heads: u32, runs: u32, rows: u32, first_row: u32, head_rows: u32, row_bytes: u32 }

var<immediate> p: Parameters;
@bind var<storage> input: array<f32>;
@bind var<storage, read_write> output: array<mat4x4f>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at >= p.count {
        return;
    }
    let vector = at / p.runs;
    let first = vector % p.heads * p.head_rows + p.first_row;
    var sum = mat4x4f();
    for (var row = 0u; row < p.rows; row++) {
        sum += values_of(unpack((first + row) * p.row_bytes, at % p.runs)) * input[vector * p.rows + row];
    }
    output[at] = sum;
}
