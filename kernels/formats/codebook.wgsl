// A table in shared memory. Lanes that read different entries of a constant are served one by
// one, so each workgroup does that only once.

var<workgroup> SELF: array<u32, SELF_WORDS>;

fn SELF_fill() {
    var constant_table = SELF_QUADS;
    for (var i = thread; i < SELF_WORDS / 4u; i += THREADS) {
        let quad = constant_table[i];
        @unroll for (var k = 0u; k < 4u; k++) {
            SELF[4u * i + k] = quad[k];
        }
    }
    workgroupBarrier();
}

fn SELF_at(indices: vec4<u32>) -> vec4<u32> {
    return vec4(SELF[indices.x], SELF[indices.y], SELF[indices.z], SELF[indices.w]);
}
