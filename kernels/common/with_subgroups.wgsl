// Vulkan does not promise that lanes follow the local index, so the number comes from the lanes.

struct Invocation {
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
}

fn identify(invocation: Invocation) {
    subgroup = invocation.subgroup;
    thread = invocation.subgroup * SUBGROUP + invocation.lane % SUBGROUP;
}

// For loop bounds that all threads have read from shared memory. Unless a driver can tell that they
// are equal, it guards every shuffle in the loop against divergence.
fn uniform_value(value: vec3<u32>) -> vec3<u32> {
    return subgroupBroadcastFirst(value);
}
