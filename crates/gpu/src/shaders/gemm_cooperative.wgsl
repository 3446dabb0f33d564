// GEMM on cooperative matrices of SIZE by SIZE. Each of four subgroups takes 16 of the outputs. LANES is four times the
// largest size of a subgroup, and where subgroups are smaller, the later ones repeat the work of the first four.

// A row of a tile is padded, so that rows start in different banks.
const STRIDE = 40u;
const DOWN = ROWS / SIZE;
const ACROSS = 16u / SIZE;

var<workgroup> weights: array<Stored, OUTPUTS * STRIDE>;
var<workgroup> inputs: array<Stored, ROWS * STRIDE>;
var<workgroup> results: array<f32, ROWS * OUTPUTS>;
var<workgroup> is_busy: u32;

@compute @workgroup_size(LANES)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) lane: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let tile = tile_of(group);
    // Cooperative operations need control flow that the compiler can see to be uniform.
    if lane == 0u {
        is_busy = u32(has_work(tile));
    }
    if workgroupUniformLoad(&is_busy) == 0u {
        return;
    }
    let first_output = subgroup % 4u * 16u;
    var sums: array<SumMatrix, DOWN * ACROSS>;
    for (var run = 0u; run < p.runs; run += 2u) {
        for (var at = lane; at < 2u * OUTPUTS; at += LANES) {
            let unpacked = tile_weights(tile, at / 2u, run + at % 2u);
            for (var i = 0u; i < 16u; i++) {
                weights[at / 2u * STRIDE + at % 2u * 16u + i] = Stored(unpacked[i / 4u][i % 4u]);
            }
        }
        for (var at = lane; at < 2u * ROWS; at += LANES) {
            let loaded = tile_inputs(tile, at / 2u, run + at % 2u);
            for (var i = 0u; i < 16u; i++) {
                inputs[at / 2u * STRIDE + at % 2u * 16u + i] = Stored(loaded[i / 4u][i % 4u]);
            }
        }
        workgroupBarrier();
        for (var k = 0u; k < 32u; k += SIZE) {
            for (var across = 0u; across < ACROSS; across++) {
                let right = coopLoad<RightMatrix>(&weights[(first_output + across * SIZE) * STRIDE + k], STRIDE);
                for (var down = 0u; down < DOWN; down++) {
                    let left = coopLoadT<LeftMatrix>(&inputs[down * SIZE * STRIDE + k], STRIDE);
                    sums[down * ACROSS + across] = coopMultiplyAdd(left, right, sums[down * ACROSS + across]);
                }
            }
        }
        workgroupBarrier();
    }
    for (var i = 0u; i < DOWN * ACROSS; i++) {
        coopStoreT(sums[i], &results[i / ACROSS * SIZE * OUTPUTS + first_output + i % ACROSS * SIZE], OUTPUTS);
    }
    workgroupBarrier();
    for (var at = lane; at < ROWS * OUTPUTS; at += LANES) {
        store_in_tile(tile, at / OUTPUTS, at % OUTPUTS, results[at]);
    }
}
