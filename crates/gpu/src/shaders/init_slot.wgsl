// Fills one slot of a buffer with a copy of another, or with zeros.

struct Parameters { size: u32, slot: u32, copies: u32, source: u32 }

var<immediate> p: Parameters;
@bind var<storage, read_write> slots: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let at = workgroup_index(group) * 64u + lane;
    if at < p.size {
        slots[p.slot * p.size + at] = select(0u, slots[p.source * p.size + at], p.copies != 0u);
    }
}
