// The `k` largest of each chunk of a row, as pairs of a value and its index, in ascending order of index. Of equal values
// the earlier wins, and NaN is larger than any number. A radix select finds the k-th largest, a byte at a time.

struct Parameters {
    count: u32,
    width: u32,
    // At least `k`.
    chunk: u32,
    k: u32,
    // Whether the input is pairs too, from an earlier dispatch.
    paired: u32,
}

var<immediate> p: Parameters;
@bind var<storage> input: array<u32>;
@bind var<storage, read_write> output: array<vec2u>;

const LANES = 256u;

// A count for each lane, and after them the sum of each 16 counts.
var<workgroup> counts: array<atomic<u32>, LANES + 16u>;
// The next byte of the k-th largest, and how many values have a larger one.
var<workgroup> found: vec2u;

fn pair_at(row: u32, index: u32) -> vec2u {
    let at = row * p.width + index;
    if index >= p.width {
        return vec2u(MINUS_INFINITY_BITS, index);
    }
    if p.paired != 0u {
        return vec2u(input[2u * at], input[2u * at + 1u]);
    }
    return vec2u(input[at], index);
}

// An integer that is smaller for a larger value.
fn rank_of(value: u32) -> u32 {
    let size = value & 0x7FFFFFFFu;
    return select(select(0x80000000u + size, 0x80000000u - size, value == size), 0u, size > 0x7F800000u);
}

fn clear_counts(lane: u32) {
    workgroupBarrier();
    atomicStore(&counts[lane], 0u);
    atomicStore(&counts[LANES + lane % 16u], 0u);
    workgroupBarrier();
}

fn add_count(index: u32, count: u32) {
    atomicAdd(&counts[index], count);
    atomicAdd(&counts[LANES + index / 16u], count);
}

fn counts_before(index: u32) -> u32 {
    workgroupBarrier();
    var sum = 0u;
    for (var i = 0u; i < index / 16u; i++) {
        sum += atomicLoad(&counts[LANES + i]);
    }
    for (var i = index / 16u * 16u; i < index; i++) {
        sum += atomicLoad(&counts[i]);
    }
    return sum;
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let task = workgroup_index(group);
    if task >= p.count {
        return;
    }
    let chunks = (p.width + p.chunk - 1u) / p.chunk;
    let row = task / chunks;
    let first = task % chunks * p.chunk;

    // The rank of the k-th largest, and how many values of that rank are kept.
    var last_rank = 0u;
    var ties = p.k;
    for (var known = 0u; known < 32u; known += 8u) {
        clear_counts(lane);
        for (var i = lane; i < p.chunk; i += LANES) {
            let rank = rank_of(pair_at(row, first + i).x) >> (24u - known);
            if rank >> 8u == last_rank {
                add_count(rank & 0xFFu, 1u);
            }
        }
        let before = counts_before(lane);
        if before < ties && before + atomicLoad(&counts[lane]) >= ties {
            found = vec2u(lane, before);
        }
        workgroupBarrier();
        last_rank = (last_rank << 8u) | found.x;
        ties -= found.y;
    }

    // Each lane takes a stretch of the chunk. It counts its larger values and its ties, and then writes them in order.
    let stretch = (p.chunk + LANES - 1u) / LANES;
    let start = first + min(lane * stretch, p.chunk);
    let end = first + min((lane + 1u) * stretch, p.chunk);
    var own = vec2u();
    for (var i = start; i < end; i++) {
        let rank = rank_of(pair_at(row, i).x);
        own += vec2u(u32(rank < last_rank), u32(rank == last_rank));
    }
    clear_counts(lane);
    add_count(lane, own.x);
    var larger = counts_before(lane);
    clear_counts(lane);
    add_count(lane, own.y);
    var equal = counts_before(lane);
    for (var i = start; i < end; i++) {
        let pair = pair_at(row, i);
        let rank = rank_of(pair.x);
        if rank < last_rank || (rank == last_rank && equal < ties) {
            output[task * p.k + larger + min(equal, ties)] = pair;
        }
        larger += u32(rank < last_rank);
        equal += u32(rank == last_rank);
    }
}
