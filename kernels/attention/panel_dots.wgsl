// The dot products of this thread's rows of an own panel with its four rows of a walked one.

@uses attention/panels;
@requires const SELF_OCTETS, EACH: u32;
@requires fn SELF_walked, SELF_own(place: u32, octet: u32) -> mat2x4<f32>;

fn SELF() -> Block {
    var dots: Block;
    for (var octet = 0u; octet < rolled(SELF_OCTETS); octet++) {
        var walked: array<mat2x4<f32>, 4>;
        @unroll for (var j = 0u; j < 4u; j++) {
            walked[j] = SELF_walked(walked_places()[j], octet);
        }
        @unroll for (var r = 0u; r < EACH; r++) {
            let own = SELF_own(own_place(r), octet);
            @unroll for (var j = 0u; j < 4u; j++) {
                let halfway = add_dot(dots[r][j], own[0], walked[j][0]);
                dots[r][j] = add_dot(halfway, own[1], walked[j][1]);
            }
        }
    }
    return dots;
}
