// Fills a codebook from a constant table.

@uses formats/codebook;
@requires const SELF_QUADS: array<vec4<u32>, SELF_WORDS / 4u>;
@requires const SELF_WORDS: u32;

fn SELF_fill() {
    @read_only var table = SELF_QUADS;
    for (var i = thread; i < SELF_WORDS / 4u; i += THREADS) {
        SELF_put(i, table[i]);
    }
    workgroupBarrier();
}
