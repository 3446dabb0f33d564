// GEMM, for many tokens. Each lane unpacks one run into workgroup memory, and then sums blocks of four outputs by four
// rows.

const BLOCKS = ROWS / 32u;

// Both are [four inputs][output or row], so that neighbouring lanes read neighbouring entries.
var<workgroup> weights: array<vec4<Stored>, 8u * OUTPUTS>;
var<workgroup> inputs: array<vec4<Stored>, 8u * ROWS>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let tile = tile_of(group);
    if !has_work(tile) {
        return;
    }
    let column = lane % 16u;
    let place = lane / 16u;
    var sums: array<mat4x4f, BLOCKS>;
    for (var run = 0u; run < p.runs; run += 2u) {
        let unpacked = tile_weights(tile, lane % OUTPUTS, run + lane / OUTPUTS);
        for (var i = 0u; i < 4u; i++) {
            weights[(lane / OUTPUTS * 4u + i) * OUTPUTS + lane % OUTPUTS] = vec4<Stored>(unpacked[i]);
        }
        if lane < 2u * ROWS {
            let loaded = tile_inputs(tile, lane % ROWS, run + lane / ROWS);
            for (var i = 0u; i < 4u; i++) {
                inputs[(lane / ROWS * 4u + i) * ROWS + lane % ROWS] = vec4<Stored>(loaded[i]);
            }
        }
        workgroupBarrier();
        for (var four = 0u; four < min(p.runs - run, 2u) * 4u; four++) {
            let w = four * OUTPUTS + column;
            let left = mat4x4f(vec4f(weights[w]), vec4f(weights[w + 16u]), vec4f(weights[w + 32u]), vec4f(weights[w + 48u]));
            for (var block = 0u; block < BLOCKS; block++) {
                let x = four * ROWS + 32u * block + place;
                let right = mat4x4f(vec4f(inputs[x]), vec4f(inputs[x + 8u]), vec4f(inputs[x + 16u]), vec4f(inputs[x + 24u]));
                sums[block] += transpose(left) * right;
            }
        }
        workgroupBarrier();
    }
    for (var j = 0u; j < 4u * BLOCKS; j++) {
        for (var i = 0u; i < 4u; i++) {
            store_in_tile(tile, place + 8u * j, column + 16u * i, sums[j / 4u][j % 4u][i]);
        }
    }
}
