// Reads a quantized operand through its format's decoder.

@uses formats/chunk;
@requires const SELF_BLOCK: u32;
@requires alias SELF_Packed;
@requires var SELF_quads: array<vec4<u32>>;
@requires var SELF_pairs: array<vec2<u32>>;
@requires var SELF_words: array<u32>;
@requires fn SELF_decode(packed: SELF_Packed, chunk: u32) -> Chunk;
@requires fn SELF_fetch(start: u32, run: u32) -> SELF_Packed;
@requires fn SELF_start(index: u32) -> u32;

override SELF_LEN: u32; // elements in a row

// Entry `index` of a plane that starts `plane` bytes per block into the row, in entries of 16, 8
// and of 4 bytes.
fn SELF_load16(start: u32, plane: u32, index: u32) -> vec4<u32> {
    return SELF_quads[start + SELF_LEN / SELF_BLOCK * plane / 16u + index];
}

fn SELF_load8(start: u32, plane: u32, index: u32) -> vec2<u32> {
    return SELF_pairs[start * 2u + SELF_LEN / SELF_BLOCK * plane / 8u + index];
}

fn SELF_load4(start: u32, plane: u32, index: u32) -> u32 {
    return SELF_words[start * 4u + SELF_LEN / SELF_BLOCK * plane / 4u + index];
}

const SELF_RUN = 32u;

fn SELF_octet(packed: SELF_Packed, run: u32, octet: u32) -> mat2x4<f32> {
    return octet_values(SELF_decode(packed, run), octet);
}

fn SELF_4(index: u32) -> vec4<f32> {
    let column = index % SELF_LEN;
    let packed = SELF_fetch(SELF_start(index / SELF_LEN), column / 32u);
    let values = SELF_octet(packed, column / 32u, column / 8u % 4u);
    return select(values[0], values[1], column % 8u >= 4u);
}

fn SELF(index: u32) -> f32 {
    return SELF_4(index & ~3u)[index % 4u];
}
