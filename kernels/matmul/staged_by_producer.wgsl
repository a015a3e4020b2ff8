// Stages results for the next product as they are emitted, in place of `stage_halves.wgsl`. They must
// lie in f16's range, and their rows need no padding.

@uses matmul/staged_order;
@requires const HALVES_BINDING, FACTORS_BINDING: u32;

@varying override STAGED_LEN: u32;

@group(0) @binding(HALVES_BINDING) var<storage, read_write> halves: array<u32>;
@group(0) @binding(FACTORS_BINDING) var<storage, read_write> factors: array<f32>;

fn stage_quad(index: u32, values: vec4<f32>) {
    let ordered = reordered(values);
    let places = staged_words(index);
    halves[places.x] = pack2x16float(ordered.xy);
    halves[places.y] = pack2x16float(ordered.zw);
    if index % STAGED_LEN == 0u {
        factors[index / STAGED_LEN] = 1.0;
    }
}
