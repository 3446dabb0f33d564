// GEMV, for one token or a few. A workgroup computes four outputs, so that each input it loads serves four weights.
// `routing` is each route's expert.

const LANES = 64u;

var<workgroup> partial: array<vec4f, LANES>;

fn dot_run(row: u32, run: u32, x: mat4x4f, total: f32) -> f32 {
    let weights = unpack(row, run);
    return weights.scale * dot16(weights.codes, x) + weights.offset * total;
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let first = workgroup_index(group) * 4u;
    let row = group.y;
    var expert = 0u;
    if p.expert_rows != 0u {
        expert = routing[row];
    }
    var starts: vec4u;
    var wanted = false;
    for (var i = 0u; i < 4u; i++) {
        starts[i] = weights_offset(expert, first + i);
        wanted |= is_in_part(expert, first + i);
    }
    var sums = vec4f();
    for (var run = lane; wanted && run < p.runs; run += LANES) {
        let at = (row / p.rows_per_input * p.runs + run) * 4u;
        let x = mat4x4f(input[at], input[at + 1u], input[at + 2u], input[at + 3u]);
        let total = sum4(x[0] + x[1] + x[2] + x[3]);
        sums += vec4f(
            dot_run(starts.x, run, x, total),
            dot_run(starts.y, run, x, total),
            dot_run(starts.z, run, x, total),
            dot_run(starts.w, run, x, total),
        );
    }
    partial[lane] = sums;
    workgroupBarrier();
    if lane < 8u {
        for (var other = lane + 8u; other < LANES; other += 8u) {
            sums += partial[other];
        }
        partial[lane] = sums;
    }
    workgroupBarrier();
    if lane < 4u {
        var sum = 0.0;
        for (var other = 0u; other < 8u; other++) {
            sum += partial[other][lane];
        }
        store(expert, row, first + lane, sum);
    }
}
