// Vulkan does not promise that lanes follow the local index, so the number comes from the lanes.

struct Invocation {
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
}

fn identify(invocation: Invocation) {
    subgroup = invocation.subgroup;
    thread = invocation.subgroup * SUBGROUP + invocation.lane % SUBGROUP;
}
