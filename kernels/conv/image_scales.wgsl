// Images are staged as f16 just as they are, while their largest finite magnitudes are found. Only
// those that do not suit f16 are staged again, each with a scale of its own, so that no sample
// changes another's result.

@requires fn largest(image: u32) -> i32;

// A power of two. Without one, f16's subnormals round by at most 2^-19 of the largest magnitude.
fn image_scale(image: u32) -> f32 {
    let magnitude = bitcast<f32>(largest(image));
    let suits_halves = (magnitude >= 1.0 / 64.0 && magnitude < 32768.0) || largest(image) == 0;
    return select(half_range_factor(magnitude), 1.0, suits_halves);
}
