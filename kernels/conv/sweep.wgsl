// How the filters move over an image.

@uses conv/space;

@varying override IN_D: u32;
@varying override IN_H: u32;
@varying override IN_W: u32;
@varying override OUT_D: u32;
@varying override OUT_H: u32;
@varying override OUT_W: u32;
@varying override TAPS_D: u32;
@varying override TAPS_H: u32;
@varying override TAPS_W: u32;
override STRIDE_D: u32;
override STRIDE_H: u32;
override STRIDE_W: u32;
override DILATION_D: u32;
override DILATION_H: u32;
override DILATION_W: u32;

fn positions() -> u32 {
    return OUT_D * OUT_H * OUT_W;
}

// Where the window of an output position starts in the padded image.
fn window_corner(position: u32) -> vec3<u32> {
    return coordinates(position, OUT_H, OUT_W) * vec3(STRIDE_D, STRIDE_H, STRIDE_W);
}

fn tap_offset(tap: u32) -> vec3<u32> {
    return coordinates(tap, TAPS_H, TAPS_W) * vec3(DILATION_D, DILATION_H, DILATION_W);
}
