// Every lane leaves its own sums in workgroup memory.

const MAX_PARTS = LANES;

struct Lane {
    @builtin(local_invocation_index) index: u32,
}

fn part_count(lane: Lane) -> u32 {
    return LANES;
}

fn leave_sum(lane: Lane, at: u32, sum: vec4f) {
    partial[lane.index * SUMS + at] = sum;
}
