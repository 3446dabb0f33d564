// Finds the rows of one matrix, whose number in the dispatch is MATRIX.

@bind var<storage> bias: array<f32>;

fn row_in_stack(expert: u32, column: u32) -> u32 {
    return expert * p.expert_rows[MATRIX] + p.first_row[MATRIX] + min(column, p.outputs[MATRIX] - 1u);
}

fn is_in_part(expert: u32, column: u32) -> bool {
    return column < p.outputs[MATRIX] && row_in_stack(expert, column) - p.part_start < p.part_rows;
}

fn any_is_in_part(expert: u32, first: u32, count: u32) -> bool {
    let start = row_in_stack(expert, first);
    return start + count > p.part_start && max(start, p.part_start) - p.part_start < p.part_rows;
}

// Where the weights of an output start. An output outside this part is clamped to a row inside it.
fn weights_offset(expert: u32, column: u32) -> u32 {
    let row_bytes = p.runs * 16u / BLOCK_VALUES * BLOCK_BYTES;
    return min(row_in_stack(expert, column) - p.part_start, p.part_rows - 1u) * row_bytes;
}

fn with_bias(expert: u32, column: u32, value: f32) -> f32 {
    if p.biased[MATRIX] != 0u {
        return value + bias[row_in_stack(expert, column)];
    }
    return value;
}
