// Shared by GEMV and GEMM. Each vector has a value for each matrix of the dispatch.

struct Parameters {
    outputs: vec4u,
    first_row: vec4u,
    // The rows in each expert's or head's matrix.
    expert_rows: vec4u,
    biased: vec4u,
    runs: u32,
    tokens: u32,
    // Without routing, a token has a row for each head, and each head has its own matrix.
    heads: u32,
    routed: u32,
    // This many consecutive rows of output have the same row of input.
    rows_per_input: u32,
    // The buffer holds these rows of a stack of matrices. Outputs that need others are left for another dispatch.
    part_start: u32,
    part_rows: u32,
    // Whether the products are added to what the output holds.
    adds: u32,
    // The gate's function, as in `functions.wgsl`.
    function: u32,
    a: f32,
    b: f32,
    epsilon: f32,
    first_group: u32,
}

var<immediate> p: Parameters;
@bind var<storage> input: array<vec4f>;
@bind var<storage> routing: array<u32>;

fn input_run(row: u32, run: u32) -> mat4x4f {
    let at = (row / p.rows_per_input * p.runs + run) * 4u;
    return mat4x4f(input[at], input[at + 1u], input[at + 2u], input[at + 3u]);
}
