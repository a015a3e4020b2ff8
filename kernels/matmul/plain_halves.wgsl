// F16 weights go into a tile as they are.

fn tile_halves(packed: Packed, run: u32, octet: u32, factor: f32) -> vec4<u32> {
    return weight_halves(packed, run, octet);
}
