// A staged input as the matrix that im2col would make of it: for each group, a row for each output
// position of each sample, along which come the channels of one tap after another.
//
// To the tiled product this is one more format of weights, and the filters are its tokens. So the
// results of one filter are neighbours, as they are in the output.

@uses conv/space, conv/sweep, matmul/product;
@requires alias weight_Packed;
@requires fn staged_octet(index: u32) -> weight_Packed;

@varying override OCTETS: u32; // in a pixel

const weight_RUN = 8u;

fn weight_start(row: u32) -> u32 {
    let image = row % OUTPUTS / positions() * MATRIX_COUNT + row / OUTPUTS;
    let corner = flat_index(window_corner(row % positions()), IN_H, IN_W);
    return (image * IN_D * IN_H * IN_W + corner) * OCTETS;
}

fn weight_fetch(start: u32, run: u32) -> weight_Packed {
    let tap = flat_index(tap_offset(run / OCTETS), IN_H, IN_W);
    return staged_octet(start + tap * OCTETS + run % OCTETS);
}

fn weight_octet(packed: weight_Packed, run: u32, octet: u32) -> weight_Packed {
    return packed;
}

fn weight_halves(packed: weight_Packed, run: u32, octet: u32) -> weight_Packed {
    return packed;
}
