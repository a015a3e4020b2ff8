// Stores element `at` of 8 or 16 bits. The rest of its word may belong to other threads.

@requires var SELF_words: array<atomic<u32>>;

fn SELF_store_bits(at: u32, width: u32, bits: u32) {
    let word = at / (32u / width);
    let shift = at % (32u / width) * width;
    atomicAnd(&SELF_words[word], ~(((1u << width) - 1u) << shift));
    atomicOr(&SELF_words[word], bits << shift);
}
