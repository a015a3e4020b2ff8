// For `chunk_halves.wgsl`: the scale and the bias of Q4_K or Q5_K with a factor of 1, side by side in
// one word. The bits are those of `line_from_floats.wgsl`, for half the work. The header's f16
// factors are often subnormal, so this is for devices that keep those.

@uses common/matrices, matmul/chunk_halves, matmul/product;

fn eighths_line(packed: Packed, run: u32, octet: u32, factor: f32) -> vec2<f16> {
    // See `k_scale_and_bias`.
    let bytes = packed.header.yzw >> vec3(run % 4u * 8u);
    let early = (bytes.x & 0xffffu) | (bytes.y << 16u);
    let nibbles = (bytes.z & 0xffu) * 0x1001u;
    let late = (nibbles & 0x000f000fu) | ((early >> 2u) & 0xfff0fff0u);
    let integers = select(early, late, run % 8u >= 4u) & 0x003f003fu;
    // In the low bits of the f16 8192 an integer counts eights, and in those of -1024 minus ones.
    let multiples = as_halves(integers | in_register(0xe4007000u)) - vec2(8192.0h, -1024.0h);
    return as_halves(packed.header.x) * multiples;
}
