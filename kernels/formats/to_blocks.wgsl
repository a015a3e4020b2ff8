// Collects GGUF's blocks from rows of planes. A thread writes WORDS_EACH words.

@uses formats/moves;
@requires const WORDS_EACH, BLOCK_BYTES: u32;
@requires var x_words: array<u32>;
@requires fn x_start(index: u32) -> u32;
@requires fn destination_store(index: u32, value: i32);

fn source_byte(row: u32, block: u32, byte: u32) -> u32 {
    let plane = plane_of(byte);
    let offset = plane.x * ROW_BLOCKS + block * plane.y + byte - plane.x;
    return (x_words[4u * x_start(row) + offset / 4u] >> (offset % 4u * 8u)) & 255u;
}

fn run(group: u32) {
    for (var i = 0u; i < 4u * WORDS_EACH; i++) {
        let index = (group * 4u * WORDS_EACH + i) * THREADS + thread;
        let block = index / BLOCK_BYTES;
        if block < ROWS * ROW_BLOCKS {
            let byte = moved_byte(block / ROW_BLOCKS, block % ROW_BLOCKS, index % BLOCK_BYTES);
            destination_store(index, i32(byte));
        }
    }
}
