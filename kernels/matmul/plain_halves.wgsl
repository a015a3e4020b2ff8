// F16 weights go into a tile as they are.

@uses matmul/product;
@requires fn weight_halves(packed: Packed, run: u32, octet: u32) -> vec4<u32>;

fn tile_halves(packed: Packed, run: u32, octet: u32, factor: f32) -> vec4<u32> {
    return weight_halves(packed, run, octet);
}

// They cannot overflow there: see `tile_overflow.wgsl`.
fn redo_in_f32(first_step: u32, end_step: u32) {}
