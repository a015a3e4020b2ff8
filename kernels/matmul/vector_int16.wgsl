// The integer products of `vector.wgsl`. Activations are rounded to 16 bits, with one scale for each
// run. Each is `256 × high + low` in signed bytes, and both bytes meet the weights' quants in packed
// dot products. A single byte is cheaper, but shows in a model's logits.

@uses formats/chunk, matmul/bytes, matmul/product, matmul/vector;
@requires const PANEL_RUNS, TOKENS: u32;
@requires fn weight_decode(packed: Packed, chunk: u32) -> Chunk;
@requires fn run_max(value: u32) -> u32;

// Whether both halves of a chunk of weights have the same scale and bias.
override HAS_ONE_SCALE: bool;

// The largest number that two signed bytes make.
const TOP_LEVEL = 256.0 * 127.0 + 127.0;
// Below this, the scale would be subnormal.
const LEAST_RANGE = 1e-33f;

// Each octet's high bytes (xy) and its low ones (zw). Lanes read neighbouring runs, so the run is
// the last index. The padding spreads the writes.
var<workgroup> staged_bytes: array<array<vec4<u32>, PANEL_RUNS + 2u>, TOKENS * 4u>;
// For each half of a run the sum of its rounded values (xz), and the run's scale (y and w).
var<workgroup> staged_scales: array<array<vec4<f32>, PANEL_RUNS>, TOKENS>;

// Rounds four values times `factor`, and gives their high bytes and their low ones.
fn split_into_bytes(values: vec4<f32>, factor: f32) -> vec2<u32> {
    // With 128 added, the upper byte is the high one, and the lower is the low one plus 128.
    let bits = bitcast<vec4<u32>>(fma(values, vec4(factor), vec4(ROUNDER + 128.0)));
    let pairs = (bits.xy & vec2(0xffffu)) | (bits.zw << vec2(16u));
    let high = ((pairs.x >> 8u) & 0x00ff00ffu) | (pairs.y & 0xff00ff00u);
    let low = (pairs.x & 0x00ff00ffu) | ((pairs.y << 8u) & 0xff00ff00u);
    return vec2(high, low ^ 0x80808080u);
}

// Adds the dots of eight quants with an octet's high bytes (x), and with its low ones (y). In one
// chain, each addition is a part of its dot product's instruction.
fn add_octet(dots: vec2<i32>, quants: vec2<u32>, octet: vec4<u32>) -> vec2<i32> {
    let first_four = dots + vec2(dot4I8Packed(quants.x, octet.x), dot4I8Packed(quants.x, octet.z));
    return first_four + vec2(dot4I8Packed(quants.y, octet.y), dot4I8Packed(quants.y, octet.w));
}

fn whole_dot(dots: vec2<i32>) -> f32 {
    return f32(dots.x * 256 + dots.y);
}

// Four neighbouring lanes bring a run.
fn stage_octet(token: u32, octet: u32, values: mat2x4<f32>, stores: bool) {
    let largest = run_max(max(largest_magnitude_bits(values[0]), largest_magnitude_bits(values[1])));
    let range = bitcast<f32>(max(largest, bitcast<u32>(LEAST_RANGE)));
    let factor = TOP_LEVEL / range;
    let bytes = vec4(split_into_bytes(values[0], factor), split_into_bytes(values[1], factor)).xzyw;
    let own_sum = whole_dot(add_octet(vec2(0), vec2(0x01010101u), bytes));
    let sum = own_sum + subgroupShuffleXor(own_sum, 1u);

    let run = octet / 4u;
    let lane = octet % 4u;
    if stores {
        staged_bytes[token * 4u + lane][run] = bytes;
        staged_scales[token][run][lane] = range * (1.0 / TOP_LEVEL) * select(sum, 1.0, lane % 2u == 1u);
    }
}

fn add_chunk(sum: f32, chunk: Chunk, x: array<vec4<u32>, 4>, scales: vec4<f32>) -> f32 {
    let first = add_octet(add_octet(vec2(0), chunk.low.xy, x[0]), chunk.low.zw, x[1]);
    let carried = select(vec2(0), first, HAS_ONE_SCALE);
    let second = add_octet(add_octet(carried, chunk.high.xy, x[2]), chunk.high.zw, x[3]);
    if HAS_ONE_SCALE {
        return fma(whole_dot(second) * scales.y, chunk.scale.x, fma(scales.x + scales.z, chunk.bias.x, sum));
    }
    let dots = vec2(whole_dot(first), whole_dot(second)) * scales.y;
    return add_dot(sum, vec4(chunk.bias, chunk.scale), vec4(scales.xz, dots));
}

// Quantized weights are finite, so the zeros that stand-ins meet silence them.
fn accumulate(buffer: u32, run: u32, staged_run: u32, is_real: bool) {
    var chunks: array<Chunk, LANE_ROWS>;
    @unroll for (var row = 0u; row < LANE_ROWS; row++) {
        chunks[row] = weight_decode(in_flight[buffer][row], run);
    }
    @unroll for (var token = 0u; token < TOKENS; token++) {
        var x: array<vec4<u32>, 4>;
        @unroll for (var octet = 0u; octet < 4u; octet++) {
            x[octet] = staged_bytes[token * 4u + octet][staged_run];
        }
        let scales = staged_scales[token][staged_run];
        @unroll for (var row = 0u; row < LANE_ROWS; row++) {
            sums[row][token] = add_chunk(sums[row][token], chunks[row], x, scales);
        }
    }
}
