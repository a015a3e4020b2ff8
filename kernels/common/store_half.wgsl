// Stores 16 bits. The other half of the word may belong to another thread.

fn SELF_store_half(at: u32, bits: u32) {
    let shift = at % 2u * 16u;
    atomicAnd(&SELF_words[at / 2u], ~(0xffffu << shift));
    atomicOr(&SELF_words[at / 2u], bits << shift);
}
