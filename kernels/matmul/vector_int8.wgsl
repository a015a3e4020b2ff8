// The integer products of `vector.wgsl`: activations are rounded to 8 bits, with one scale for
// each 16, and meet the weights' quants in packed dot products.

@uses formats/chunk, matmul/bytes, matmul/product, matmul/vector;
@requires const PANEL_RUNS, TOKENS: u32;
@requires fn weight_decode(packed: Packed, chunk: u32) -> Chunk;

// Lanes read neighbouring runs, so the run is the last index.
var<workgroup> staged_quants: array<array<vec4<u32>, PANEL_RUNS + 4u>, TOKENS * 2u>;
// For each half of a run its scale (xy), and the sum of its rounded values (zw).
var<workgroup> staged_scales: array<array<vec4<f32>, PANEL_RUNS>, TOKENS>;

// Two neighbouring lanes bring the 16 values that share a scale.
fn stage_octet(token: u32, octet: u32, values: mat2x4<f32>, stores: bool) {
    let own_largest = max(largest_magnitude_bits(values[0]), largest_magnitude_bits(values[1]));
    let largest = bitcast<f32>(max(own_largest, subgroupShuffleXor(own_largest, 1u)));
    let scale = largest * (1.0 / 127.0);
    let first = round_to_bytes(values[0], largest);
    let second = round_to_bytes(values[1], largest);
    let own_sum = dot4I8Packed(first, 0x01010101u) + dot4I8Packed(second, 0x01010101u);
    let sum = own_sum + subgroupShuffleXor(own_sum, 1u);

    let run = octet / 4u;
    let half = octet / 2u % 2u;
    let lane = octet % 2u;
    if stores {
        staged_quants[token * 2u + half][run][lane * 2u] = first;
        staged_quants[token * 2u + half][run][lane * 2u + 1u] = second;
        staged_scales[token][run][lane * 2u + half] = select(scale, scale * f32(sum), lane == 1u);
    }
}

// Quantized weights are finite, so the zeros that stand-ins meet silence them.
fn accumulate(buffer: u32, run: u32, staged_run: u32, is_real: bool) {
    var chunks: array<Chunk, LANE_ROWS>;
    @unroll for (var row = 0u; row < LANE_ROWS; row++) {
        chunks[row] = weight_decode(in_flight[buffer][row], run);
    }
    @unroll for (var token = 0u; token < TOKENS; token++) {
        let low = staged_quants[token * 2u][staged_run];
        let high = staged_quants[token * 2u + 1u][staged_run];
        let scales = staged_scales[token][staged_run];
        @unroll for (var row = 0u; row < LANE_ROWS; row++) {
            let chunk = chunks[row];
            let dots = vec2<f32>(vec2(dot16(chunk.low, low), dot16(chunk.high, high))) * scales.xy;
            sums[row][token] = add_dot(sums[row][token], vec4(chunk.bias, chunk.scale), vec4(scales.zw, dots));
        }
    }
}
