// Each subgroup adds its lanes' sums before it leaves them in workgroup memory. A subgroup has at least four lanes.

const MAX_PARTS = LANES / 4u;

struct Lane {
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_invocation_id) member: u32,
}

fn part_count(lane: Lane) -> u32 {
    return lane.subgroups;
}

fn leave_sum(lane: Lane, at: u32, sum: vec4f) {
    let total = subgroupAdd(sum);
    if lane.member == 0u {
        partial[lane.subgroup * SUMS + at] = total;
    }
}
