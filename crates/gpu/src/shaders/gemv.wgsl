// GEMV, for up to TOKENS tokens and MATRICES matrices. A workgroup computes ROWS outputs of one matrix or, if GATED,
// of a gate and an up projection, which it then combines. `routing` is each route's expert.
//
// If NORMED, the input first goes through an RMS norm. Its weight is applied to the input, and its factor to the sums.
// The functions that end in `_any` call the given matrix's own.

const QUADS = ROWS / 4u;
const PRODUCT_SUMS = TOKENS * QUADS * select(1u, 2u, GATED);
const SQUARE_SUMS = (TOKENS + 3u) / 4u;
const SUMS = PRODUCT_SUMS + SQUARE_SUMS;

@bind var<storage> norm_weight: array<mat4x4f>;

var<workgroup> partial: array<vec4f, SUMS * MAX_PARTS>;

struct Task {
    expert: u32,
    // The first output, and the first token's row.
    first: u32,
    row: u32,
}

fn row_of(task: Task, token: u32) -> u32 {
    return task.row + min(token, p.tokens - 1u) * p.heads;
}

fn prepare(values: mat4x4f, run: u32) -> Input {
    var x = values;
    if NORMED {
        let w = norm_weight[run];
        x = mat4x4f(x[0] * w[0], x[1] * w[1], x[2] * w[2], x[3] * w[3]);
    }
    var prepared = Input(x, sum4(x[0] + x[1] + x[2] + x[3]), vec4u(), 0.0, 0.0);
    if INT8 {
        let sizes = max(max(magnitude_bits(x[0]), magnitude_bits(x[1])), max(magnitude_bits(x[2]), magnitude_bits(x[3])));
        let largest = bitcast<f32>(max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), 0x01000000u));
        let unit = x * (1.0 / largest);
        let bytes = vec4u(pack4x8snorm(unit[0]), pack4x8snorm(unit[1]), pack4x8snorm(unit[2]), pack4x8snorm(unit[3]));
        let first = dot4I8Packed(bytes.x, 0x01010101u) + dot4I8Packed(bytes.y, 0x01010101u);
        let second = dot4I8Packed(bytes.z, 0x01010101u) + dot4I8Packed(bytes.w, 0x01010101u);
        prepared.bytes = bytes;
        prepared.step = largest / 127.0;
        prepared.byte_sum = f32(first + second);
    }
    return prepared;
}

// Adds what all parts of the workgroup have left for one of the floats in SUMS vectors.
fn total(lane: Lane, index: u32) -> f32 {
    var sum = 0.0;
    for (var part = 0u; part < part_count(lane); part++) {
        sum += partial[part * SUMS + index / 4u][index % 4u];
    }
    return sum;
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, lane: Lane) {
    var matrix = 0u;
    var task = Task(group.y, (p.first_group + group.x) * ROWS, group.y);
    for (var earlier = 0u; !GATED && earlier + 1u < MATRICES; earlier++) {
        let outputs = (p.outputs[earlier] + ROWS - 1u) / ROWS * ROWS;
        if matrix == earlier && task.first >= outputs {
            task.first -= outputs;
            matrix++;
        }
    }
    if p.routed != 0u {
        task.expert = routing[group.y];
    }

    multiply_any(matrix, lane, task, 0u);
    if GATED {
        multiply_any(1u, lane, task, TOKENS * QUADS);
    }
    workgroupBarrier();

    let token = lane.index / ROWS;
    if token >= min(TOKENS, p.tokens) {
        return;
    }
    var factor = 1.0;
    if NORMED {
        factor = inverseSqrt(total(lane, 4u * PRODUCT_SUMS + token) / f32(16u * p.runs) + p.epsilon);
    }
    let column = task.first + lane.index % ROWS;
    var value = with_bias_any(matrix, task.expert, column, factor * total(lane, lane.index));
    if GATED {
        let up = with_bias_any(1u, task.expert, column, factor * total(lane, TOKENS * ROWS + lane.index));
        value = apply(value, up, true);
    }
    store_any(matrix, task.expert, row_of(task, token), column, value);
}
