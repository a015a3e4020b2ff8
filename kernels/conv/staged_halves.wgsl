alias weight_Packed = vec4<u32>;

fn staged_octet(index: u32) -> weight_Packed {
    return staged_quads[index];
}
