// Moves the bits of a block between GGUF's order and that of the planes, a byte at a time.

@requires const TERMS: u32;
// For each byte of a block's planes: where its plane starts, and above that its length.
@requires var planes: array<u32, planes_WORDS>;
// TERMS for each byte that is written: a mask of 8 bits, a shift of 4, and the byte that is read.
@requires var moves: array<u32, moves_WORDS>;
@requires const planes_WORDS, moves_WORDS: u32;
@requires fn source_byte(row: u32, block: u32, byte: u32) -> u32;

@varying override ROWS: u32;
override ROW_BLOCKS: u32;

fn plane_of(byte: u32) -> vec2<u32> {
    return vec2(planes[byte] & 255u, planes[byte] >> 8u);
}

fn moved_byte(row: u32, block: u32, byte: u32) -> u32 {
    var bits = 0u;
    for (var i = 0u; i < TERMS; i++) {
        let term = moves[byte * TERMS + i];
        let shifted = (source_byte(row, block, term >> 12u) << 8u) >> ((term >> 8u) & 15u);
        bits |= shifted & term & 255u;
    }
    return bits;
}
