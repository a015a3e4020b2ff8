// The staged input of `patches.wgsl` in f32.

@requires fn staged_4(index: u32) -> vec4<f32>;

alias weight_Packed = mat2x4<f32>;

fn staged_octet(index: u32) -> weight_Packed {
    return mat2x4(staged_4(index * 8u), staged_4(index * 8u + 4u));
}
