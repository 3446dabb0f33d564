// Unpacks the rows that `indices` names. The buffer holds only some of the table's rows; others are left alone.

struct Parameters { count: u32, runs: u32, row_bytes: u32, part_start: u32, part_rows: u32 }

var<immediate> p: Parameters;
@bind var<storage> indices: array<u32>;
@bind var<storage, read_write> output: array<mat4x4f>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at >= p.count * p.runs {
        return;
    }
    let row = indices[at / p.runs] - p.part_start;
    if row < p.part_rows {
        output[at] = values_of(unpack(row * p.row_bytes, at % p.runs));
    }
}
