// The matrix of `patches.wgsl` in f32, read from the input where it lies. Along a row come the taps of
// one channel after another, as in the filters. So neither is staged.

@uses conv/space, conv/sweep, matmul/product;
@requires fn image(index: u32) -> f32;

@varying override CHANNELS: u32;
@varying override PAD_D: u32;
@varying override PAD_H: u32;
@varying override PAD_W: u32;
// Whether any window reaches outside the image.
override IS_PADDED: bool;

const weight_RUN = 8u;
alias weight_Packed = mat2x4<f32>;

fn weight_start(row: u32) -> u32 {
    return row;
}

fn weight_fetch(row: u32, run: u32) -> weight_Packed {
    let extents = vec3(IN_D, IN_H, IN_W);
    let taps = TAPS_D * TAPS_H * TAPS_W;
    let first_plane = (row % OUTPUTS / positions() * MATRIX_COUNT + row / OUTPUTS) * CHANNELS;
    let corner = window_corner(row % positions()) - vec3(PAD_D, PAD_H, PAD_W);
    var values: weight_Packed;
    @unroll for (var i = 0u; i < 8u; i++) {
        let is_in_row = DEPTH % 8u == 0u || run * 8u + i < DEPTH;
        let k = select(0u, run * 8u + i, is_in_row);
        let at = corner + tap_offset(k % taps);
        let is_inside = !IS_PADDED || all(at < extents);
        let pixel = select(0u, flat_index(at, IN_H, IN_W), is_inside);
        let value = image((first_plane + k / taps) * IN_D * IN_H * IN_W + pixel);
        values[i / 4u][i % 4u] = select(0.0, value, is_in_row && is_inside);
    }
    return values;
}

fn weight_octet(packed: weight_Packed, run: u32, octet: u32) -> weight_Packed {
    return packed;
}
