// Elementwise work whose result is stored in blocks of 32 with BITS bits each. Each thread encodes
// one block, as `dtype/blocks/pack.rs` does, into the planes that `formats/` describes. Values that
// were f16 often lie halfway between two levels, so every step must round as it does there.

@requires const BITS: u32;
@requires var destination_words: array<atomic<u32>>;
@requires fn destination_index, destination_start(index: u32) -> u32;
@requires fn epilogue_4(index: u32) -> vec4<f32>;
@requires fn destination_store_bits(at: u32, width: u32, bits: u32);

@varying override BLOCKS: u32; // in all
override ROW_BLOCKS: u32; // in a row
override IS_AFFINE: bool; // Q4_1, Q5_1
override IS_NONLINEAR: bool; // IQ4_NL

const TOP = (1 << BITS) - 1;

var<private> values: array<vec4<f32>, 8>;
var<private> fields: array<vec4<i32>, 8>;

fn reciprocal(scale: f32) -> f32 {
    return select(nearest_quotient(1.0, scale), 0.0, scale == 0.0);
}

// The first value of the largest magnitude, or a NaN if there is one.
fn peak() -> f32 {
    var peak = 0.0;
    @unroll for (var i = 0u; i < 32u; i++) {
        let value = values[i / 4u][i % 4u];
        peak = select(peak, value, magnitude_bits(value) > magnitude_bits(peak));
    }
    return peak;
}

// Each of these fills `fields`, and returns the scale and the bias.

fn round_symmetric() -> vec2<f32> {
    @precise
    const ZERO = f32(TOP / 2 + 1);
    let scale = select(peak() / -ZERO, nearest_quotient(abs(peak()), 127.0), BITS == 8u);
    @unroll for (var i = 0u; i < 8u; i++) {
        let scaled = values[i] * reciprocal(scale);
        let signed = vec4<i32>(scaled + 0.5 * sign(scaled));
        fields[i] = select(min(vec4<i32>(scaled + (ZERO + 0.5)), vec4(TOP)), signed, BITS == 8u);
    }
    return vec2(scale, 0.0);
}

fn round_affine() -> vec2<f32> {
    @precise
    var range = values[0].xx;
    @unroll for (var i = 0u; i < 8u; i++) {
        range = vec2(min(range.x, -max4(-values[i])), max(range.y, max4(values[i])));
    }
    let scale = select(nearest_quotient(range.y - range.x, f32(TOP)), peak(), is_nan(peak()));
    @unroll for (var i = 0u; i < 8u; i++) {
        fields[i] = min(vec4<i32>((values[i] - range.x) * reciprocal(scale) + 0.5), vec4(TOP));
    }
    return vec2(scale, range.x);
}

fn round_to_levels() -> vec2<f32> {
    @precise
    var levels = array<f32, 16>(
        -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
    );
    let scale = nearest_quotient(peak(), levels[0]);
    // The scale is then fitted to the chosen levels, by the quotient of these two sums.
    var sums = vec2(0.0);
    for (var i = 0u; i < 8u; i++) {
        let scaled = values[i] * reciprocal(scale);
        var chosen = vec4(levels[0]);
        @unroll for (var level = 1u; level < 16u; level++) {
            let is_nearer = scaled * 2.0 >= vec4(levels[level - 1u] + levels[level]);
            fields[i] += vec4<i32>(is_nearer);
            chosen = select(chosen, vec4(levels[level]), is_nearer);
        }
        let weighted = scaled * chosen;
        @unroll for (var k = 0u; k < 4u; k++) {
            sums += weighted[k] * vec2(scaled[k] * scaled[k], weighted[k]);
        }
    }
    return vec2(select(scale, scale * nearest_quotient(sums.x, sums.y), sums.y > 0.0), 0.0);
}

// Q5_0 keeps them in order. Q5_1 has that of element 4w + b in bit w of byte b.
fn fifth_bits() -> u32 {
    var bits = 0u;
    @unroll for (var i = 0u; i < 32u; i++) {
        bits |= u32(fields[i / 4u][i % 4u] >> 4u) << select(i, i % 4u * 8u + i / 4u, IS_AFFINE);
    }
    return bits;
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
    @unroll for (var i = 0u; i < 8u; i++) {
        values[i] = epilogue_4(block * 32u + i * 4u);
    }
    var line: vec2<f32>;
    if IS_AFFINE {
        line = round_affine();
    } else if IS_NONLINEAR {
        line = round_to_levels();
    } else {
        line = round_symmetric();
    }

    let start = destination_start(place / 32u / ROW_BLOCKS) * 4u;
    let column = place / 32u % ROW_BLOCKS;
    @unroll for (var i = 0u; i < 4u; i++) {
        let at = start + column * 4u + i;
        if BITS == 8u {
            atomicStore(&destination_words[at], pack_bytes(fields[i]));
            atomicStore(&destination_words[at + ROW_BLOCKS * 4u], pack_bytes(fields[i + 4u]));
        } else {
            let nibbles = (fields[i] & vec4(15)) + 16 * fields[i + 4u];
            atomicStore(&destination_words[at], pack_bytes(nibbles));
        }
    }
    if BITS == 5u {
        atomicStore(&destination_words[start + ROW_BLOCKS * 4u + column], fifth_bits());
    }
    let scales = start + ROW_BLOCKS * BITS;
    if IS_AFFINE {
        atomicStore(&destination_words[scales + column], pack_f16(line));
    } else {
        destination_store_bits(scales * 2u + column, 16u, pack_f16(line));
    }
}
