// Lays rows of GGUF's blocks out as planes. A thread writes WORDS_EACH words.

@uses formats/moves;
@requires const WORDS_EACH, BLOCK_BYTES: u32;
@requires var destination_words: array<atomic<u32>>;
@requires fn destination_start(index: u32) -> u32;
@requires fn x(index: u32) -> i32;

fn source_byte(row: u32, block: u32, byte: u32) -> u32 {
    return u32(x((row * ROW_BLOCKS + block) * BLOCK_BYTES + byte));
}

// The byte at an offset in a row of planes, whose padding is zeros.
fn planar_byte(row: u32, offset: u32) -> u32 {
    let inside = min(offset, ROW_BLOCKS * BLOCK_BYTES - 1u);
    let plane = plane_of(inside / ROW_BLOCKS);
    let within = inside - plane.x * ROW_BLOCKS;
    let byte = moved_byte(row, within / plane.y, plane.x + within % plane.y);
    return select(0u, byte, inside == offset);
}

fn run(group: u32) {
    let row_words = 4u * div_ceil(ROW_BLOCKS * BLOCK_BYTES, 16u);
    for (var i = 0u; i < WORDS_EACH; i++) {
        let index = (group * WORDS_EACH + i) * THREADS + thread;
        let row = index / row_words;
        if row < ROWS {
            var word = 0u;
            @unroll for (var k = 0u; k < 4u; k++) {
                word |= planar_byte(row, index % row_words * 4u + k) << (8u * k);
            }
            atomicStore(&destination_words[4u * destination_start(row) + index % row_words], word);
        }
    }
}
