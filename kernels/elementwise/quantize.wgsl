// Elementwise work whose result is stored as Q8_0 or Q4_0. Each thread encodes one block.

override BLOCKS: u32;     // in all
override ROW_BLOCKS: u32; // in a row

// Planes of 16 bytes per block before the scales: 2 for Q8_0, 1 for Q4_0.
const QUANT_PLANES = BITS / 4u;

fn nibbles(scaled: vec4<f32>) -> vec4<i32> {
    return min(vec4<i32>(scaled + 8.5), vec4(15));
}

fn run(group: u32) {
    let block = group * THREADS + thread;
    if block >= BLOCKS {
        return;
    }
    let place = destination_index(block * 32u);
    if place == NOWHERE {
        return;
    }

    var quads: array<vec4<f32>, 8>;
    var extreme = 0.0;
    @unroll for (var i = 0u; i < 8u; i++) {
        quads[i] = epilogue_4(block * 32u + i * 4u);
        @unroll for (var k = 0u; k < 4u; k++) {
            extreme = select(extreme, quads[i][k], abs(quads[i][k]) > abs(extreme));
        }
    }
    let scale = select(extreme / -8.0, abs(extreme) / 127.0, BITS == 8u);
    let inverse = select(1.0 / scale, 0.0, scale == 0.0);

    let start = destination_start(place / 32u / ROW_BLOCKS) * 4u;
    let column = place / 32u % ROW_BLOCKS;
    @unroll for (var i = 0u; i < 4u; i++) {
        let low = quads[i] * inverse;
        let high = quads[i + 4u] * inverse;
        let at = start + column * 4u + i;
        if BITS == 8u {
            atomicStore(&destination_words[at], pack_bytes(vec4<i32>(low + 0.5 * sign(low))));
            let rounded = vec4<i32>(high + 0.5 * sign(high));
            atomicStore(&destination_words[at + ROW_BLOCKS * 4u], pack_bytes(rounded));
        } else {
            atomicStore(&destination_words[at], pack_bytes(nibbles(low) + 16 * nibbles(high)));
        }
    }
    let scales = start + ROW_BLOCKS * QUANT_PLANES * 4u;
    destination_store_half(scales * 2u + column, pack_f16(vec2(scale, 0.0)));
}
