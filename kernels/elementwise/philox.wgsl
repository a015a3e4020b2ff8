// Uniform numbers from Philox4x32-10. `x` is the seed: a key and a counter of two words each.

@requires fn x_4(index: u32) -> vec4<i32>;
@requires fn emit(index: u32, r0: f32);

@varying override COUNT: u32;
override WORD: u32;

// WGSL has no 64-bit product.
fn high_product(a: u32, b: u32) -> u32 {
    let lower = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let upper = (a & 0xffffu) * (b >> 16u) + (lower & 0xffffu);
    return (a >> 16u) * (b >> 16u) + (lower >> 16u) + (upper >> 16u);
}

fn run(group: u32) {
    const A = 0xd2511f53u;
    const B = 0xcd9e8d57u;
    let index = group * THREADS + thread;
    let seed = bitcast<vec4<u32>>(x_4(0u));
    var key = seed.xy;
    var words = vec4(seed.z + index, seed.w + u32(seed.z + index < index), 0u, 0u);
    @unroll for (var round = 0u; round < 10u; round++) {
        let mixed = vec2(high_product(B, words.z), high_product(A, words.x)) ^ words.yw ^ key;
        words = vec4(mixed.x, B * words.z, mixed.y, A * words.x);
        key += vec2(0x9e3779b9u, 0xbb67ae85u);
    }
    if index < COUNT {
        emit(index, f32(words[WORD] >> 8u) / 16777216.0);
    }
}
