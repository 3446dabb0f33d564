// Stores one matrix's products.

@bind var<storage, read_write> output: array<f32>;

fn store(expert: u32, row: u32, column: u32, value: f32) {
    if is_in_part(expert, column) {
        let at = row * p.outputs[MATRIX] + column;
        if p.adds != 0u {
            output[at] += value;
        } else {
            output[at] = value;
        }
    }
}
