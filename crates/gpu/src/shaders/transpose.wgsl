// Transposes each of several matrices of `rows` by `columns`.

struct Parameters { count: u32, rows: u32, columns: u32 }

var<immediate> p: Parameters;
@bind var<storage> input: array<f32>;
@bind var<storage, read_write> output: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at < p.count {
        let within = at % (p.rows * p.columns);
        output[at] = input[at - within + within % p.rows * p.columns + within / p.rows];
    }
}
