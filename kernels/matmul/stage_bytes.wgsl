// Rounds activations to 8 bits for `tile_int8.wgsl`, a chunk of 32 for each thread. A chunk becomes
// its two halves of bytes, then for each half its scale (xy) and the sum of its rounded values (zw).

@uses matmul/bytes;
@requires const BYTES_BINDING: u32;
@requires fn x_quad(row: u32, column: u32) -> vec4<f32>;

@varying override ROWS: u32;
@varying override ROW_CHUNKS: u32; // with the padding of zeros

@group(0) @binding(BYTES_BINDING) var<storage, read_write> staged: array<vec4<u32>>;

fn run(group: u32) {
    let chunk = group * THREADS + thread;
    if chunk >= ROWS * ROW_CHUNKS {
        return;
    }
    var scales: vec2<f32>;
    var sums: vec2<f32>;
    @unroll for (var half = 0u; half < 2u; half++) {
        var values: array<vec4<f32>, 4>;
        var largest = 0u;
        @unroll for (var i = 0u; i < 4u; i++) {
            values[i] = x_quad(chunk / ROW_CHUNKS, chunk % ROW_CHUNKS * 32u + half * 16u + i * 4u);
            largest = max(largest, largest_magnitude_bits(values[i]));
        }
        var words: vec4<u32>;
        @unroll for (var i = 0u; i < 4u; i++) {
            words[i] = round_to_bytes(values[i], bitcast<f32>(largest));
        }
        staged[chunk * 3u + half] = words;
        scales[half] = bitcast<f32>(largest) * (1.0 / 127.0);
        sums[half] = f32(dot16(words, vec4(0x01010101u)));
    }
    staged[chunk * 3u + 2u] = bitcast<vec4<u32>>(vec4(scales, sums * scales));
}
