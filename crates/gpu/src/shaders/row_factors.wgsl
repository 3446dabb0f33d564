// For each row, the power of two that brings its largest value to about 2^14. A model's activations may be far beyond
// half precision's range.

struct Parameters { count: u32, fours: u32 }

var<immediate> p: Parameters;
@bind var<storage> input: array<vec4f>;
@bind var<storage, read_write> factors: array<f32>;

var<workgroup> largest: atomic<u32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let row = workgroup_index(group);
    if row >= p.count {
        return;
    }
    if lane == 0u {
        atomicStore(&largest, 0u);
    }
    workgroupBarrier();
    var sizes = vec4u();
    for (var i = lane; i < p.fours; i += 64u) {
        sizes = max(sizes, magnitude_bits(input[row * p.fours + i]));
    }
    atomicMax(&largest, max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
    workgroupBarrier();
    if lane == 0u {
        let exponent = max(atomicLoad(&largest) >> 23u, 64u);
        factors[row] = bitcast<f32>((2u * 127u + 14u - exponent) << 23u);
    }
}
