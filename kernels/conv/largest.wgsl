// Has `stage.wgsl` find the largest finite magnitude in each image, for `image_scales.wgsl`.

@requires const LARGEST_BINDING: u32;
@requires fn team_max(value: f32) -> f32;

// Zero at first. Magnitudes have the order of their bits.
@group(0) @binding(LARGEST_BINDING) var<storage, read_write> largest: array<atomic<u32>>;

fn note_largest(image: u32, own: f32) {
    let of_part = team_max(own);
    if thread == 0u {
        atomicMax(&largest[image], bitcast<u32>(of_part));
    }
}
