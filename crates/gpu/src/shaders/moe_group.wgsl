// Lists the routes that lead to each expert: their number, and then up to `tokens` of them.

struct Parameters { tokens: u32, experts: u32, used: u32 }

var<immediate> p: Parameters;
@bind var<storage> experts: array<u32>;
@bind var<storage, read_write> queues: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let expert = workgroup_index(group) * 64u + lane;
    if expert >= p.experts {
        return;
    }
    let queue = expert * (p.tokens + 1u);
    var count = 0u;
    for (var route = 0u; route < p.tokens * p.used; route++) {
        if experts[route] == expert {
            count++;
            queues[queue + count] = route;
        }
    }
    queues[queue] = count;
}
