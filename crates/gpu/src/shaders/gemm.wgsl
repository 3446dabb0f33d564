// GEMM, for many tokens. A workgroup computes 64 outputs for 32 rows, 32 inputs at a time: each lane unpacks one
// run into shared memory, and then sums a block of four outputs by four rows. `routing` is from `moe_group.wgsl`.

const OUTPUTS = 64u;
const ROWS = 32u;

// Both are [four inputs][output or row], so that neighbouring lanes read neighbouring entries.
var<workgroup> weights: array<vec4f, 8u * OUTPUTS>;
var<workgroup> inputs: array<vec4f, 8u * ROWS>;

fn row_of(expert: u32, place: u32) -> u32 {
    if p.expert_rows == 0u {
        return place;
    }
    return routing[expert * (p.tokens + 1u) + 1u + place];
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let tiles = (p.tokens + ROWS - 1u) / ROWS;
    let expert = group.y / tiles;
    let first_place = group.y % tiles * ROWS;
    let first = workgroup_index(group) * OUTPUTS;
    var places = p.count;
    if p.expert_rows != 0u {
        places = routing[expert * (p.tokens + 1u)];
    }
    let start = row_in_stack(expert, first);
    if first_place >= places || start + OUTPUTS <= p.part_start || start >= p.part_start + p.part_rows {
        return;
    }

    let my_weights = weights_offset(expert, first + lane % OUTPUTS);
    let my_input = row_of(expert, min(first_place + lane % ROWS, places - 1u)) / p.rows_per_input * p.runs * 4u;
    let column = lane % 16u;
    let place = lane / 16u;
    var sums = mat4x4f();
    for (var run = 0u; run < p.runs; run += 2u) {
        let side = lane / OUTPUTS;
        let values = values_of(unpack(my_weights, min(run + side, p.runs - 1u)));
        let to = side * 4u * OUTPUTS + lane % OUTPUTS;
        weights[to] = values[0];
        weights[to + OUTPUTS] = values[1];
        weights[to + 2u * OUTPUTS] = values[2];
        weights[to + 3u * OUTPUTS] = values[3];
        let fours = min(p.runs - run, 2u) * 4u;
        for (var four = lane / ROWS; four < fours; four += 4u) {
            inputs[four * ROWS + lane % ROWS] = input[my_input + run * 4u + four];
        }
        workgroupBarrier();
        for (var four = 0u; four < fours; four++) {
            let w = four * OUTPUTS + column;
            let x = four * ROWS + place;
            sums += transpose(mat4x4f(weights[w], weights[w + 16u], weights[w + 32u], weights[w + 48u]))
                * mat4x4f(inputs[x], inputs[x + 8u], inputs[x + 16u], inputs[x + 24u]);
        }
        workgroupBarrier();
    }
    for (var j = 0u; j < 4u; j++) {
        let at = first_place + place + 8u * j;
        for (var i = 0u; i < 4u && at < places; i++) {
            store(expert, row_of(expert, at), first + column + 16u * i, sums[j][i]);
        }
    }
}
