// For software drivers. Mesa 22's takes minutes to compile a large table, so the generated
// `SELF_choose` finds a quad by comparing its number with each.

@uses formats/codebook;
@requires const SELF_WORDS: u32;
@requires fn SELF_choose(i: u32) -> vec4<u32>;

fn SELF_fill() {
    for (var i = thread; i < SELF_WORDS / 4u; i += THREADS) {
        SELF_put(i, SELF_choose(i));
    }
    workgroupBarrier();
}
