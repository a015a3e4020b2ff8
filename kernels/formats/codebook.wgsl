// A table in shared memory. Lanes that read different entries of a constant are served one by
// one, so each workgroup does that only once.

@requires const SELF_WORDS: u32;

var<workgroup> SELF: array<u32, SELF_WORDS>;

fn SELF_put(i: u32, quad: vec4<u32>) {
    @unroll for (var k = 0u; k < 4u; k++) {
        SELF[4u * i + k] = quad[k];
    }
}

fn SELF_at(indices: vec4<u32>) -> vec4<u32> {
    return vec4(SELF[indices.x], SELF[indices.y], SELF[indices.z], SELF[indices.w]);
}
