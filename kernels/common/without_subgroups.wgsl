// The baseline: SUBGROUP is 1, and every invocation counts as a subgroup of its own.

struct Invocation {
    @builtin(local_invocation_index) index: u32,
}

fn identify(invocation: Invocation) {
    subgroup = invocation.index;
    thread = invocation.index;
}

fn uniform_value(value: vec3<u32>) -> vec3<u32> {
    return value;
}
