// The Walsh-Hadamard transform, in place, of each run of `length` values: a power of two up to 1,024.

struct Parameters { count: u32, length: u32 }

var<immediate> p: Parameters;
@bind var<storage, read_write> values: array<f32>;

const LANES = 64u;

var<workgroup> run: array<f32, 1024>;

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    if workgroup_index(group) >= p.count {
        return;
    }
    let first = workgroup_index(group) * p.length;
    for (var i = lane; i < p.length; i += LANES) {
        run[i] = values[first + i];
    }
    workgroupBarrier();
    for (var gap = 1u; gap < p.length; gap *= 2u) {
        for (var pair = lane; pair < p.length / 2u; pair += LANES) {
            let at = 2u * pair - pair % gap;
            let a = run[at];
            let b = run[at + gap];
            run[at] = a + b;
            run[at + gap] = a - b;
        }
        workgroupBarrier();
    }
    for (var i = lane; i < p.length; i += LANES) {
        values[first + i] = run[i] * inverseSqrt(f32(p.length));
    }
}
