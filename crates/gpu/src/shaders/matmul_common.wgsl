// Shared by GEMV and GEMM. The buffer holds rows `part_start..part_start + part_rows` of a stack of
// matrices, and outputs that need other rows are left for another dispatch.

struct Parameters {
    // Rows of output: one for each token, or for each route.
    count: u32,
    runs: u32,
    outputs: u32,
    row_bytes: u32,
    first_row: u32,
    part_start: u32,
    part_rows: u32,
    biased: u32,
    // The rows in each expert's matrix, or 0 if there is no routing.
    expert_rows: u32,
    // This many consecutive rows of output have the same row of input.
    rows_per_input: u32,
    // The most routes that can lead to one expert.
    tokens: u32,
}

var<immediate> p: Parameters;
@group(0) @binding(2) var<storage> input: array<vec4f>;
@group(0) @binding(3) var<storage> bias: array<f32>;
@group(0) @binding(4) var<storage> routing: array<u32>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

fn row_in_stack(expert: u32, column: u32) -> u32 {
    return expert * p.expert_rows + p.first_row + column;
}

fn is_in_part(expert: u32, column: u32) -> bool {
    return column < p.outputs && row_in_stack(expert, column) - p.part_start < p.part_rows;
}

// Where the weights of an output start. An output outside this part is clamped to a row inside it.
fn weights_offset(expert: u32, column: u32) -> u32 {
    return min(row_in_stack(expert, column) - p.part_start, p.part_rows - 1u) * p.row_bytes;
}

fn store(expert: u32, row: u32, column: u32, value: f32) {
    if is_in_part(expert, column) {
        var sum = value;
        if p.biased != 0u {
            sum += bias[row_in_stack(expert, column)];
        }
        output[row * p.outputs + column] = sum;
    }
}
