fn SELF_fill() {
    var constant_table = SELF_QUADS;
    for (var i = thread; i < SELF_WORDS / 4u; i += THREADS) {
        SELF_put(i, constant_table[i]);
    }
    workgroupBarrier();
}
