// RoPE by itself, in place.

struct Parameters { count: u32, heads: u32, head_dim: u32, pairs: u32, adjacent: u32 }

var<immediate> p: Parameters;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at < p.count {
        rotate_in_place(at);
    }
}
